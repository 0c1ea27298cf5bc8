"""`train.zero`, `train.accumulate`, `train.recompute` and `train.fixed_stages`, a step at a time."""

import os
from functools import partial
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from harness.forked_job import ForkedJob
from ltc_scale.backbones.digits import small_network
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.task import open_task
from ltc_scale.distributed.ranks import join_ranks
from ltc_scale.errors import UserError
from ltc_scale.metrics.recorder import Notes
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.training.assembly import assemble
from ltc_scale.training.fast_path import rehearsal, trial
from ltc_scale.training.fast_path.rehearsal import FastPath, Script
from tests.speed.test_no_host_reads import host_reads

RESNET = ("model.backbone=test_resnet", "model.pretrained=false", "data.image_size=32", "train.precision=float32")


def take_step(job, rate_factor=0.0):
    """After a first step, Adam's mean is a tenth of the gradient."""
    *earlier, last = islice(job.batches(Cursor()), job.config.train.accumulate)
    for batch in earlier:
        job.step.accumulate(batch, 0.5)
    report = job.step(1, last, 0.5, rate_factor, Notes())()
    return report, {name: mean for name, mean in job.tensors().items() if name.endswith(".exp_avg")}


def steps_on_rank(settings, out, rank):
    ranks, found = join_ranks(timeout=300), {}
    for zero, batch, accumulate in [(0, 4, 1), (0, 2, 2), (1, 2, 2), (2, 2, 2)]:
        keys = [f"train.zero={zero}", f"train.batch_per_domain={batch}", f"train.accumulate={accumulate}"]
        config = resolve(load_config(None, [*settings, *keys]), gpu=False)
        job = assemble(config, open_task(config.data.shards, config.data.target, None), ranks)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            report, gradients = take_step(job)
        weights = sum(weight.numel() for weight in job.learner.parameters())
        moments = [state["exp_avg"] for state in job.step.optimizer.adam.state.values()]
        summed = [(call.args or [call.kwargs["tensor"]])[0] for call in all_reduce.call_args_list]
        found[zero, accumulate] = {
            "step": (report.losses, report.gradient_norm, report.predicted, gradients),
            "sent": sum(map(torch.numel, summed)) / weights,
            "kept": sum(map(torch.numel, moments)) / weights,
        }
    torch.save(found, out / str(rank))
    ranks.gather(None)
    os._exit(0)


def test_on_two_ranks_two_batches_give_the_gradient_of_a_double_one(tiny, tmp_path):
    stateless = [*tiny, "method.name=dann", "model.batch_norm=frozen", "train.precision=float32"]
    with ForkedJob(2, [], partial(steps_on_rank, stateless, tmp_path)) as job:
        assert job.wait() == [0, 0], job.output
    found = torch.load(tmp_path / "0")
    double = found.pop((0, 1))["step"]
    assert all(gradient.any() for gradient in double[-1].values())
    for accumulated in found.values():
        torch.testing.assert_close(accumulated["step"], double, rtol=1e-4, atol=1e-8)
    # Stage 2 keeps no whole gradient to add to, so it sends each batch's.
    assert [each["sent"] for each in found.values()] == pytest.approx([1, 1, 2], abs=0.01)
    assert [each["kept"] for each in found.values()] == pytest.approx([1, 0.5, 0.5], abs=0.01)


