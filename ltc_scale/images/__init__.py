"""Finding, cleaning and decoding image files: what `shard` and `predict` share."""
