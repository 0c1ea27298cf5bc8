"""Reasons to stop a run that would otherwise go on to a worthless result."""

import hashlib
from typing import Never

import numpy as np
import torch

from ltc_scale.config.schema import TrainSettings
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import SharedError
from ltc_scale.method.interface import Method
from ltc_scale.method.scores import effective_classes
from ltc_scale.metrics.recorder import Report
from ltc_scale.runs.checkpoints import Health

RECENT_IMAGES_PER_CLASS = 20
COLLAPSE_AFTER, COLLAPSE_LASTING, COLLAPSE_MIN_STEPS = 0.2, 0.15, 100
"""A collapse counts after this share of the run, once it has lasted that share of it and so many steps."""
ONE_CLASS, NEARLY_ONE_CLASS = 0.999, 1.25
"""A class's share of all predictions, and a number of classes in effect."""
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
    collapsed = progress > COLLAPSE_AFTER and has_collapsed(health.predicted, health.expected_classes)
    health.collapsed_in_a_row = health.collapsed_in_a_row + 1 if collapsed else 0
    if settings.stop_on_collapse and health.collapsed_in_a_row >= max(COLLAPSE_LASTING * steps, COLLAPSE_MIN_STEPS):
        raise collapse_error(f"for {health.collapsed_in_a_row} steps they have used", health.predicted)


def has_collapsed(shares: list[float], expected_classes: float | None) -> bool:
    """All but one class is lost, or nine in ten of those that the target seems to have. Without an estimate of the
    target's own, that is all classes. A class of one image in a hundred is not lost."""
    expected, in_use = expected_classes or len(shares), effective_classes(torch.tensor(shares))
    if max(shares) > ONE_CLASS * sum(shares):
        return expected > NEARLY_ONE_CLASS
    return in_use < min(len(shares) ** 0.25, expected / 10)


def collapse_error(what: str, shares: list[float]) -> GuardError:
    return GuardError(
        "collapsed",
        f"Target predictions have collapsed: {what}, in effect, {effective_classes(torch.tensor(shares)):.1f} of "
        f"{len(shares)} classes. Start a new run with a lower method.self_training_weight or train.learning_rate. If "
        "the target truly has so few classes, go on with train.stop_on_collapse=false.",
    )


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
