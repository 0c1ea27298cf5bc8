"""CUDA graphs imitated on a CPU: a capture notes each operator, and a replay runs them again on the same tensors.

As with the real ones, no Python of the step runs in a replay, and a collective inside a capture is an error.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ltc_scale.training import assembly
from ltc_scale.training.fast_path import acceleration
from ltc_scale.training.fast_path.rehearsal import FastPath


class Graph:
    capturing = None

    def capture_begin(self, pool, capture_error_mode):
        assert Graph.capturing is None
        Graph.capturing, self.operators = self, []

    def capture_end(self):
        assert Graph.capturing is self and self.operators
        Graph.capturing = None

    @torch.no_grad()
    def replay(self):
        for operator, arguments, options, results in self.operators:
            for old, new in zip(results, _tensors(operator(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Noting(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if Graph.capturing and func.namespace != "profiler":
            assert func.namespace != "c10d", "a collective was captured"
            Graph.capturing.operators.append((func, args, kwargs or {}, _tensors(results)))
        return results


def _tensors(results):
    return [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor)]


def install():
    @contextmanager
    def noting():
        with Noting():
            yield

    torch.cuda.CUDAGraph, acceleration._side_stream = Graph, noting
    torch.cuda.graph_pool_handle = torch.cuda.synchronize = nullcontext


def capture_on_cpu(rank):
    install()
    assembly.choose_path = lambda *_: FastPath(captured=True)
    real = acceleration.CapturedStep.__call__

    def call(step, *inputs):
        print(f"replaying {len(step.parts)} parts", flush=True)
        return real(step, *inputs).clone()  # On a GPU, the copy to the host does this.

    acceleration.CapturedStep.__call__ = call
