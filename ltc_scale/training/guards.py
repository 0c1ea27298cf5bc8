"""Reasons to stop a run that would otherwise go on to a worthless result."""

import hashlib
from typing import Never

import numpy as np
import torch

from ltc_scale.config.schema import TrainSettings
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import SharedError
from ltc_scale.method.interface import Method
from ltc_scale.metrics.recorder import Report
from ltc_scale.runs.checkpoints import Health

RECENT_IMAGES_PER_CLASS = 20
COLLAPSE_AFTER, COLLAPSE_LASTING, COLLAPSE_MIN_STEPS = 0.2, 0.15, 100
"""A collapse counts after this share of the run, once it has lasted that share of it and so many steps."""
ADJACENCY_TOLERANCE = 1e-3


class GuardError(SharedError):
    """All ranks raise this at the same step."""

    def __init__(self, ending: str, message: str) -> None:
        super().__init__(message)
        self.ending = ending


def check_step(health: Health, report: Report, settings: TrainSettings[Never], progress: float, steps: int) -> None:
    """Note a step in `health`, and stop the run if that is now past hope."""
    health.skipped_steps += report.skipped and not report.overflowed
    health.skipped_in_a_row = health.skipped_in_a_row + 1 if report.skipped else 0
    if health.skipped_in_a_row >= settings.max_skipped:
        raise GuardError(
            "non_finite",
            f"The loss or its gradient was not finite for {health.skipped_in_a_row} steps in a row, up to step "
            f"{report.step}. None of them changed the model. Start a new run with a lower train.learning_rate.",
        )
    if report.skipped or not (images := float(report.predicted.sum())):
        return
    classes = len(report.predicted)
    kept = 1 - images / (images + RECENT_IMAGES_PER_CLASS * classes)
    health.predicted = (kept * torch.tensor(health.predicted or 0.0) + report.predicted).tolist()
    in_use = health.predicted_classes or classes
    collapsed = progress > COLLAPSE_AFTER and in_use < collapse_bound(classes)
    health.collapsed_in_a_row = health.collapsed_in_a_row + 1 if collapsed else 0
    if settings.stop_on_collapse and health.collapsed_in_a_row >= max(COLLAPSE_LASTING * steps, COLLAPSE_MIN_STEPS):
        raise GuardError(
            "collapsed",
            f"Target predictions have collapsed: for {health.collapsed_in_a_row} steps they have used, in effect, "
            f"{in_use:.1f} of {classes} classes. Start a new run with a lower method.self_training_weight or "
            "train.learning_rate. If the target truly has so few classes, go on with train.stop_on_collapse=false.",
        )


def collapse_bound(classes: int) -> float:
    """1.8 of 10 classes and 4.3 of 345: far below what a hard or a skewed target uses."""
    return classes**0.25


def compare_graphs(method: Method, ranks: Ranks) -> list[str]:
    """Every rank's digest of its prototypes, bandwidth and pseudo-label state. A difference ends the run."""
    exact, degrees = method.shared_state()
    digest = hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in exact))
    found = ranks.gather((digest.hexdigest()[:16], degrees))
    first_digest, first_degrees = found[0]
    apart = [
        str(rank)
        for rank, (digest_of_rank, degrees_of_rank) in enumerate(found)
        if digest_of_rank != first_digest
        or not np.allclose(degrees_of_rank, first_degrees, rtol=ADJACENCY_TOLERANCE, atol=ADJACENCY_TOLERANCE)
    ]
    if apart:
        raise GuardError(
            "ranks_disagree",
            f"Ranks disagree: the graph of rank {', '.join(apart)} differs from that of rank 0. Suspect faulty "
            "hardware or unlike software on the nodes. The same command resumes from the last checkpoint.",
        )
    return [digest_of_rank for digest_of_rank, _ in found]
