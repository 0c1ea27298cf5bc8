"""The parts of a training job, put together from a configuration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.build import Backbone, refuse_partial_patches
from ltc_scale.config.schema import Resolved
from ltc_scale.data.features import FeatureSource
from ltc_scale.data.roles import Roles, assign_roles
from ltc_scale.data.source import ImageSource, Source
from ltc_scale.data.task import Task
from ltc_scale.distributed.launchers import StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import SharedError
from ltc_scale.host import keep_freed_memory
from ltc_scale.method.batch import Batch
from ltc_scale.runs.checkpoints import CheckpointCard, Cursor, restore
from ltc_scale.training.earlier_model import first_backbone, start_head
from ltc_scale.training.engine import start_engine
from ltc_scale.training.fast_path.rehearsal import FastPath, Script, choose_path
from ltc_scale.training.learner import Learner, WeightAverage, batch_layout, choose_precision, shape_backward_pass
from ltc_scale.training.plan import Plan
from ltc_scale.training.sources import open_source
from ltc_scale.training.step import TrainingStep


@dataclass(frozen=True)
class Job:
    config: Resolved
    task: Task
    ranks: Ranks
    roles: Roles
    plan: Plan
    source: Source
    backbone: Backbone
    learner: Learner
    average: WeightAverage
    step: TrainingStep

    def batches(self, cursor: Cursor) -> Iterator[Batch]:
        """This rank's batches, from the cursor to the end of the run."""
        size, end = self.source.layout.size, cursor.position + self.plan.steps_left(cursor) * self.plan.global_batch
        return self.source.training(range(cursor.position + self.ranks.rank * size, end, size * self.ranks.world))

    def draw_sources_by(self, shares: list[float]) -> None:
        if isinstance(self.source, ImageSource):
            self.source.draw_sources_by(shares)

    def seed_step(self, step: int) -> None:
        """Dropout then depends on nothing but the seed, the step and the rank, so there is no random state to keep."""
        seed = int(np.random.SeedSequence([self.config.run.seed, step, self.ranks.rank]).generate_state(1)[0])
        (torch.cuda.manual_seed if self.ranks.on_gpu else torch.default_generator.manual_seed)(seed)

    def tensors(self) -> dict[str, Tensor]:
        """On the first rank, all that a checkpoint holds besides its card. All ranks must call it."""
        return self._model_tensors() | _named("optimizer", self.step.optimizer.tensors())

    def start_from(self, checkpoint: Path | None) -> CheckpointCard:
        """All ranks take the checkpoint's state or, without one, the first rank's."""
        model, optimizer = self._model_tensors(), self.step.optimizer.tensors()
        tensors = model | _named("optimizer", optimizer)
        card = self.ranks.on_first(lambda: restore(checkpoint, tensors) if checkpoint else CheckpointCard())
        self.ranks.copy_from_first(model.values())
        self.step.optimizer.take_from_first(optimizer)
        if card.loss_scale:
            self.step.scaler.load_state_dict(card.loss_scale)
        return card

    def _model_tensors(self) -> dict[str, Tensor]:
        average: dict[str, Tensor] = dict(self.average.model.named_parameters())
        return _named("live", self.learner.state_dict()) | _named("average", average)


def _named(part: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{part}.{name}": tensor for name, tensor in tensors.items()}


def assemble(
    config: Resolved,
    task: Task,
    ranks: Ranks,
    *,
    resuming: bool = False,
    beat: Callable[[], None] = lambda: None,
    stop: StopRequest | None = None,
) -> Job:
    """Only the first rank reads pretrained weights: copy its tensors to the others."""
    data, train, classes = config.data, config.train, len(task.classes)
    if not ranks.on_gpu:
        keep_freed_memory()
    layout = batch_layout(config, len(task.domains))
    roles = ranks.together(lambda: assign_roles(task, data.holdout, reveal_target=layout.target_labels))

    torch.manual_seed(config.run.seed)
    # A checkpoint holds the backbone only if that is trained.
    with_weights = ranks.is_first and not (resuming and train.finetune)
    backbone = ranks.together(lambda: first_backbone(config, with_weights))
    if not resuming:
        ranks.together(lambda: refuse_partial_patches(backbone, data.image_size))
    ranks.together(lambda: shape_backward_pass(backbone, config))
    source = open_source(config, roles, layout, backbone, ranks, beat, stop)
    precision, path = "float32", FastPath()
    if train.finetune:
        precision = choose_precision(train.precision, ranks)
        shape: dict = {"classes": classes, "domains": layout.domains, "world": ranks.world}
        # Before the model takes its place on the device, so that the rehearsal has the room that the run will have.
        path = choose_path(Script(config=config, device=str(ranks.device), precision=precision, **shape), ranks)

    plan = Plan(
        train,
        train.batch_per_domain * ranks.world * train.accumulate,
        max(map(len, roles.training[: layout.domains - (not train.finetune)])),
    )
    learner = Learner(backbone, classes, layout, config, precision)
    if task.target_labels and (layout.target_labels or not (layout.target_views or learner.method.remembered())):
        raise SharedError(
            f"{config.method.variant} cannot train on data.target_labels. Leave them out, or to add them to a plain "
            "classifier's training, set method.name=adabn."
        )
    ranks.together(lambda: with_weights and start_head(config, learner.method, backbone.features, task.classes))
    engine = start_engine(learner, train, plan.learning_rate, ranks.device)
    if isinstance(source, FeatureSource):
        learner.method.study(source.domains)
    average = WeightAverage(learner, train.average * plan.steps)
    return Job(
        config, task, ranks, roles, plan, source, backbone, learner, average, TrainingStep(engine, config, ranks, path)
    )
