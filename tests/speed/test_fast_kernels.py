import os
import socket
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ltc_scale.backbones.small_maps import SmallMapConv, speed_up_small_maps
from ltc_scale.method.products import linear
from ltc_scale.training.fast_path.acceleration import use_compile_cache


def with_gradients(output, inputs):
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output.dtype)
    return [output, *torch.autograd.grad(output, inputs, direction)]


@pytest.mark.parametrize(("side", "stride", "bias"), [(side, 1 + (side > 5), side == 7) for side in range(2, 11)])
def test_the_convolution_for_small_maps_equals_the_plain_one(side, stride, bias):
    torch.manual_seed(0)
    layer = nn.Conv2d(256, 256, 3, stride, 1, bias=bias).to(memory_format=torch.channels_last)
    maps = torch.randn(6, side, side, 256).bfloat16().permute(0, 3, 1, 2).requires_grad_()
    speed_up_small_maps(layer)
    assert type(layer) is SmallMapConv
    with torch.autocast("cpu", cache_enabled=False):
        outputs = layer(maps), nn.Conv2d.forward(layer, maps)
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)
    found, expected = (with_gradients(output, [maps, *layer.parameters()]) for output in outputs)
    assert all((ours - plain).norm() < 0.01 * plain.norm() for ours, plain in zip(found, expected, strict=True))


def test_large_products_equal_torchs():
    torch.manual_seed(0)
    inputs = [torch.randn(*shape, requires_grad=True) for shape in ([300, 260], [280, 260], [280])]
    found, expected = (with_gradients(product(*inputs), inputs) for product in (linear, F.linear))
    assert "OneDnn" in found[0].grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3)


def test_each_host_has_a_compile_cache_wherever_temporary_files_go_unless_the_user_names_one(tmp_path):
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    with mock.patch("tempfile.tempdir", str(tmp_path)), mock.patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path)):
        own = str(tmp_path / "ltc-scale" / "compiled" / socket.gethostname())
        for given, expected in [(default_cache_dir(), own), ("", own), ("/mine", "/mine")]:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = given
            use_compile_cache()
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected
