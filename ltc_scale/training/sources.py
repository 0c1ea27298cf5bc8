"""What a stage trains on: augmented images, or a frozen backbone's features of them."""

from collections.abc import Callable

import torch

from ltc_scale.backbones.build import Backbone
from ltc_scale.config.schema import Resolved
from ltc_scale.data.augmentation import Augmentation
from ltc_scale.data.features import FeatureSource
from ltc_scale.data.pipeline import MAX_THREADS, Loader
from ltc_scale.data.roles import Roles
from ltc_scale.data.source import ImageSource, Source
from ltc_scale.distributed.launchers import StopRequest
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.method.batch import Layout
from ltc_scale.training.feature_pass import FeaturePass


def open_source(
    config: Resolved,
    roles: Roles,
    layout: Layout,
    backbone: Backbone,
    ranks: Ranks,
    beat: Callable[[], None],
    stop: StopRequest | None,
) -> Source:
    data = config.data
    # On a GPU, a site's OMP_NUM_THREADS=1 must not starve the decoder.
    cores = ranks.cores if ranks.on_gpu else min(ranks.cores, torch.get_num_threads())
    threads = min(cores, MAX_THREADS) if data.threads == "auto" else data.threads
    loader = Loader(data.image_size, backbone.mean, backbone.std, ranks.device, threads)
    if config.train.finetune:
        augmentation = Augmentation(data.mirror, data.smallest_crop, data.strong_sources)
        return ImageSource(roles.training, layout, loader, augmentation, config.run.seed)

    roles.training[:-1] = [images.first_of_each_class(data.source_images) for images in roles.training[:-1]]
    pairs = zip(roles.scoring, roles.training, strict=True)
    sets = [*roles.training, *(images for images, trained in pairs if trained.rows_of(images) is None)]
    stored = list(zip(sets, FeaturePass(config, backbone, loader, ranks, beat, stop)(sets), strict=True))
    torch.manual_seed(config.run.seed)
    return FeatureSource(stored, layout, config.run.seed)
