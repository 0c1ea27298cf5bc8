"""The defaults of `ltc-scale shard`, apart from its code so that `--help` imports nothing heavy."""

SHORTER_SIDE = 320
MAX_UNREADABLE_PERCENT = 1.0
