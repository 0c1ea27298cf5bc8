"""The DeepSpeed engine and its optimiser, set up so that a step never waits for the host."""

import logging
import os
from typing import Any, Never

import torch
from torch import Tensor, nn

from ltc_scale.config.schema import TrainSettings
from ltc_scale.training.learner import Learner


def start_engine(learner: Learner, settings: TrainSettings[Never], learning_rate: float, device: torch.device) -> Any:
    """ZeRO stage 0: these models fit one card, and the other stages wait on the host and flatten the weights."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed would spend 40 s compiling its own CPU collectives, which are not used. So it is told that it has none.
    deepspeed.ops.__compatible_ops__ = dict.fromkeys(deepspeed.git_version_info.installed_ops, False)
    engine, *_ = deepspeed.initialize(
        model=learner.to(device),
        optimizer=_optimizer(learner, settings, learning_rate, device),
        config={
            "train_micro_batch_size_per_gpu": settings.batch_per_domain,
            "zero_optimization": {"stage": 0},
            "gradient_clipping": 0,
            "timers": {"throughput": {"enabled": False}},
        },
    )
    # DeepSpeed would sum the gradients only after the backward pass. GradientExchange does so during it.
    engine.enable_backward_allreduce = False
    # Only now, since DeepSpeed's first broadcast fails on channels-last weights.
    learner.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    start_moments(engine.optimizer)
    return engine


def start_moments(optimizer: torch.optim.Optimizer) -> None:
    """Adam would make its state in its first step, after a checkpoint has to be read into it."""
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}


def optimizer_tensors(engine: Any) -> dict[str, Tensor]:
    return {
        f"{name}.{kind}": tensor
        for name, parameter in engine.module.named_parameters()
        for kind, tensor in engine.optimizer.state[parameter].items()
    }


def parameter_groups(backbone: nn.Module, method: nn.Module, settings: TrainSettings[Never], rate: float) -> list[dict]:
    decoupled = settings.optimizer == "adamw"
    return [
        {
            "params": [parameter for parameter in part.parameters() if (parameter.ndim > 1) == is_matrix],
            "weight_decay": settings.weight_decay if is_matrix or not decoupled else 0.0,
            "decoupled_weight_decay": decoupled,
            "peak_lr": peak,
        }
        for part, peak in [(backbone, rate), (method, rate * settings.head_rate_factor)]
        for is_matrix in (True, False)
        if any((parameter.ndim > 1) == is_matrix for parameter in part.parameters())
    ]


def _optimizer(
    learner: Learner, settings: TrainSettings[Never], rate: float, device: torch.device
) -> torch.optim.Optimizer:
    groups = parameter_groups(learner.backbone, learner.method, settings, rate)
    for group in groups:
        # A tensor, so that a captured step sees the rate change.
        group["lr"] = torch.tensor(group["peak_lr"], device=device)
    return torch.optim.Adam(groups, fused=True, capturable=device.type == "cuda")
