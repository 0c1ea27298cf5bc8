"""Convolutions on maps of a few pixels, in bfloat16 on a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

OUTPUT_SIDES = (3, 4, 5)
"""On larger maps nothing is gained, and on 2 × 2 oneDNN gets the weights' gradient wrong."""


class SmallMapConv(nn.Conv2d):
    """oneDNN vectorises along a row of pixels, and a ResNet's last stage has rows of three or four. With the batch
    as the row of a three-dimensional convolution, the same sums take half the time."""

    def forward(self, maps: Tensor) -> Tensor:
        is_small = all(
            -(-side // stride) in OUTPUT_SIDES for side, stride in zip(maps.shape[2:], self.stride, strict=True)
        )
        if not (is_small and torch.is_autocast_enabled("cpu") and maps.dtype == torch.bfloat16):
            return super().forward(maps)
        rows = maps.permute(1, 2, 3, 0)[None].contiguous(memory_format=torch.channels_last_3d)
        rows = F.conv3d(rows, self.weight[..., None], self.bias, (*self.stride, 1), (1, 1, 0))
        return rows.squeeze(0).permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)


def speed_up_small_maps(network: nn.Module) -> None:
    """For plain 3 × 3 convolutions with enough channels to outweigh the two copies."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.in_channels >= 256 and layer.groups == 1:
            shape = (layer.kernel_size, layer.padding, layer.dilation, layer.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), "zeros"):
                layer.__class__ = SmallMapConv
