"""A padded 3 × 3 convolution in fewer multiplications (Lavin and Gray, 2016). torch's CPU kernels do not use it.

A tile of the map and the kernel are taken as polynomials. Their product needs one multiplication at each of a few
points: 8 × 8 for a tile of 6 × 6 pixels, where the plain sum needs 18 × 18. Every step is a matrix product.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

POINTS = (0, 1, -1, 2, -0.5, 0.5, -2)
"""And infinity. Further points would let the rounding error grow past 1e-4."""
MOST_WORK = 0.6
"""Of the plain convolution's multiplications. With more, the copies cost all that is saved."""
FEWEST_TILES = 32
"""In the batch. With fewer, writing out the transformed kernels costs more than they save."""


class _Transforms(NamedTuple):
    """Along one side of a map. A point of a tile is at `point * tiles + tile`."""

    of_pixels: Tensor
    """[points × tiles, side]"""
    to_pixels: Tensor
    """[side, points × tiles]"""
    of_kernel: Tensor
    """[points², 9], along both sides."""


def pays(shape: torch.Size, outputs: int) -> bool:
    images, inputs, side, width = shape
    points, tiles = _tiling(side)
    span = points * tiles
    transforms = images * (inputs + outputs) * span * side * (span + side) + 9 * points**2 * inputs * outputs
    products = images * inputs * outputs
    is_less_work = transforms + products * span**2 < MOST_WORK * 9 * products * side**2
    return side == width and images * tiles**2 >= FEWEST_TILES and is_less_work


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Of square maps [N, C, side, side]. The result is channels-last."""
    images, inputs, side, _ = maps.shape
    (points, tiles), (of_pixels, to_pixels, of_kernel) = _tiling(side), _transforms(side)
    span = points * tiles
    kernels = (of_kernel @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(points**2, -1, inputs)
    values = of_pixels @ maps.permute(2, 3, 0, 1).reshape(side, -1)
    values = torch.bmm(of_pixels.expand(span, -1, -1), values.view(span, side, -1))
    values = values.view(points, tiles, points, -1).transpose(1, 2).reshape(points**2, -1, inputs)
    values = (values @ kernels.mT).view(points, points, tiles, -1).transpose(1, 2).reshape(span, span, -1)
    values = to_pixels @ torch.bmm(to_pixels.expand(span, -1, -1), values).view(span, -1)
    result = values.view(side, side, images, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)
    return result if bias is None else result + bias[:, None, None]


def _tiling(side: int) -> tuple[int, int]:
    """The points of a tile, which are two more than its pixels, and the tiles along a side."""
    tiles = math.ceil(side / (len(POINTS) - 1))
    return math.ceil(side / tiles) + 2, tiles


@cache
def _transforms(side: int) -> _Transforms:
    points, tiles = _tiling(side)
    finite, size = torch.tensor(POINTS[: points - 1], dtype=torch.double), points - 2

    def powers(count: int) -> Tensor:
        """A polynomial's value at infinity is its last coefficient."""
        return torch.cat([finite[:, None] ** torch.arange(count), F.one_hot(torch.tensor([count - 1]))])

    reading = finite.new_zeros(points, tiles, tiles * size + 2)
    writing = finite.new_zeros(tiles * size, points, tiles)
    for tile, start in enumerate(range(0, tiles * size, size)):
        reading[:, tile, start : start + points] = powers(points).inverse().T
        writing[start : start + size, :, tile] = powers(size).T
    matrices = reading[:, :, 1 : side + 1].flatten(0, 1), writing[:side].flatten(1), torch.kron(powers(3), powers(3))
    return _Transforms(*(matrix.float().contiguous() for matrix in matrices))
