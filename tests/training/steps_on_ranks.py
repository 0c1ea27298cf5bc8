"""Run as a rank: take real steps on batches that every world size splits alike, and store what came of each."""

import sys
from pathlib import Path

import torch

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.data.task import open_task
from ltc_scale.distributed.ranks import join_ranks
from ltc_scale.metrics.recorder import Notes
from ltc_scale.training.assembly import assemble

JOINED_BATCH, STEPS = 8, 4


def steps(ranks, settings):
    own = JOINED_BATCH // ranks.world
    fixed = [f"train.batch_per_domain={own}", "model.batch_norm=frozen", "train.precision=float32", "train.clip_norm=0"]
    config = resolve(load_config(None, [*settings, *fixed]), gpu=False)
    job = assemble(config, open_task(config.data.shards, config.data.target, None), ranks)
    for layer in job.learner.backbone.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.weight.data *= 2.5  # Frozen at its start, BatchNorm would let the signal die away.
    gradients = {}
    job.step.engine.optimizer.register_step_pre_hook(
        lambda *_: gradients.update({name: weight.grad.clone() for name, weight in job.learner.named_parameters()})
    )
    # Class 2 is on the last rank only, and class 3 on none.
    labels = torch.tensor([0, 1, 0, 1, 1, 0, 2, 2])[ranks.rank * own :][:own]
    positions = range(ranks.rank * own, STEPS * JOINED_BATCH, JOINED_BATCH)
    for step, batch in enumerate(job.source.training(positions)):
        # A rate of 0: Adam's first steps would blow rounding in a tiny gradient up to the size of the rate.
        report = job.step(step, batch._replace(labels=labels.repeat(len(batch.labels) // own)), 0.5, 0.0, Notes())()
        state = {name: buffer.clone() for name, buffer in job.learner.method.named_buffers()}
        yield {"losses": report.losses, "gradients": dict(gradients), "state": state}


if __name__ == "__main__":
    ranks = join_ranks(timeout=300)
    out, *settings = sys.argv[1:]
    found = {
        name: list(steps(ranks, [*settings, f"method.name={name}"])) for name in ("ltc", "m3sda", "dann", "oracle")
    }
    torch.save(found, Path(out) / f"{ranks.rank}-of-{ranks.world}.pt")
    torch.distributed.destroy_process_group()
