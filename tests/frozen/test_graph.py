"""The frozen stage's mathematics, on synthetic features."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from ltc_scale.method.batch import Batch, Features, Layout
from ltc_scale.method.interface import write
from ltc_scale.method.ltc import spreading
from ltc_scale.method.ltc.closing import ClosingGraph
from ltc_scale.method.ltc.frozen import FrozenLtC
from ltc_scale.method.ltc.method import LtC
from ltc_scale.method.ltc.settings import MethodSettings

CLASSES, WIDTH = 8, 48


def beat():
    pass


def drawn(means, labels, noise=0.6):
    values = means[labels] + noise * torch.randn(len(labels), WIDTH)
    return Features(values.half(), labels, torch.zeros(len(labels), 16, dtype=torch.uint8))


def adapted(source, target, labelled=(), **settings):
    method, layout = FrozenLtC(WIDTH, CLASSES, 2, MethodSettings(**settings)), Layout(2, len(source.labels), ())
    shown = torch.full_like(target.labels, -1)
    shown[list(labelled)] = target.labels[list(labelled)]
    method.study(domains := [source, target._replace(labels=shown)])
    optimizer = torch.optim.Adam(method.parameters(), 3e-3)
    for _ in range(60):
        optimizer.zero_grad()
        sum(method(Batch(source.values.float(), source.labels, layout), None).losses.values()).backward()
        optimizer.step()
    method.requires_grad_(False).adapt(domains, beat)
    return method


def accuracy(predictor, features):
    return (predictor(features.values.float())[0].argmax(1) == features.labels).float().mean()


@pytest.fixture
def shifted():
    """A source, and the class means of a target with a style of its own and a quirk to each class."""
    torch.manual_seed(0)
    means = 0.35 * torch.randn(CLASSES, WIDTH)
    return drawn(means, torch.arange(400) % CLASSES), means + 0.6 * torch.randn(WIDTH) + 0.5 * torch.randn_like(means)


@given(images=st.integers(1, 60), block=st.integers(1, 4000))
def test_blocks_find_the_neighbours_that_the_whole_matrix_does(images, block):
    points = F.normalize(torch.randn(images, 5, generator=torch.Generator().manual_seed(images)), dim=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spreading, "BLOCK_ELEMENTS", block)
        found = spreading.nearest_images(points, beat)
    expected = (points @ points.T).fill_diagonal_(-2).topk(min(spreading.NEIGHBOURS, images - 1))
    assert torch.equal(found.ends, expected.indices)


@pytest.mark.parametrize("present", [CLASSES, 2])
def test_the_graph_beats_the_classifier_whichever_classes_the_target_has(shifted, present):
    source, means = shifted
    target, new = (drawn(means, torch.arange(480) % present) for _ in range(2))
    method = adapted(source, target)
    alone = max(
        accuracy(method.unadapted(), target), accuracy(adapted(source, target, graph=False).predictor(), target)
    )
    assert min(accuracy(method.predictor(), images) for images in (target, new)) > alone + 0.03


@pytest.mark.parametrize("present", [CLASSES, 2])
def test_the_graph_corrects_a_fine_tuned_head_for_the_target_alone(shifted, present):
    source, means = shifted
    means = means - means.mean(0) + source.values.float().mean(0)  # Statistics per domain take the style away.
    target, new = (drawn(means, torch.arange(400) % present) for _ in range(2))
    hidden = target._replace(labels=torch.full_like(target.labels, -1))
    method = LtC(WIDTH, CLASSES, 2, MethodSettings(self_training_weight=0))
    batch = Batch(
        torch.cat([source.values, target.values]).float(), torch.cat([source.labels, hidden.labels]), Layout(2, 400)
    )
    optimizer = torch.optim.Adam(method.parameters(), 3e-3)
    for _ in range(30):
        optimizer.zero_grad()
        sum((outcome := method(batch, torch.zeros(()))).losses.values()).backward()
        optimizer.step()
        write(outcome.updates)
    head = method.requires_grad_(False).predictor()
    method.adapt([hidden], beat)
    assert all(accuracy(method.predictor(), images) > accuracy(head, images) + 0.03 for images in (target, new))
    assert torch.equal(method.predictor(0)(source.values.float())[0], head(source.values.float())[0])


@given(lead=st.floats(0, 12))
def test_softening_keeps_the_class_shares_of_the_head(lead):
    torch.manual_seed(0)
    means, graph = torch.randn(CLASSES, WIDTH), ClosingGraph(WIDTH, CLASSES)
    logits = 3 * torch.randn(60, CLASSES) + lead * torch.eye(CLASSES)[0]
    graph.close(drawn(means, logits.argmax(1))._replace(labels=torch.full([60], -1)), logits, 0, means, beat)
    torch.testing.assert_close(graph.softened(logits).mean(0), logits.softmax(1).mean(0), atol=1e-3, rtol=0)


def test_an_answer_does_not_depend_on_its_batch(shifted):
    source, means = shifted
    target, new = (drawn(means, torch.arange(80) % CLASSES) for _ in range(2))
    predict, values = adapted(source, target).predictor(), torch.cat([target.values, new.values]).float()
    singly = torch.cat([predict(row)[0] for row in values.split(1)])
    torch.testing.assert_close(predict(values)[0].softmax(1), singly.softmax(1), atol=1e-4, rtol=0)


def test_one_label_mends_a_group_that_was_taken_for_another_class():
    torch.manual_seed(0)
    means, labels = torch.randn(CLASSES, WIDTH), torch.arange(320) % CLASSES
    moved = means.clone()
    moved[0] = means[1] + torch.randn(WIDTH)
    source, target = drawn(means, labels), drawn(moved, labels)
    group = Features(*(tensor[labels == 0] for tensor in target))
    assert accuracy(adapted(source, target).predictor(), group) < 0.2
    assert accuracy(adapted(source, target, labelled=[0]).predictor(), target) > 0.97
    method, hidden = adapted(source, target), torch.full_like(labels, -1)
    fits = [
        method.adapt([source, target._replace(labels=shown)], beat)
        for shown in (hidden, hidden.put(labels[0], labels[0]))
    ]
    assert fits[0] == fits[1]


@pytest.mark.parametrize("images", [1, 2, 7])
def test_a_target_of_very_few_images_gets_answers(shifted, images):
    source, means = shifted
    target = drawn(means, torch.arange(images))
    assert adapted(source, target).predictor()(source.values.float())[0].isfinite().all()
