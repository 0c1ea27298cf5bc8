"""A step as CUDA graphs. At a small batch a step is bound by kernel launches, and a replay needs only one."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ltc_scale.method.collective import deferring_collectives

WARM_UP_CALLS = 3
"""Before capture: they let cuDNN choose its kernels and the compiler finish."""


class CapturedStep:
    """Replays a function of tensors. Each collective ends one graph and begins the next, so NCCL is never captured."""

    def __init__(self, function: Callable[..., Tensor], *examples: Tensor) -> None:
        """Calls `function` on the examples a few times. No DALI pipeline may be running: its threads wait for the
        whole device when they free a batch, which would ruin the capture."""
        self.inputs = [example.clone() for example in examples]
        self.parts: list[Callable[[], object]] = []
        self.pool = torch.cuda.graph_pool_handle()
        # A capture must end on the thread that began it, so the backward pass stays on this one.
        with _side_stream(), torch.autograd.set_multithreading_enabled(False):
            for _ in range(WARM_UP_CALLS):
                function(*self.inputs)
            torch.cuda.synchronize()
            gc.collect()
            torch.cuda.empty_cache()  # The graphs have memory of their own, and a small card has no room for both.
            self._begin_graph()
            try:
                with deferring_collectives(self._between_graphs):
                    self.output = function(*self.inputs)
            finally:
                self.graph.capture_end()

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The result is overwritten by the next call."""
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        for part in self.parts:
            part()
        return self.output

    def _begin_graph(self) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.parts.append(self.graph.replay)
        # NCCL's watchdog goes on using the GPU meanwhile, which a global capture would forbid.
        self.graph.capture_begin(self.pool, capture_error_mode="thread_local")

    def _between_graphs(self, collective: Callable[[], object]) -> None:
        self.graph.capture_end()
        self.parts.append(collective)
        self._begin_graph()


@contextmanager
def _side_stream() -> Iterator[None]:
    """The default stream cannot be captured, and autograd ties a gradient to the stream that first made it."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()
