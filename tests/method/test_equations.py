"""The method against its literal reading, values and gradients, over several steps."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.config.loading import load_config
from ltc_scale.method.batch import Batch, Layout
from ltc_scale.method.interface import write
from ltc_scale.method.ltc.losses import global_relation_loss
from ltc_scale.method.ltc.method import LtC
from tests.method import literal

WIDTH, PER_DOMAIN = 5, 3


def assert_same(ours, theirs, inputs):
    theirs = theirs + 0 * inputs[0].sum()
    torch.testing.assert_close(ours, theirs, rtol=1e-7, atol=1e-7)
    gradients = [
        torch.autograd.grad(value, inputs, retain_graph=True, materialize_grads=True) for value in (ours, theirs)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-6)


@given(
    seed=st.integers(0, 10**6),
    D=st.integers(2, 3),
    K=st.integers(2, 4),
    distance=st.sampled_from(["mean_square", "cosine"]),
    neighbours=st.sampled_from(["all", 2]),
    normalise=st.booleans(),
)
def test_every_loss_and_gradient_matches_the_printed_equations(seed, D, K, distance, neighbours, normalise):
    changes = {"sigma": 0.8, "dropout": 0, "distance": distance, "neighbours": neighbours, "normalise": normalise}
    settings = load_config("paper/pacs").method.model_copy(update=changes)
    torch.manual_seed(seed)
    method = LtC(WIDTH, K, D, settings).double()
    method.head.gcn.second.weight.data *= 8  # Confident enough for some pseudo-labels, and not for all.
    nodes, before = list(product(range(D), range(K))), {}
    domains = [domain for domain in range(D) for _ in range(PER_DOMAIN)]
    sigma = method.head.graph.sigma.item()

    for _ in range(3):
        features = torch.randn(D * PER_DOMAIN, WIDTH, dtype=torch.float64, requires_grad=True)
        source_labels = torch.cat([torch.arange(2), torch.randint(K, [(D - 1) * PER_DOMAIN - 2])])
        batch = Batch(features, F.pad(source_labels, (0, PER_DOMAIN), value=-1), Layout(D, PER_DOMAIN))
        losses, _, _, updates = method(batch, torch.tensor(0.5))

        read = literal.graph(before, list(features), nodes, sigma, settings)
        logits = literal.gcn(method.head.gcn, *read, normalise * D * K)[len(nodes) :]
        target = logits[-PER_DOMAIN:]
        labels = source_labels.tolist() + [row.argmax().item() if literal.entropy(row) < 0.5 else -1 for row in target]
        after = literal.updated_prototypes(before, features, domains, labels, 0.7)
        stacked, adjacency = literal.graph(after, list(features), nodes, sigma, settings)
        expected = {
            "global": 20 * literal.global_loss(adjacency, after, D, K),
            "local": 0.001 * literal.local_loss(after, features, domains, labels),
            "prototype": literal.prototype_loss(
                literal.gcn(method.head.gcn, stacked, adjacency, normalise * D * K), after, nodes
            ),
            "source": literal.source_loss(logits, domains, labels, D - 1),
            "entropy": sum(map(literal.entropy, target)) / PER_DOMAIN,
        }

        assert losses.keys() == expected.keys()
        for name, value in expected.items():
            assert_same(losses[name], value, [features, *method.parameters()])
        write(updates)
        torch.testing.assert_close(method.head.graph.prototypes, stacked[: len(nodes)].detach())
        torch.testing.assert_close(method.head.graph.adjacency(), adjacency[: len(nodes), : len(nodes)].detach())
        before = {node: prototype.detach() for node, prototype in after.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_blocks_give_no_global_loss_and_a_finite_gradient(dtype):
    torch.manual_seed(0)
    adjacency = torch.rand(4, 4, dtype=dtype).repeat(3, 3).requires_grad_()
    loss = global_relation_loss(adjacency, torch.ones(3, 4, dtype=torch.bool))
    loss.backward()
    assert loss == 0
    assert not adjacency.grad.any()
