"""A step that never reads a value on the host keeps a GPU busy, and can be captured."""

from contextlib import contextmanager

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ltc_scale.metrics.recorder import Notes
from ltc_scale.runs.checkpoints import Cursor

aten = torch.ops.aten
RECIPES = [
    (),
    ("method.neighbours=all", "method.pseudo_labels=entropy", "method.entropy_weight=1", "method.dropout=0.5"),
    ("method.neighbours=1", "method.edge_weight=1", "method.vote=0.5"),
    ("method.graph=false",),
    *((f"method.name={name}",) for name in ("source_only", "dann", "m3sda", "mcd", "mdd", "mcc", "oracle")),
    ("data.target_labels=unread.csv",),
]


@contextmanager
def host_reads():
    found = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
                waits = any(index is not None and index.dtype == torch.bool for index in tree_leaves(args[1]))
            else:
                waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
            if waits:
                found.append(func)
            return func(*args, **(kwargs or {}))

    class Copies(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu, torch.tensor):
                found.append(func)
            return func(*args, **(kwargs or {}))

    with Operators(), Copies():
        yield found


@pytest.mark.parametrize("read", [float, bool, torch.nonzero, torch.Tensor.tolist, lambda x: x[x > 0]])
def test_host_reads_are_noticed(read):
    with host_reads() as found:
        read(torch.ones(1))
    assert found


@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_a_step_reads_nothing_on_the_host(make_job, recipe):
    job = make_job(*recipe)
    batch = next(job.batches(Cursor()))
    controls = torch.tensor([0.5, 1.0, 0.0, *Notes()], device=job.ranks.device)
    before = [parameter.clone() for parameter in job.learner.parameters()]
    with host_reads() as found:
        job.step.run(batch.inputs, batch.labels, controls)
        job.average.update(job.average.every)
    assert not found
    assert not any(map(torch.equal, before, job.learner.parameters()))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES, ids=" ".join)
def test_a_step_never_waits_for_the_gpu(make_job, recipe):
    job = make_job(*recipe)
    batches = job.batches(Cursor())
    job.step(1, next(batches), 0.5, 1.0, Notes())()
    torch.cuda.set_sync_debug_mode("error")
    try:
        report = job.step(2, next(batches), 0.5, 1.0, Notes())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not report().skipped
