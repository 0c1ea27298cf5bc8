"""Faster 3 × 3 convolutions for training on a CPU, on maps of few pixels and many channels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ltc_scale.backbones import winograd

OUTPUT_SIDES = (3, 4, 5)
"""For the batch as a row. On larger maps nothing is gained, and on 2 × 2 oneDNN gets the weights' gradient wrong."""
FEWEST_CHANNELS = 256
"""To outweigh the two copies that make the batch a row."""


class CpuConv(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if maps.is_cpu and torch.is_autocast_enabled("cpu"):
            sides = [-(-side // stride) for side, stride in zip(maps.shape[2:], self.stride, strict=True)]
            is_small = all(side in OUTPUT_SIDES for side in sides)
            if is_small and maps.dtype == torch.bfloat16 and self.in_channels >= FEWEST_CHANNELS:
                return self._with_batch_as_row(maps)
        elif self._suits_winograd(maps):
            return winograd.convolve(maps, self.weight, self.bias)
        return super().forward(maps)

    def _with_batch_as_row(self, maps: Tensor) -> Tensor:
        """oneDNN vectorises along a row of pixels, and a ResNet's last stage has rows of three or four. With the batch
        as the row of a three-dimensional convolution, the same sums take half the time."""
        rows = maps.permute(1, 2, 3, 0)[None].contiguous(memory_format=torch.channels_last_3d)
        rows = F.conv3d(rows, self.weight[..., None], self.bias, (*self.stride, 1), (1, 1, 0))
        return rows.squeeze(0).permute(3, 0, 1, 2).contiguous(memory_format=torch.channels_last)

    def _suits_winograd(self, maps: Tensor) -> bool:
        """It magnifies rounding errors, which only float32 can afford."""
        is_plain = maps.is_cpu and maps.dtype == torch.float32 and not torch.compiler.is_compiling()
        return is_plain and self.stride == (1, 1) and winograd.pays(maps.shape, self.out_channels)


def speed_up_convolutions(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.groups == 1:
            shape = (layer.kernel_size, layer.padding, layer.dilation, layer.padding_mode)
            if shape == ((3, 3), (1, 1), (1, 1), "zeros"):
                layer.__class__ = CpuConv
