import os
import socket
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from ltc_scale.backbones import winograd
from ltc_scale.backbones.cpu_convolutions import CpuConv, speed_up_convolutions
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
    speed_up_convolutions(layer)
    assert type(layer) is CpuConv
    with torch.autocast("cpu", cache_enabled=False):
        outputs = layer(maps), nn.Conv2d.forward(layer, maps)
    assert outputs[0].is_contiguous(memory_format=torch.channels_last)
    found, expected = (with_gradients(output, [maps, *layer.parameters()]) for output in outputs)
    assert all((ours - plain).norm() < 0.01 * plain.norm() for ours, plain in zip(found, expected, strict=True))


@given(side=st.integers(1, 30), images=st.integers(1, 3), inputs=st.integers(1, 5), outputs=st.integers(1, 5))
def test_winograds_convolution_equals_the_plain_one(side, images, inputs, outputs):
    torch.manual_seed(side)
    shapes = [images, inputs, side, side], [outputs, inputs, 3, 3], [outputs]
    tensors = [torch.randn(shape, requires_grad=True) for shape in shapes]
    found, expected = winograd.convolve(*tensors), F.conv2d(*tensors, padding=1)
    pairs = zip(with_gradients(found, tensors), with_gradients(expected, tensors), strict=True)
    assert all((ours - plain).norm() < 1e-4 * plain.norm() for ours, plain in pairs)


@pytest.mark.parametrize(
    ("shape", "stride", "is_used"),
    [((32, 6, 6), 1, True), ((32, 6, 6), 2, False), ((32, 6, 5), 1, False), ((8, 6, 6), 1, False)],
)
def test_a_float32_layer_takes_winograds_way_only_where_it_holds_and_pays(shape, stride, is_used):
    layer, maps = nn.Conv2d(128, 128, 3, stride, 1), torch.randn(*shape, 128).permute(0, 3, 1, 2)
    speed_up_convolutions(layer)
    with mock.patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
        torch.testing.assert_close(layer(maps), nn.Conv2d.forward(layer, maps), atol=2e-4, rtol=0)
    assert convolve.called == is_used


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
        for chosen, expected in [(default_cache_dir(), own), ("", own), ("/mine", "/mine")]:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = chosen
            use_compile_cache()
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == expected
