"""What a stage leaves when its training is over: the model and the result."""

from importlib.metadata import version
from pathlib import Path
from statistics import fmean

import numpy as np

from ltc_scale.distributed.devices import device_name
from ltc_scale.errors import UserError
from ltc_scale.metrics import RunFacts
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.runs.model import Learnt, ModelCard, frozen_network, save_model
from ltc_scale.training.assembly import Job
from ltc_scale.training.guards import COLLAPSE_MIN_STEPS, collapse_error, compare_graphs, has_collapsed
from ltc_scale.training.loop import Loop

SOURCE_MARGIN = 1
"""Points of accuracy on held-out source images that fine-tuning may lose before the frozen model is kept instead."""
FEWEST_JUDGED = 20
"""Fewer target images may well be of one class."""


def finish(loop: Loop, facts: RunFacts, folder: RunFolder) -> None:
    job, scores = loop.job, loop.scores or loop.evaluate()
    target, digests = job.task.target, compare_graphs(job.average.model.method, job.ranks)
    inherited = loop.state.inherited

    frozen = job.ranks.on_first(folder.first_stage.result)
    # A model of a few steps, as in a trial of the set-up, is not expected to have learnt anything.
    is_judged = (
        job.config.train.finetune and job.config.train.stop_on_collapse and facts.last_step >= COLLAPSE_MIN_STEPS
    )
    collapsed = has_collapsed(scores.target_shares, loop.state.health.expected_classes)
    if is_judged and collapsed and scores.images[target] >= FEWEST_JUDGED:
        raise collapse_error("the final model uses", scores.target_shares)

    def save() -> None:
        history, card = folder.history(), RunCard.load(folder.path)
        if not history or history[-1].step < facts.last_step:
            loop.recorder.write(loop.state.health, 1, 0, loop.checkpoints.saved_at, scores)
        result = Result(
            method=facts.method,
            target=target,
            seed=job.config.run.seed,
            uses_target_labels=job.source.layout.target_labels or job.roles.leaks or target in inherited.domains,
            target_accuracy=scores.accuracy.get(target),
            target_images=scores.images[target],
            source_accuracy={domain: value for domain, value in scores.accuracy.items() if domain != target},
            source_images={domain: scores.images[domain] for domain in scores.accuracy if domain != target},
            target_score=scores.target_score,
            steps=facts.last_step,
            skipped_steps=loop.state.health.skipped_steps,
            resumed_from=facts.first_step,
            images_per_second=loop.recorder.images_per_second or (history[-1].images_per_second if history else None),
            device=device_name(job.ranks.device),
            ranks=facts.ranks,
            compiled=job.step.path.compiled,
            captured=job.step.path.captured,
            graph_nodes=facts.graph_nodes,
            graph_digests=digests,
            neighbour_weight=scores.observations.get("neighbour_weight"),
            own_class_share=history[-1].own_class_share if history else None,
            version=version("ltc-scale"),
            finetuned=job.config.train.finetune,
            agreement=scores.observations.get("agreement"),
            target_shares=dict(zip(job.task.classes, scores.target_shares, strict=True)),
            target_labels_used=len(job.task.target_labels),
        )
        try:
            if (
                frozen
                and "train.finetune" in card.automatic
                and (loss := _loss_on_sources(frozen, result)) > SOURCE_MARGIN
            ):
                print(f"\nFine-tuning lost {loss:.1f} points on held-out source images, so the frozen model is kept.")
                return folder.take_first_stage(with_history=False)
            save_job_model(job, folder.model, inherited)
            return result.save(folder.path)
        except OSError as error:
            raise UserError(
                f"The model could not be written to {folder.path}: {error.strerror}. Make room, and run it again."
            ) from None

    job.ranks.on_first(save)


def _loss_on_sources(before: Result, after: Result) -> float:
    scored = before.source_accuracy.keys() & after.source_accuracy.keys()
    return fmean([before.source_accuracy[name] - after.source_accuracy[name] for name in scored] or [0])


def save_job_model(job: Job, folder: Path, inherited: Learnt) -> None:
    given = job.roles.training[-1].select(np.array(list(job.task.target_labels), int))
    card = ModelCard(
        classes=job.task.classes,
        domains=job.task.domains,
        backbone=job.config.model.backbone,
        image_size=job.config.data.image_size,
        mean=job.backbone.mean,
        std=job.backbone.std,
        shorter_side=job.task.manifest.shorter_side,
        norm_shares=job.learner.norm_shares,
        method=job.config.method,
        pixel_ranges={domain: job.task.manifest.ranges_of(domain) for domain in job.task.domains},
        frozen=not job.config.train.finetune,
        labelled=list(dict.fromkeys([*(digest.hex() for digest in given.digests()), *inherited.images])),
        inherited=inherited,
    )
    model = job.average.model
    network = frozen_network(job.backbone.network, model.backbone) if card.frozen else model.backbone
    save_model(folder, card, network, model.method.head)
