import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.method.ltc.head import LtCHead, neighbour_weight
from ltc_scale.method.ltc.settings import MethodSettings


def taught_head(classes=5, domains=3, scale=1.0, steps=30, **settings):
    """A head that has seen clustered features, with the last class absent from the first domain."""
    generator = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, 32, generator=generator)
    head = LtCHead(32, classes, domains, MethodSettings(**settings))

    def batch(count):
        labels = torch.randint(classes, [count], generator=generator)
        return scale * (3 + centres[labels] + 0.5 * torch.randn(count, 32, generator=generator)), labels

    for _ in range(steps):
        features, labels = batch(4 * classes)
        owners = torch.randint(domains, [len(labels)], generator=generator)
        head.learn(features, owners, torch.where((owners == 0) & (labels == classes - 1), -1, labels))
    return head.eval(), batch


@given(order=st.permutations(range(8)), kept=st.integers(1, 8))
def test_a_prediction_does_not_depend_on_its_batch_mates(order, kept):
    head, batch = taught_head(steps=3)
    features, _ = batch(8)
    rows = order[:kept]
    torch.testing.assert_close(head(features[rows]), head(features)[rows], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("classes", "domains", "scale"), [(7, 4, 0.01), (7, 4, 100), (345, 6, 1)])
def test_the_default_graph_is_alive_at_any_scale_and_size(classes, domains, scale):
    head, batch = taught_head(classes, domains, scale)
    features, labels = batch(200)
    edges = head.answer(features).edges
    on_own_class = (edges.weights * (edges.ends % classes == labels[:, None])).sum() / edges.weights.sum()
    assert 0.2 < neighbour_weight(edges).mean() < 0.5
    assert on_own_class > 0.9


def test_a_prototype_never_seen_has_no_edges_and_spoils_no_loss():
    head, batch = taught_head()
    adjacency, absent = head.graph.adjacency(), 4
    assert head.graph.seen.tolist() == [node != absent for node in range(15)]
    assert not adjacency[absent].any() and not adjacency[:, absent].any()
    features = batch(6)[0].requires_grad_()
    losses = head.train().learn(features, torch.zeros(6, dtype=torch.long), torch.full([6], -1))
    sum(losses.values()).backward()
    assert all(math.isfinite(loss.item()) for loss in losses.values())
    assert features.grad.isfinite().all()


def test_autocast_does_not_reach_the_kernel():
    head, batch = taught_head()
    features, _ = batch(8)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = head(features)
    assert torch.equal(under_autocast, head(features))
