import pytest
import torch

from ltc_scale.method.ltc.edges import Edges, adjacency_blocks, prototype_edges
from ltc_scale.method.ltc.losses import global_relation_loss

DOMAINS, CLASSES = 3, 20


def clustered_edges(share_seen):
    """Prototypes of one class lie together, so edges of several blocks meet in the same pair of classes."""
    torch.manual_seed(0)
    points = torch.randn(CLASSES, 4).repeat(DOMAINS, 1) + 0.3 * torch.randn(DOMAINS * CLASSES, 4)
    seen = torch.rand(len(points)) < share_seen
    weights, ends = prototype_edges(points.double(), seen, torch.tensor(1.0), neighbours=3)
    return Edges(weights.requires_grad_(), ends), seen.view(DOMAINS, CLASSES)


@pytest.mark.parametrize("share_seen", [1, 0.6, 0.05, 0])
def test_the_global_loss_from_edges_equals_that_from_the_dense_matrix(share_seen):
    edges, seen = clustered_edges(share_seen)
    assert adjacency_blocks(edges, seen)[0].shape[1] < CLASSES**2
    losses = (
        global_relation_loss(edges.weights, seen, edges.ends),
        global_relation_loss(edges.dense(seen.numel()), seen),
    )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, edges.weights) for loss in losses))


@pytest.mark.parametrize("gathering", [False, True])
def test_propagating_along_edges_equals_the_dense_product(gathering, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: gathering)  # Export and a GPU share one form.
    edges, seen = clustered_edges(1)
    messages = torch.randn(seen.numel(), 5, dtype=torch.double, requires_grad=True)
    products = edges.propagate(messages), edges.dense(seen.numel()) @ messages
    torch.testing.assert_close(*products)
    torch.testing.assert_close(*(torch.autograd.grad(p.square().sum(), [edges.weights, messages]) for p in products))
