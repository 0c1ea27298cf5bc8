"""Counting what a step sends, on real ranks."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness.forked_job import ForkedJob
from ltc_scale.training.learner import Learner


class Transfer(NamedTuple):
    bytes: int
    backward_done: float | None
    """The share of the backbone's backward operations done when it leaves; None in the forward pass."""


class StepWatcher(TorchDispatchMode):
    """Sees every collective, whoever calls it, from the second step's start to the third's. Then it ends the rank."""

    def __init__(self, out: Path) -> None:
        super().__init__()
        self.out, self.steps, self.operations, self.backward_began = out, 0, 0, False
        self.sent: list[tuple[int, int | None]] = []

    def __torch_dispatch__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if str(func).startswith(("c10d.", "_c10d")):
            size = sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
            self.sent.append((size, self.operations if self.backward_began else None))
        elif func is torch.ops.aten.convolution_backward.default:
            gradient, _, weight = args[:3]
            self.operations += gradient.numel() * weight[0].numel()
        self.backward_began |= torch._C._current_graph_task_id() >= 0
        return func(*args, **(kwargs or {}))

    def before_forward(self, module: nn.Module, _: object) -> None:
        self.steps += isinstance(module, Learner)
        if isinstance(module, Learner) and self.steps == 2:
            self.__enter__()
        elif self.steps == 3:
            self.__exit__(None, None, None)
            if dist.get_rank() == 0:
                shares = [(size, None if done is None else done / self.operations) for size, done in self.sent]
                self.out.write_text(json.dumps(shares))
            dist.barrier()
            os._exit(0)


def _watch(out: Path, rank: int) -> None:
    nn.modules.module.register_module_forward_pre_hook(StepWatcher(out).before_forward)


def count_transfers(world: int, settings: Sequence[str], folder: Path) -> list[Transfer]:
    """Of one whole turn of the training loop, with logging."""
    out = folder / f"transfers-{world}.json"
    words = ["train", *settings, "train.steps=10", "train.log_every=1", f"run.dir={folder / f'run-{world}'}"]
    with ForkedJob(world, words, partial(_watch, out)) as job:
        job.wait()
        if not out.exists():
            sys.exit(job.output)
    return [Transfer(*row) for row in json.loads(out.read_text())]
