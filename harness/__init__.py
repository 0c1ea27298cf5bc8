"""What the tests and the benchmarks share: forked ranks, kills, stand-in images and the plain trainer."""
