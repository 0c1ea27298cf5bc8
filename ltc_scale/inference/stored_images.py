"""A model's features of images in shards, through the pipeline that training scores with."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ltc_scale.data.orders import plain_order
from ltc_scale.data.pipeline import Loader
from ltc_scale.data.reader import ImageSet
from ltc_scale.inference.model import Model

MAX_THREADS = 16


def stored_features(model: Model, images: ImageSet) -> Iterator[Tensor]:
    """A batch [B, d] at a time, in the images' order."""
    # The classifier normalises, so the pipeline only scales to the range from 0 to 1.
    threads = min(torch.get_num_threads(), MAX_THREADS)
    loader = Loader(model.image_size, (0.0,) * 3, (1.0,) * 3, model.device, threads)
    parts = np.split(np.arange(len(images)), range(model.batch_size, len(images), model.batch_size))
    for batch in loader.batches(partial(plain_order, images), parts, model.batch_size, augment=False):
        yield model.classifier.features(batch.images)
