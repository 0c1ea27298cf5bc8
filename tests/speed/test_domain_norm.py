import pytest
import torch
from torch import nn

from ltc_scale.backbones.domain_norm import DomainBatchNorm


@pytest.mark.parametrize("way", ["by_chunks", "by_reduction"])
@pytest.mark.parametrize("shares", [[1], [1, 1, 1], [1, 1, 2]])
@pytest.mark.parametrize("pixels", [(), (3, 5)])
def test_one_pass_equals_a_batch_norm_pass_for_each_domain(way, shares, pixels):
    torch.manual_seed(0)
    plain = (nn.BatchNorm2d if pixels else nn.BatchNorm1d)(6).double()
    for parameter in plain.parameters():
        nn.init.normal_(parameter)
    layer = DomainBatchNorm(plain, shares, frozen=False).double()
    # Every chunk has a mean and a spread of its own.
    chunks = [number + (1 + number) * torch.randn(4, *pixels, 6, dtype=torch.double) for number in range(sum(shares))]
    batch = torch.cat(chunks).movedim(-1, 1).requires_grad_()

    expected = torch.cat([plain(part) for part in batch.split([4 * share for share in shares])])
    found = getattr(layer, way)(batch)

    inputs, direction = [batch, *plain.parameters()], torch.randn_like(batch)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in (found, expected)))
    assert found.movedim(1, -1).is_contiguous()


def test_the_reduction_with_its_relu_has_the_right_gradient():
    torch.manual_seed(0)
    layer = DomainBatchNorm(nn.BatchNorm2d(3), [1, 2], frozen=False).double()
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    batch = torch.randn(6, 3, 2, 2, dtype=torch.double, requires_grad=True)
    outputs = layer.by_reduction(batch, rectify=True), layer.by_chunks(batch).relu()
    torch.testing.assert_close(*outputs)
    inputs, direction = [batch, *layer.parameters()], torch.randn_like(batch)
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in outputs))
