"""The process of a rehearsal: a few steps on the fast path beside the plain step. It exits 0 if they agree."""

import gc
import os
import signal
import sys
import threading
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from ltc_scale.backbones.build import build_backbone
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.host import explain_lack_of_memory
from ltc_scale.metrics.recorder import Notes
from ltc_scale.training.engine import start_engine
from ltc_scale.training.fast_path.rehearsal import FastPath, Script
from ltc_scale.training.learner import Learner, batch_layout, shape_backward_pass
from ltc_scale.training.step import TrainingStep

STEPS = 3
ROUNDING = {"float32": 2**-10, "fp16": 2**-10, "bf16": 2**-7}
"""A GPU's float32 convolutions round their inputs as fp16 does."""
SLACK = 2
"""The fast path may stray this many times as far from the plain step as one rounding of the images takes it."""
LARGEST_CHANGE_OF_NORM = 0.25
"""In a deep network rounding turns a gradient a long way, but hardly changes its length."""


def disagreement(script: Script) -> str | None:
    plain, rounding = _trace(script, FastPath()), ROUNDING[script.precision]
    rounded, fast = _trace(script, FastPath(), rounding), _trace(script, script.path)
    for name, expected in plain.items():
        norm = expected.norm().clamp(min=1e-20)
        noise, error = (float((trace[name] - expected).norm() / norm) for trace in (rounded, fast))
        allowed = SLACK * (noise + rounding)
        if not error <= allowed or abs(fast[name].norm() - expected.norm()) > LARGEST_CHANGE_OF_NORM * norm:
            return f"the {name} differ from the plain step's by {error:.1%}, and rounding explains {noise:.1%}"
    return None


def _trace(script: Script, path: FastPath, rounding: float = 0) -> dict[str, Tensor]:
    """Features, losses, and for each part of the model Adam's mean gradient, which shows that the optimiser ran too."""
    config, device = script.config, torch.device(script.device)
    gc.collect()
    torch.manual_seed(0)
    backbone, layout = (
        build_backbone(config.model.backbone, config.data.image_size),
        batch_layout(config, script.domains),
    )
    for name, weight in backbone.network.named_parameters():
        if weight.ndim == 1 and not name.endswith("bias") and weight.abs().max() < 0.01:
            nn.init.constant_(weight, 0.1)  # Residual branches start switched off, which would hide their faults.
    shape_backward_pass(backbone, config)
    learner = Learner(backbone, script.classes, layout, config, script.precision)
    engine = start_engine(learner, config.train, 1.0, device)
    # The method makes hard choices, which would blow up the backbone's rounding. So it gets the same features on
    # every path, and the backbone's own are compared apart. Gradients still flow from the one to the other.
    own, given = torch.randn(2, layout.rows, backbone.features, device=device).unbind()

    def swap_features(module: nn.Module, images: object, features: Tensor) -> Tensor:
        own.data.copy_(features.detach())
        return given + (features - features.detach())

    learner.backbone.register_forward_hook(swap_features)
    step = TrainingStep(engine, config, Ranks(0, script.world, device, 1), path)
    step.prepare()
    trace: dict[str, list[Tensor]] = defaultdict(list)
    for number in range(STEPS):
        torch.manual_seed(number)
        batch = step.example_batch()
        images = 5 * F.avg_pool2d(batch.inputs, 5, 1, 2)  # Smooth, as pictures are.
        images *= 1 + rounding * torch.randn_like(images)
        given.normal_()
        batch = batch._replace(inputs=images)
        if config.train.accumulate > 1:
            step.accumulate(batch, 0.5)
        # At a rate of 0 the weights stay the same on both paths, so differences do not grow from step to step.
        report = step(number, batch, 0.5, 0.0, Notes())()
        trace["features"].append(own.flatten().to("cpu", copy=True))
        trace["losses"].append(torch.tensor(list(report.losses.values())))
    # Under ZeRO these repeat the first rank's parts, the first layers, whose gradients have passed through the rest.
    for name, tensor in step.optimizer.tensors().items():
        weight_name, _, kind = name.rpartition(".")
        if kind == "exp_avg":
            trace[f"gradients of {'.'.join(weight_name.split('.')[:2])}"].append(tensor.flatten().cpu())
    return {name: torch.cat(tensors) for name, tensors in trace.items()}


def _end_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    script = Script.model_validate_json(sys.argv[1])
    try:
        if script.device != "cpu":
            torch.cuda.set_device(script.device)
        # Collectives then do nothing, but the step has the graphs and the gaps that it will have in the job.
        os.environ["RANK"] = "0"
        dist.init_process_group("fake", rank=0, world_size=script.world, store=FakeStore())
        # The fake one would write this rank's part of the weights over the others.
        dist.all_gather_into_tensor = lambda *_, **__: None
        reason = disagreement(script)
    except Exception as error:  # The compiler, the driver and the allocator raise many types.
        reason = explain_lack_of_memory(error, "train") or f"{type(error).__name__}: {' '.join(str(error).split())}"
    print(f"\n{reason or ''}", flush=True)
    os._exit(bool(reason))  # Tearing down after a failed capture can hang.


if __name__ == "__main__":
    main()
