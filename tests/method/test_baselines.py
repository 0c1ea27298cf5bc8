"""The baselines against their papers' equations."""

import math
from itertools import combinations, permutations

import pytest
import torch
import torch.nn.functional as F

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.method.baselines.m3sda import MOMENT_WEIGHT
from ltc_scale.method.baselines.mdd import log_complement
from ltc_scale.method.batch import Batch, Layout
from ltc_scale.method.settings import CommonSettings, method_class
from ltc_scale.training.learner import batch_layout, norm_shares
from tests.speed.test_other_device import OneDevice

DOMAINS, SIZE, CLASSES, WIDTH = 4, 5, 3, 6
SOURCE_ROWS = (DOMAINS - 1) * SIZE


def step(name, progress):
    torch.manual_seed(0)
    method = method_class(name)(WIDTH, CLASSES, DOMAINS, CommonSettings(name=name)).double()
    features = torch.randn(DOMAINS * SIZE, WIDTH, dtype=torch.double, requires_grad=True)
    labels = F.pad(torch.randint(CLASSES, [SOURCE_ROWS]), (0, SIZE), value=-1)
    batch = Batch(features, labels, Layout(DOMAINS, SIZE))
    return method, batch, method(batch, torch.tensor(progress, dtype=torch.double)).losses


@pytest.mark.parametrize("progress", [0, 0.1, 1])
def test_danns_critic_descends_the_domain_loss_and_the_features_climb_it(progress):
    method, (features, _, _), losses = step("dann", progress)
    is_target = method.critic(features).sigmoid()
    expected = -((1 - is_target[:SOURCE_ROWS]).log().mean() + is_target[SOURCE_ROWS:].log().mean()) / 2
    assert_opposed(losses["domain"], expected, features, method.critic, 2 / (1 + math.exp(-10 * progress)) - 1)


def test_m3sda_matches_two_moments_between_each_source_and_the_target_and_between_sources():
    _, (features, _, _), losses = step("m3sda", 1)
    *sources, target = features.split(SIZE)

    def distance(one, other):
        return sum(((one**power).mean(0) - (other**power).mean(0)).norm() for power in (1, 2))

    between = [distance(*pair) for pair in combinations(sources, 2)]
    expected = sum(distance(source, target) for source in sources) / len(sources) + sum(between) / len(between)
    torch.testing.assert_close(losses["moments"], MOMENT_WEIGHT * expected / math.sqrt(WIDTH))
    assert torch.autograd.grad(losses["moments"], features)[0].isfinite().all()


def assert_opposed(loss, expected, features, opponent, scale):
    """`opponent` descends `expected`, and the features climb it."""
    torch.testing.assert_close(loss, expected)
    inputs = [features, *opponent.parameters()]
    (reversed_, *own), (plain, *plain_own) = (torch.autograd.grad(x, inputs) for x in (loss, expected))
    torch.testing.assert_close(own, plain_own)
    torch.testing.assert_close(reversed_, -scale * plain)
    assert plain.any()


def source_loss(classifier, features, labels):
    return -sum(classifier(features[row]).softmax(0)[labels[row]].log() for row in range(SOURCE_ROWS)) / SOURCE_ROWS


@pytest.mark.parametrize(("progress", "ramp"), [(0.1, 0.25), (1, 1)])
def test_mcds_classifiers_widen_their_discrepancy_on_the_target_and_the_features_narrow_it(progress, ramp):
    method, (features, labels, _), losses = step("mcd", progress)
    first, second = method.head
    torch.testing.assert_close(losses["source"], sum(source_loss(each, features, labels) for each in method.head))
    gaps = [
        abs(first(x).softmax(0)[k] - second(x).softmax(0)[k]) for x in features[SOURCE_ROWS:] for k in range(CLASSES)
    ]
    assert_opposed(losses["discrepancy"], -ramp * sum(gaps) / (SIZE * CLASSES), features, method.head, 1)
    torch.testing.assert_close(method.predictor()(features)[0], (first(features) + second(features)) / 2)


@pytest.mark.parametrize(("progress", "ramp"), [(0.1, 0.25), (1, 1)])
def test_mdds_adversary_descends_the_margin_disparity_and_the_features_climb_it(progress, ramp):
    method, (features, labels, _), losses = step("mdd", progress)
    torch.testing.assert_close(losses["source"], source_loss(method.head, features, labels))
    agreement = torch.stack([method.adversary(x).softmax(0)[method.head(x).argmax()] for x in features])
    expected = -4 * agreement[:SOURCE_ROWS].log().mean() - (1 - agreement[SOURCE_ROWS:]).log().mean()
    assert_opposed(losses["disparity"], expected, features, method.adversary, 0.1 * ramp)


def test_mdd_stays_finite_where_the_adversary_is_certain():
    logits = torch.tensor([[200.0, 0, 0]], requires_grad=True)
    value = log_complement(logits, torch.tensor([0]))
    torch.testing.assert_close(value, torch.tensor([math.log(2) - 200]))
    torch.testing.assert_close(torch.autograd.grad(value, logits)[0], torch.tensor([[-1, 0.5, 0.5]]))


@pytest.mark.parametrize(("progress", "ramp"), [(0.1, 0.25), (1, 1)])
def test_mcc_sums_the_weighted_and_normalised_correlation_between_different_classes(progress, ramp):
    method, (features, labels, _), losses = step("mcc", progress)
    torch.testing.assert_close(losses["source"], source_loss(method.head, features, labels))
    predicted = (method.head(features[SOURCE_ROWS:]) / 2.5).softmax(1)
    certainty = 1 + (predicted * predicted.log()).sum(1).exp().detach()
    weights = torch.diag(SIZE * certainty / certainty.sum())
    rows = [[one @ weights @ other for other in predicted.T] for one in predicted.T]
    expected = ramp * sum(rows[j][k] / sum(rows[j]) for j, k in permutations(range(CLASSES), 2)) / CLASSES
    torch.testing.assert_close(losses["confusion"], expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, features) for x in (losses["confusion"], expected)))


def test_adabn_learns_from_the_sources_alone_and_gives_the_target_its_own_statistics():
    method, (features, labels, _), losses = step("adabn", 1)
    torch.testing.assert_close(losses, {"source": source_loss(method.head, features, labels)})
    config = resolve(load_config("digits_small", ["method.name=adabn"]), gpu=False)
    assert norm_shares(config, batch_layout(config, DOMAINS)) == [1] * DOMAINS


@pytest.mark.parametrize("name", ["adabn", "mcd", "mdd", "mcc"])
def test_a_baseline_needs_no_value_on_the_host(name):
    method, batch, _ = step(name, 1)
    features, progress = batch.inputs.to("meta"), torch.ones((), device="meta")
    batch = Batch(features, batch.labels.to("meta"), batch.layout)
    method.to("meta")
    with OneDevice():
        (gradient,) = torch.autograd.grad(sum(method(batch, progress).losses.values()), features)
    assert gradient.shape == features.shape
