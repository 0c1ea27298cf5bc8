"""Compilation and CUDA graphs. At a small batch a step is bound by kernel launches, and these remove most of them."""

import os
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from ltc_scale.backbones.domain_norm import DomainBatchNorm

EAGER_STEPS = 3
"""Before capture: they let cuDNN choose its kernels and the compiler finish."""
SETTLING_SECONDS = 1
"""DALI frees a batch from a thread that first waits for the whole device, and such a wait would ruin a capture."""


def compile_backbone(backbone: nn.Module) -> None:
    """Block by block: equal blocks share their code, and a block's gradients can leave while earlier ones compute."""
    # torch's own cache is under /tmp, which a requeued job on another node would not find.
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "ltc-scale", "compiled")
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", "/tmp/torchinductor_").startswith("/tmp/torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache)
    torch._dynamo.config.recompile_limit = 64
    stages = [child for child in backbone.children() if isinstance(child, nn.Sequential | nn.ModuleList)]
    blocks = [block for stage in stages for block in stage if any(block.children())]
    # A ResNet's first BatchNorm is in no block, and has the largest input of all.
    stem = [child for child in backbone.children() if isinstance(child, DomainBatchNorm | nn.BatchNorm2d)]
    for block in [*stem, *blocks] if blocks else [backbone]:
        block.forward = torch.compile(block.forward, dynamic=False)  # type: ignore[method-assign]


class CapturedStep:
    """Runs a function of tensors eagerly a few times, then captures it in a CUDA graph and replays that."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function, self.calls = function, 0
        self.stream, self.graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, *inputs: Tensor) -> Tensor:
        self.calls += 1
        if self.calls <= EAGER_STEPS:
            # Autograd ties a gradient to the stream that first made it, which must be the one that is captured.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                output = self.function(*inputs)
            self.stream.synchronize()
            return output
        if self.calls == EAGER_STEPS + 1:
            self.inputs = [tensor.clone() for tensor in inputs]
            torch.cuda.synchronize()
            time.sleep(SETTLING_SECONDS)
            # DALI's threads go on using the GPU meanwhile, which a global capture would forbid.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.output = self.function(*self.inputs)
        for static, tensor in zip(self.inputs, inputs, strict=True):
            static.copy_(tensor)
        self.graph.replay()
        return self.output
