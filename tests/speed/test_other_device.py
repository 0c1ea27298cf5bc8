"""The GPU's path as far as it goes without one: the step on the meta device, and DALI's graph."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ltc_scale.data.pipeline import Loader
from ltc_scale.metrics.recorder import Notes
from ltc_scale.training import engine
from ltc_scale.training.fast_path.rehearsal import FastPath
from ltc_scale.training.step import TrainingStep
from tests.speed.test_no_host_reads import RECIPES


class OneDevice(TorchDispatchMode):
    """Meta kernels accept tensors of any device, where a GPU's refuse them or copy them at each step."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if not all(tensor.is_meta for tensor in tensors):
            raise RuntimeError(f"{func} got a tensor on the CPU")
        # Fused Adam has no meta kernel for a rate that is a tensor.
        return None if "_fused_adam" in str(func) else func(*args, **(kwargs or {}))


def step_on_meta(job, plant=id):
    """DeepSpeed knows no meta device, so the two calls that it passes on are made directly."""
    learner, train = job.average.model.train().requires_grad_().to("meta"), job.config.train
    optimizer = engine._optimizer(learner, train, 1.0, torch.device("meta"))
    engine.start_moments(optimizer)
    bare = mock.Mock(module=learner, optimizer=optimizer, side_effect=learner, backward=torch.Tensor.backward)
    bare.step = optimizer.step
    step = TrainingStep(bare, job.config, replace(job.ranks, device=torch.device("meta")), FastPath())
    inputs = [*step.example_batch()[:2], torch.tensor([0.5, 1.0, 0.0, *Notes()], device="meta")]
    plant(learner)
    with OneDevice():
        return step.run(*inputs)


def cpu_buffer(learner):
    shift = torch.zeros(())
    learner.backbone.register_forward_hook(lambda module, inputs, features: features + shift)


def host_read(learner):
    learner.backbone.register_forward_hook(lambda module, inputs, features: features * features.sum().item())


@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_the_whole_step_runs_on_another_device_and_fails_on_what_is_planted(make_job, recipe):
    recipe = (*recipe, "train.precision=float32")  # The meta device has no autocast.
    assert step_on_meta(make_job(*recipe)).is_meta
    for plant, complaint in [(cpu_buffer, "on the CPU"), (host_read, "meta")]:
        with pytest.raises(RuntimeError, match=complaint):
            step_on_meta(make_job(*recipe), plant)


@pytest.mark.parametrize("augment", [True, False])
def test_dalis_gpu_graph_is_defined_and_decodes_no_region(augment):
    # With a device's index, serialising would start CUDA.
    graph = Loader(224, (0.5,) * 3, (0.5,) * 3, torch.device("cuda"), 2)._pipeline(iter(()), 112, augment).serialize()
    assert b"mixed" in graph and b"gpu" in graph
    assert b"ImageSlice" not in graph and b"ImageCrop" not in graph and b"ImageRandomCrop" not in graph
