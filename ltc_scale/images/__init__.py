"""Finding, cleaning and decoding image files: what `shard` and `predict` share."""

from typing import Literal

# These are here so that reading a manifest imports nothing heavy.
Kind = Literal["integer", "float"]
PixelRange = tuple[float, float]
"""The values of a deep image that become black and white."""
PixelRanges = dict[Kind, PixelRange]
FULL_RANGES: PixelRanges = {"integer": (0.0, 65535.0), "float": (0.0, 1.0)}
