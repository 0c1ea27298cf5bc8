"""The parts of a training job, put together from a configuration."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.build import Backbone, build_backbone
from ltc_scale.config.schema import Resolved
from ltc_scale.data.augmentation import Augmentation
from ltc_scale.data.pipeline import MAX_THREADS, Loader
from ltc_scale.data.reader import Roles, assign_roles
from ltc_scale.data.source import ImageSource, Source
from ltc_scale.data.task import Task
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.host import keep_freed_memory
from ltc_scale.method.batch import Batch
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.runs.model import ModelCard
from ltc_scale.training.engine import optimizer_tensors, start_engine
from ltc_scale.training.learner import Learner, WeightAverage, batch_layout, choose_precision
from ltc_scale.training.plan import Plan
from ltc_scale.training.rehearsal import Script, choose_path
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
        first, stride = cursor.position + self.ranks.rank * self.source.layout.size, self.plan.global_batch
        positions = range(first, first + self.plan.steps_left(cursor) * stride, stride)
        return self.source.training(positions)

    def seed_step(self, step: int) -> None:
        """Dropout then depends on nothing but the seed, the step and the rank, so there is no random state to keep."""
        seed = int(np.random.SeedSequence([self.config.run.seed, step, self.ranks.rank]).generate_state(1)[0])
        (torch.cuda.manual_seed if self.ranks.on_gpu else torch.default_generator.manual_seed)(seed)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds besides its card."""
        parts = {
            "live": self.learner.state_dict(),
            "average": dict(self.average.model.named_parameters()),
            "optimizer": optimizer_tensors(self.step.engine),
        }
        return {f"{part}.{name}": tensor for part, tensors in parts.items() for name, tensor in tensors.items()}

    def model_card(self) -> ModelCard:
        return ModelCard(
            classes=self.task.manifest.classes,
            domains=self.task.domains,
            backbone=self.config.model.backbone,
            image_size=self.config.data.image_size,
            mean=self.backbone.mean,
            std=self.backbone.std,
            shorter_side=self.task.manifest.shorter_side,
            norm_shares=self.learner.norm_shares,
            method=self.config.method,
        )


def assemble(config: Resolved, task: Task, ranks: Ranks, *, resuming: bool = False) -> Job:
    """Only the first rank reads pretrained weights: copy its tensors to the others."""
    data, train, side = config.data, config.train, config.data.image_size
    if not ranks.on_gpu:
        keep_freed_memory()
    layout = batch_layout(config, len(task.domains))
    roles = ranks.together(lambda: assign_roles(task, data.holdout, reveal_target=layout.target_labels))
    plan = Plan(train, train.batch_per_domain * ranks.world, max(map(len, roles.training)))

    torch.manual_seed(config.run.seed)
    weights = config.model.pretrained if ranks.is_first and not resuming else False
    backbone = ranks.together(lambda: build_backbone(config.model.backbone, side, weights))
    # On a GPU, a site's OMP_NUM_THREADS=1 must not starve the decoder.
    cores = ranks.cores if ranks.on_gpu else min(ranks.cores, torch.get_num_threads())
    threads = min(cores, MAX_THREADS) if data.threads == "auto" else data.threads
    loader = Loader(side, backbone.mean, backbone.std, ranks.device, threads)
    augmentation = Augmentation(data.mirror, data.smallest_crop, data.strong_sources)
    source = ImageSource(roles.training, layout, loader, augmentation, config.run.seed)

    precision, classes, domains = (
        choose_precision(train.precision, ranks),
        len(task.manifest.classes),
        len(task.domains),
    )
    shape: dict = {"classes": classes, "domains": domains, "world": ranks.world}
    # Before the model takes its place on the device, so that the rehearsal has the room that the run will have.
    path = choose_path(Script(config=config, device=str(ranks.device), precision=precision, **shape), ranks)
    learner = Learner(backbone, classes, layout, config, precision)
    engine = start_engine(learner, train, plan.learning_rate, ranks.device)
    average = WeightAverage(learner, train.average * plan.steps)
    step = TrainingStep(engine, config, ranks, path)
    return Job(config, task, ranks, roles, plan, source, backbone, learner, average, step)
