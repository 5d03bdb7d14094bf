"""The shard format, image decoding and cropping, and the sample container."""
