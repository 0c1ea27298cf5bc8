"""The baselines against their papers' equations."""

import math
from itertools import combinations

import pytest
import torch
import torch.nn.functional as F

from ltc_scale.method.baselines.m3sda import MOMENT_WEIGHT
from ltc_scale.method.batch import Batch, Layout
from ltc_scale.method.settings import CommonSettings, method_class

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
    torch.testing.assert_close(losses["domain"], expected)
    inputs = [features, *method.critic.parameters()]
    (reversed_, *critic), (plain, *plain_critic) = (
        torch.autograd.grad(x, inputs) for x in (losses["domain"], expected)
    )
    torch.testing.assert_close(critic, plain_critic)
    torch.testing.assert_close(reversed_, -(2 / (1 + math.exp(-10 * progress)) - 1) * plain)


def test_m3sda_matches_two_moments_between_each_source_and_the_target_and_between_sources():
    _, (features, _, _), losses = step("m3sda", 1)
    *sources, target = features.split(SIZE)

    def distance(one, other):
        return sum(((one**power).mean(0) - (other**power).mean(0)).norm() for power in (1, 2))

    between = [distance(*pair) for pair in combinations(sources, 2)]
    expected = sum(distance(source, target) for source in sources) / len(sources) + sum(between) / len(between)
    torch.testing.assert_close(losses["moments"], MOMENT_WEIGHT * expected / math.sqrt(WIDTH))
    assert torch.autograd.grad(losses["moments"], features)[0].isfinite().all()
