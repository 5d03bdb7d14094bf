"""Finding wrong labels, and selecting the samples to label next."""
