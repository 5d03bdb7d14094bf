"""Converting a dataset to shards: splits, scenarios and cropping. It imports no torch."""
