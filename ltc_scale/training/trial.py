"""The process of a rehearsal: a few steps on the fast path beside the plain step. It exits 0 if they agree."""

import gc
import os
import signal
import sys
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.distributed.fake_pg import FakeStore

from ltc_scale.backbones.build import build_backbone
from ltc_scale.memory import explain_lack_of_memory
from ltc_scale.training.engine import start_engine
from ltc_scale.training.learner import Learner
from ltc_scale.training.ranks import Ranks
from ltc_scale.training.rehearsal import FastPath, Script
from ltc_scale.training.step import Notes, TrainingStep

STEPS = 3
ROUNDING = {"float32": 2**-10, "fp16": 2**-10, "bf16": 2**-7}
"""A GPU's float32 convolutions round their inputs as fp16 does."""
SLACK = 3
"""The fast path may stray this many times as far from the plain step as one rounding of the images takes it."""
LARGEST_ERROR = 0.7
"""However much rounding matters, a gradient that is missing is wrong by 1."""


class Trace(NamedTuple):
    losses: Tensor
    gradients: dict[str, Tensor]
    """By part of the model: Adam's moving average, which also shows that the optimiser ran."""


def disagreement(script: Script) -> str | None:
    plain = _trace(script, FastPath())
    rounded, fast = _trace(script, FastPath(), ROUNDING[script.precision]), _trace(script, script.path)
    compared = {"losses": [trace.losses for trace in (plain, rounded, fast)]}
    for part in plain.gradients:
        compared[f"gradients of {part}"] = [trace.gradients[part] for trace in (plain, rounded, fast)]
    for name, (expected, *others) in compared.items():
        noise, error = (float((found - expected).norm() / expected.norm().clamp(min=1e-20)) for found in others)
        allowed = min(SLACK * (noise + ROUNDING[script.precision]), LARGEST_ERROR)
        if not error <= allowed:
            return f"the {name} differ from the plain step's by {error:.1%}, where rounding explains {allowed:.1%}"
    return None


def _trace(script: Script, path: FastPath, rounding: float = 0) -> Trace:
    config, device = script.config, torch.device(script.device)
    gc.collect()
    torch.manual_seed(0)
    backbone = build_backbone(config.model.backbone, int(config.data.image_size))
    for name, weight in backbone.network.named_parameters():
        if weight.ndim == 1 and not name.endswith("bias") and weight.abs().max() < 0.01:
            nn.init.constant_(weight, 0.1)  # Residual branches start switched off, which would hide their faults.
    learner = Learner(backbone, script.classes, script.domains, config, script.precision)
    engine = start_engine(learner, config.train, 1.0, device)
    step = TrainingStep(engine, config, Ranks(0, script.world, device, 1), path)
    step.prepare()
    losses: list[float] = []
    for number in range(STEPS):
        torch.manual_seed(number)
        images, labels = step.example_batch()
        images = F.avg_pool2d(images, 5, 1, 2) * 5  # Smooth, as pictures are.
        images = images * (1 + rounding * torch.randn_like(images))
        # At a rate of 0 the weights stay the same on both paths, so differences do not grow from step to step.
        losses += step(number, images, labels, 0.5, 0.0, Notes())().losses.values()
    gradients: dict[str, list[Tensor]] = {}
    for name, weight in learner.named_parameters():
        part = ".".join(name.split(".")[:2])
        gradients.setdefault(part, []).append(engine.optimizer.state[weight]["exp_avg"].flatten().cpu())
    return Trace(torch.tensor(losses), {part: torch.cat(tensors) for part, tensors in gradients.items()})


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
        reason = disagreement(script)
    except Exception as error:  # The compiler, the driver and the allocator raise many types.
        reason = explain_lack_of_memory(error, "train") or f"{type(error).__name__}: {' '.join(str(error).split())}"
    print(f"\n{reason or ''}", flush=True)
    os._exit(bool(reason))  # Tearing down after a failed capture can hang.


if __name__ == "__main__":
    main()
