"""The tuned step against the plain one: float32, a pass per domain, the dense graph, plain Adam."""

import pytest
import torch

from harness.plain_step import PlainStep, Style
from ltc_scale.metrics.recorder import Notes
from ltc_scale.runs.checkpoints import Cursor

# The clipping is low enough to act, and the images plain enough to learn from in so few steps.
RECIPE = (
    *("train.steps=20", "train.learning_rate=1e-3", "train.clip_norm=1"),
    *("train.batch_per_domain=8", "data.strong_sources=0"),
)
TOLERANCE = {"float32": 1e-3, "bf16": 1e-2, "fp16": 1e-2}
"""Of each loss's error in most steps, over the first step's total. Rounding may swap a pseudo-label in a late one."""


@pytest.fixture(autouse=True)
def exact_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.compiler.reset()


def tuned_step(job):
    job.step.prepare()

    def step(batch, progress, rate_factor):
        return job.step(1, batch, progress, rate_factor, Notes())().losses

    return step


def plain_step(job, style):
    return PlainStep(job.config, job.task, job.ranks, style, job.plan.learning_rate)


def assert_same_losses(job, step, precision):
    reference, cursor, rows, source = plain_step(job, Style()), Cursor(), [], []
    for batch in job.batches(Cursor()):
        controls = (float(cursor.progress), job.plan.rate_factor(cursor.progress))
        found, expected = step(batch, *controls), reference(batch, *controls)
        assert list(found) == list(expected)
        rows.append([[torch.as_tensor(loss).item() for loss in losses.values()] for losses in (found, expected)])
        source.append(expected["source"].item())
        job.plan.advance(cursor)
    found, expected = torch.tensor(rows).unbind(1)
    assert len(rows) == 20
    assert sum(source[-3:]) < 0.95 * sum(source[:3]), "the weights must move for the comparison to mean something"
    assert (found - expected).abs().quantile(0.7, dim=0).max() < TOLERANCE[precision] * expected[0].sum()


@pytest.mark.parametrize("precision", TOLERANCE)
def test_the_default_step_gives_the_plain_losses(make_job, precision):
    job = make_job(*RECIPE, f"train.precision={precision}")
    assert_same_losses(job, tuned_step(job), precision)


def test_the_traced_step_gives_the_plain_losses(make_job):
    """All of compilation but the generation of kernels, which takes long on a CPU."""
    job, graphs = make_job(*RECIPE, "train.precision=float32", "train.compile=true"), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        assert_same_losses(job, tuned_step(job), "float32")
    assert len(graphs) == 2, "the backbone and the method, each without a break"


@pytest.mark.parametrize("chunks", [False, True])
def test_the_tuned_baseline_gives_the_plain_losses(make_job, chunks):
    job = make_job(*RECIPE)
    assert_same_losses(job, plain_step(job, Style(tuned=True, chunks=chunks)), "float32")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "precision"), [*((["capture"], precision) for precision in TOLERANCE), (["compile"], "bf16")], ids=str
)
def test_capture_and_compilation_give_the_plain_losses(make_job, options, precision):
    job = make_job(*RECIPE, f"train.precision={precision}", *(f"train.{option}=true" for option in options))
    assert_same_losses(job, tuned_step(job), precision)


@pytest.mark.gpu
def test_a_resnet_compiled_block_by_block_and_captured_gives_the_plain_losses(make_job):
    resnet = ("model.backbone=resnet18", "model.pretrained=false", "data.image_size=64")
    job = make_job(*RECIPE, *resnet, "train.precision=float32", "train.compile=true", "train.capture=true")
    assert_same_losses(job, tuned_step(job), "bf16")  # A deep network from a random start may drift further.
