"""The parts of a training job, put together from a configuration."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ltc_scale.backbones.build import Backbone, build_backbone
from ltc_scale.config.schema import Resolved
from ltc_scale.data.augmentation import Augmentation
from ltc_scale.data.features import FeatureSource
from ltc_scale.data.pipeline import MAX_THREADS, Loader
from ltc_scale.data.roles import Roles, assign_roles
from ltc_scale.data.source import ImageSource, Source
from ltc_scale.data.task import Task
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.host import keep_freed_memory
from ltc_scale.method.batch import Batch
from ltc_scale.runs.checkpoints import Cursor
from ltc_scale.runs.model import ModelCard, frozen_network, save_model
from ltc_scale.training.engine import optimizer_tensors, start_engine
from ltc_scale.training.feature_pass import FeaturePass
from ltc_scale.training.learner import Learner, WeightAverage, batch_layout, choose_precision
from ltc_scale.training.plan import Plan
from ltc_scale.training.rehearsal import FastPath, Script, choose_path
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

    def save_model(self, folder: Path) -> None:
        card = ModelCard(
            classes=self.task.classes,
            domains=self.task.domains,
            backbone=self.config.model.backbone,
            image_size=self.config.data.image_size,
            mean=self.backbone.mean,
            std=self.backbone.std,
            shorter_side=self.task.manifest.shorter_side,
            norm_shares=self.learner.norm_shares,
            method=self.config.method,
            pixel_ranges={domain: self.task.manifest.ranges_of(domain) for domain in self.task.domains},
            frozen=not self.config.train.finetune,
        )
        model = self.average.model
        network = frozen_network(self.backbone.network, model.backbone) if card.frozen else model.backbone
        save_model(folder, card, network, model.method.head)


def assemble(
    config: Resolved, task: Task, ranks: Ranks, *, resuming: bool = False, beat: Callable[[], None] = lambda: None
) -> Job:
    """Only the first rank reads pretrained weights: copy its tensors to the others."""
    data, train, classes = config.data, config.train, len(task.classes)
    if not ranks.on_gpu:
        keep_freed_memory()
    layout = batch_layout(config, len(task.domains))
    roles = ranks.together(lambda: assign_roles(task, data.holdout, reveal_target=layout.target_labels))

    torch.manual_seed(config.run.seed)
    # A checkpoint holds the backbone only if that is trained.
    weights = config.model.pretrained if ranks.is_first and not (resuming and train.finetune) else False
    backbone = ranks.together(lambda: build_backbone(config.model.backbone, data.image_size, weights))
    # On a GPU, a site's OMP_NUM_THREADS=1 must not starve the decoder.
    cores = ranks.cores if ranks.on_gpu else min(ranks.cores, torch.get_num_threads())
    threads = min(cores, MAX_THREADS) if data.threads == "auto" else data.threads
    loader = Loader(data.image_size, backbone.mean, backbone.std, ranks.device, threads)

    source: Source
    if train.finetune:
        augmentation = Augmentation(data.mirror, data.smallest_crop, data.strong_sources)
        source = ImageSource(roles.training, layout, loader, augmentation, config.run.seed)
        precision = choose_precision(train.precision, ranks)
        shape: dict = {"classes": classes, "domains": layout.domains, "world": ranks.world}
        # Before the model takes its place on the device, so that the rehearsal has the room that the run will have.
        path = choose_path(Script(config=config, device=str(ranks.device), precision=precision, **shape), ranks)
    else:
        roles.training[:-1] = [images.first_of_each_class(data.source_images) for images in roles.training[:-1]]
        unseen = [
            images
            for images, trained in zip(roles.scoring, roles.training, strict=True)
            if trained.rows_of(images) is None
        ]
        sets = [*roles.training, *unseen]
        stored = list(zip(sets, FeaturePass(config, backbone, loader, ranks, beat)(sets), strict=True))
        source, precision, path = FeatureSource(stored, layout, config.run.seed), "float32", FastPath()
        torch.manual_seed(config.run.seed)

    plan = Plan(
        train,
        train.batch_per_domain * ranks.world,
        max(map(len, roles.training[: layout.domains - (not train.finetune)])),
    )
    learner = Learner(backbone, classes, layout, config, precision)
    engine = start_engine(learner, train, plan.learning_rate, ranks.device)
    if isinstance(source, FeatureSource):
        learner.method.study(source.domains)
    average = WeightAverage(learner, train.average * plan.steps)
    return Job(
        config, task, ranks, roles, plan, source, backbone, learner, average, TrainingStep(engine, config, ranks, path)
    )
