"""The DeepSpeed engine and its optimiser, set up so that a step never waits for the host."""

import logging
import os
import warnings
from typing import Any, Never

import torch
import torch.distributed as dist
from torch import nn

from ltc_scale.config.schema import TrainSettings
from ltc_scale.distributed.gradients import BUCKET_ELEMENTS
from ltc_scale.distributed.optimizers import MOMENTS
from ltc_scale.method.collective import other_ranks_may_be_lost, world_size
from ltc_scale.training.learner import Learner


def start_engine(learner: Learner, settings: TrainSettings[Never], learning_rate: float, device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # DeepSpeed would spend 40 s compiling its own CPU collectives, which are not used. So it is told that it has none.
    deepspeed.ops.__compatible_ops__ = dict.fromkeys(deepspeed.git_version_info.installed_ops, False)
    if settings.zero:
        # In a group of their own, its collectives would have another timeout, and the watchdog would not count them.
        deepspeed.utils.groups._WORLD_GROUP = dist.group.WORLD
    engine, *_ = deepspeed.initialize(
        model=learner.to(device),
        optimizer=_optimizer(learner, settings, learning_rate, device),
        config={
            "train_micro_batch_size_per_gpu": settings.batch_per_domain,
            "zero_optimization": {
                "stage": settings.zero,
                # The step clips and skips on the device, where DeepSpeed would read its norm on the host.
                **({"compute_grad_norm": False} if settings.zero else {}),
                # Or a rank would hold its part of the gradients twice.
                "contiguous_gradients": False,
                "reduce_bucket_size": BUCKET_ELEMENTS,
            },
            "gradient_allreduce_op": "sum",
            "communication_data_type": "bf16" if wire_dtype(learner) == torch.bfloat16 else "fp32",
            "gradient_clipping": 0,
            "timers": {"throughput": {"enabled": False}},
        },
    )
    if settings.zero:
        _drop_master_weights(engine.optimizer)
        _notice_lost_ranks(deepspeed.comm.comm.cdb)
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor. is deprecated", FutureWarning)
    else:
        # DeepSpeed would sum the gradients only after the backward pass. GradientExchange does so during it.
        engine.enable_backward_allreduce = False
        # Only now, since DeepSpeed's first broadcast fails on channels-last weights. ZeRO's must stay as they are.
        learner.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    start_moments(engine.basic_optimizer)
    return engine


def wire_dtype(learner: Learner) -> torch.dtype:
    """Of the gradients on their way between ranks."""
    return torch.bfloat16 if learner.precision == "bf16" and world_size() > 1 else torch.float32


def _drop_master_weights(zero: Any) -> None:
    """ZeRO updates a float32 copy of a rank's part of the weights. These are float32 already, so the part itself
    serves, which saves the copy's memory and leaves none to go stale when a checkpoint is read."""
    for master, parts in zip(zero.single_partition_of_fp32_groups, zero.parallel_partitioned_bit16_groups, strict=True):
        master.data = parts[dist.get_rank()]
    zero._link_all_hp_params()  # Its views of the copies would keep them alive.


def _notice_lost_ranks(backend: Any) -> None:
    """Only around the collectives: any other error of a backward pass must keep its own message."""
    for name in ("all_reduce", "all_gather_into_tensor"):
        setattr(backend, name, other_ranks_may_be_lost()(getattr(backend, name)))


def start_moments(optimizer: torch.optim.Optimizer) -> None:
    """Adam would make its state in its first step, after a checkpoint has to be read into it."""
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        moments = {kind: torch.zeros_like(weight) for kind in MOMENTS}
        optimizer.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}


def parameter_groups(backbone: nn.Module, method: nn.Module, settings: TrainSettings[Never], rate: float) -> list[dict]:
    decoupled = settings.optimizer == "adamw"
    return [
        {
            "params": weights,
            "weight_decay": settings.weight_decay if is_matrix or not decoupled else 0.0,
            "decoupled_weight_decay": decoupled,
            "peak_lr": peak,
        }
        for part, peak in [(backbone, rate), (method, rate * settings.head_rate_factor)]
        for is_matrix in (True, False)
        if (weights := [each for each in part.parameters() if each.requires_grad and (each.ndim > 1) == is_matrix])
    ]


def _optimizer(
    learner: Learner, settings: TrainSettings[Never], rate: float, device: torch.device
) -> torch.optim.Optimizer:
    groups = parameter_groups(learner.backbone, learner.method, settings, rate)
    for group in groups:
        # A tensor, so that a captured step sees the rate change.
        group["lr"] = torch.tensor(group["peak_lr"], device=device)
    return torch.optim.Adam(groups, fused=True, capturable=device.type == "cuda")
