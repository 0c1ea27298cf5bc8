"""At a small batch a GPU's step is bound by kernel launches. Compiling fuses kernels, and CUDA graphs replay them."""

import gc
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import Tensor, nn

from ltc_scale.backbones.domain_norm import DomainBatchNorm
from ltc_scale.method.collective import deferring_collectives
from ltc_scale.storage import cache_folder

OPTIONS: dict = {
    # With torch's own random numbers, dropout is the same on every path.
    "fallback_random": True,
    # BatchNorm reads many small tensors, which Inductor would take as a reason to write out the large ones.
    "realize_reads_threshold": 16,
    "realize_acc_reads_threshold": 32,
    "realize_opcount_threshold": 100,
}
WARM_UP_CALLS = 3
"""Before capture: they let cuDNN choose its kernels and the compiler finish."""


def use_compile_cache() -> None:
    """torch's own cache is in a temporary folder, which the next job would not find.

    Each host has a folder of its own: hosts that compile into one folder on NFS get stale file handles.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing the compiler sets the variable to its default, so being set does not mean that the user chose it.
    if Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()) == Path(default_cache_dir()):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder("compiled", socket.gethostname()))


def compile_backbone(backbone: nn.Module, *, blocks_only: bool = False) -> None:
    """Block by block: equal blocks share their code, and a block's gradients can leave while earlier ones compute.

    A backbone that recomputes calls its blocks past their stage, so compiling the rest would trace all as one graph.
    """
    _move_activations_into_norms(backbone)
    for layer in backbone.modules():
        if type(layer) is nn.AdaptiveAvgPool2d and layer.output_size == 1:
            layer.forward = _mean_over_pixels  # type: ignore[method-assign, assignment]
    rows = [child for child in backbone.children() if type(child) is nn.Sequential]
    stages = [row for row in rows if all(any(block.children()) for block in row)]
    for stage in stages:
        for block in stage:
            compile_module(block)
        stage.forward = torch.compiler.disable(stage.forward, recursive=True)  # type: ignore[method-assign]
    if not (blocks_only and any(map(len, stages))):
        # What lies outside the stages, such as a ResNet's stem, which has the largest tensors of all.
        compile_module(backbone)


def compile_module(module: nn.Module) -> None:
    use_compile_cache()
    torch._dynamo.config.recompile_limit = 64
    module.forward = torch.compile(module.forward, dynamic=False, options=OPTIONS)  # type: ignore[method-assign]


def _move_activations_into_norms(backbone: nn.Module) -> None:
    """A ResNet's inner ReLUs directly follow their norms, whose backward pass then reads one tensor fewer."""
    for block in backbone.modules():
        for number in {BasicBlock: "1", Bottleneck: "12"}.get(type(block), ""):
            norm = getattr(block, f"bn{number}")
            if isinstance(norm, DomainBatchNorm) and norm.activation is None:
                del norm.activation
                norm.activation = getattr(block, f"act{number}")
                setattr(block, f"act{number}", nn.Identity())


def _mean_over_pixels(maps: Tensor) -> Tensor:
    """Global pooling whose gradient is channels-last, as the last block wants it."""
    return maps.movedim(1, -1).mean((1, 2))[:, :, None, None]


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
