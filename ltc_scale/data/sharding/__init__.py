"""From users' files to shards: `build.build_shards` is the way in."""
