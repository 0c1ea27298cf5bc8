import pytest
import torch

from ltc_scale.method.ltc.losses import edge_loss
from ltc_scale.method.ltc.pseudo_labels import PseudoLabeller
from ltc_scale.method.ltc.settings import MethodSettings
from ltc_scale.method.scores import effective_classes, information_score
from tests.method import literal


def settled_labeller(classes, predict, source_labels, **settings):
    labeller = PseudoLabeller(classes, MethodSettings(**settings))
    for _ in range(60):
        probabilities = predict(10 * classes)
        labeller.running = labeller.advanced(labeller(probabilities, source_labels).statistics, len(probabilities))
    return labeller


@pytest.mark.parametrize("classes", [7, 345])
@pytest.mark.parametrize("sharpness", [3, 6])
def test_the_threshold_finds_the_confident_share_by_itself(classes, sharpness):
    torch.manual_seed(0)

    def predict(count):
        return (sharpness * torch.randn(count, classes)).softmax(1)

    probabilities, sources = predict(2000), torch.arange(classes)
    assert PseudoLabeller(classes, MethodSettings())(predict(100) ** 0 / classes, sources).accepted.sum() == 0
    accepted = settled_labeller(classes, predict, sources)(probabilities, sources).accepted
    assert 0.1 < accepted.float().mean() < 0.7
    assert probabilities[accepted].amax(1).min() > probabilities[~accepted].amax(1).max()


@pytest.mark.parametrize(("alignment", "label"), [(0, 0), (0.5, 1)])
def test_only_alignment_moves_a_near_tie_away_from_the_common_class(alignment, label):
    skewed, sources = torch.tensor([[0.9, 0.1]]), torch.arange(2)
    labeller = settled_labeller(
        2, lambda count: skewed.repeat(count, 1), sources, alignment=alignment, follow_shares=False
    )
    assert labeller(torch.tensor([[0.55, 0.45]]), sources).labels.item() == label


def test_the_source_prior_follows_the_sources_and_is_finite_for_a_class_they_lack():
    labeller = settled_labeller(3, lambda count: torch.full((count, 3), 1 / 3), torch.tensor([0, 0, 0, 1]))
    prior = labeller.source_log_prior(labeller.running)
    torch.testing.assert_close(prior.softmax(0), torch.tensor([0.75, 0.25, 0]), atol=0.01, rtol=0)
    assert prior.isfinite().all()


def test_the_edge_loss_is_a_cross_entropy_in_each_domain_that_has_the_class():
    torch.manual_seed(0)
    seen = torch.tensor([[True, True, False], [True, False, False]])
    log_weights = torch.where(seen, -torch.rand(3, 2, 3, dtype=torch.float64), -1e4)
    expected = [
        (literal.cross_entropy(log_weights[0, 0], 0) + literal.cross_entropy(log_weights[0, 1], 0)) / 2,
        literal.cross_entropy(log_weights[1, 0], 1),
        torch.zeros((), dtype=torch.float64),
    ]
    torch.testing.assert_close(edge_loss(log_weights.flatten(1), torch.arange(3), seen), torch.stack(expected))


def test_the_label_free_score_rewards_only_confidence_that_is_spread():
    flat, one_class = torch.full([4], 0.25), torch.eye(4)[0]
    assert information_score(flat, torch.tensor(0.0)) == pytest.approx(1)
    assert information_score(flat, torch.tensor(4.0).log()) == pytest.approx(0, abs=1e-6)
    assert information_score(one_class, torch.tensor(0.0)) == 0
    assert (effective_classes(flat), effective_classes(one_class)) == pytest.approx((4, 1))