def test_each_accumulated_batch_moves_the_prototypes_as_a_step_would(make_job):
    accumulating, plain = make_job("train.accumulate=2"), make_job("train.steps=2")
    take_step(accumulating)
    for batch in plain.batches(Cursor()):
        plain.step(1, batch, 0.5, 0.0, Notes())()
    assert plain.learner.method.head.graph.prototypes.any()
    torch.testing.assert_close(accumulating.learner.state_dict(), plain.learner.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("zero", [0, 1, 2])
def test_a_bad_batch_before_the_last_changes_nothing(make_job, zero):
    job = make_job("train.accumulate=2", f"train.zero={zero}")
    take_step(job, 1.0)
    before, batch = {name: tensor.clone() for name, tensor in job.tensors().items()}, job.step.example_batch()
    job.step.accumulate(batch._replace(inputs=batch.inputs * torch.nan), 0.5)
    assert job.step(2, batch, 0.5, 1.0, Notes())().skipped
    torch.testing.assert_close(job.tensors(), before, rtol=0, atol=0)
    assert not take_step(job)[0].skipped


@pytest.mark.parametrize("zero", [1, 2])
def test_a_divided_step_reads_nothing_on_the_host(make_job, zero):
    job = make_job(f"train.zero={zero}")
    batch, controls = job.step.example_batch(), torch.tensor([0.5, 1.0, 0.0, *Notes()], device=job.ranks.device)
    before = [parameter.clone() for parameter in job.learner.parameters()]
    with host_reads() as found:
        job.step.run(batch.inputs, batch.labels, controls)
    assert not found
    assert not any(map(torch.equal, before, job.learner.parameters()))


def test_in_fp16_a_divided_step_unscales_as_a_whole_one(make_job):
    settings = ["train.precision=fp16", "train.batch_per_domain=2", "train.clip_norm=1"]
    (report, whole), (divided_report, divided) = (take_step(make_job(*settings, f"train.zero={n}")) for n in (0, 2))
    assert divided_report.gradient_norm == pytest.approx(report.gradient_norm, rel=0.01) and not report.skipped
    torch.testing.assert_close(divided, whole, rtol=0.02, atol=1e-4)


@pytest.mark.parametrize("method", ["ltc", "dann"])
def test_a_frozen_backbone_trains_with_all_three(make_job, tmp_path, method):
    """It has no activations to recompute, so that this one could not is no error."""
    torch.save(small_network().state_dict(), weights := tmp_path / "weights.pt")
    frozen = ["train.finetune=false", f"model.pretrained={weights}", f"method.name={method}", "train.accumulate=2"]
    (_, expected), (_, found) = (
        take_step(make_job(*frozen, *more)) for more in ([], ["train.zero=2", "train.recompute=true"])
    )
    assert any(gradient.any() for gradient in found.values())
    torch.testing.assert_close(found, expected)


def test_recomputing_keeps_less_and_changes_no_gradient_or_statistic(make_job):
    def run(*settings):
        job, kept = make_job(*RESNET, *settings), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda x: x):
            take_step(job, 1.0)
        take_step(job, 1.0)  # A residual branch starts switched off, and has gradients only now.
        return job.tensors(), len(kept)

    (plain, plain_kept), (recomputed, kept) = run(), run("train.recompute=true")
    torch.testing.assert_close(recomputed, plain, rtol=1e-5, atol=1e-7)
    assert kept < plain_kept - 50


@pytest.mark.parametrize("keys", [[], ["train.zero=2", "train.recompute=true"]])
def test_fixed_stages_stay_as_they_are_and_the_rest_get_the_same_gradients(make_job, keys):
    whole, job = make_job(*RESNET), make_job(*RESNET, "train.fixed_stages=2", *keys)
    before = {name: weight.clone() for name, weight in job.learner.backbone.named_parameters()}
    for each in (whole, job):
        each.config.train.clip_norm = 0
    (_, expected), (_, found) = take_step(whole, 1.0), take_step(job, 1.0)
    torch.testing.assert_close(found, {name: expected[name] for name in found})
    moved = {name.split(".")[0] for name, now in job.learner.backbone.named_parameters() if (now != before[name]).any()}
    assert moved == {"layer2", "layer3", "layer4"}


@pytest.mark.parametrize(("settings", "most"), [(RESNET, 4), ((), 0)])
def test_fixing_every_stage_is_refused(make_job, settings, most):
    with pytest.raises(UserError, match=f"train.fixed_stages to at most {most}"):
        make_job(*settings, "train.fixed_stages=5")


def test_a_backbone_that_cannot_recompute_is_refused(make_job):
    with pytest.raises(UserError, match=r"'digits_small' cannot recompute.*train\.recompute=false"):
        make_job("train.recompute=true")


@pytest.mark.parametrize("key", ["train.zero=1", "train.accumulate=2", "train.recompute=true"])
def test_no_step_with_these_keys_is_captured(make_job, monkeypatch, key):
    monkeypatch.setattr(rehearsal, "worth_trying", lambda device: FastPath(captured=True))
    monkeypatch.setattr(rehearsal, "_rehearse", lambda script: "")
    assert make_job(*RESNET, "train.capture=auto").step.path.captured
    assert not make_job(*RESNET, "train.capture=auto", key).step.path.captured
    with pytest.raises(UserError, match=f"train.capture=true cannot go with {key.partition('=')[0]}"):
        make_job(*RESNET, "train.capture=true", key)


def test_the_traced_step_passes_its_rehearsal_with_all_three(ranks, tiny):
    keys = ["train.zero=2", "train.accumulate=2", "train.recompute=true", "method.name=source_only"]
    config, graphs = resolve(load_config(None, [*tiny, *RESNET, *keys]), ranks.on_gpu), []
    shape = {"classes": 4, "domains": 3, "world": 1, "device": str(ranks.device), "precision": "float32"}

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        assert trial.disagreement(Script(config=config, path=FastPath(compiled=True), **shape)) is None
    torch.compiler.reset()
    assert len(graphs) == 5, "the four blocks and the method"
