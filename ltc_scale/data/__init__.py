"""From image files to shards, and from shards to batches on the device."""
