"""Faults. Each is called in a rank before the trainer starts, with the rank last."""

import errno
import fcntl
import hashlib
import itertools
import os
import resource
import socket
import time
from unittest.mock import Mock

import torch

from ltc_scale import locking
from ltc_scale.data.source import ImageSource
from ltc_scale.method.ltc.method import LtC
from ltc_scale.training.assembly import Job
from ltc_scale.training.learner import Learner
from ltc_scale.training.loop import Loop


def several(faults, rank):
    for fault in faults:
        fault(rank)


def before_each_step(action):
    """Call `action(job, step)`, with steps counted from 1."""
    seed_step = Job.seed_step

    def patched(job, steps_done):
        action(job, steps_done + 1)
        seed_step(job, steps_done)

    Job.seed_step = patched


def before_step(number, action):
    before_each_step(lambda job, step: step == number and action(job))


def send_signal(number, step, victim, rank):
    if rank == victim:
        before_step(step, lambda job: os.kill(os.getpid(), number))


def hang(step, victim, rank):
    if rank == victim:
        before_step(step, lambda job: time.sleep(3600))


def wait_for_file(path, step, rank):
    def wait(job):
        print("waiting", flush=True)
        while not path.exists():
            time.sleep(0.05)

    before_step(step, wait)


def slow_evaluation(seconds, rank):
    """The first scoring of a domain takes this long, in batches that are each quick."""
    whole, calls = ImageSource.whole, itertools.count()

    def patched(source, images):
        end = time.monotonic() + (seconds if next(calls) == 0 else 0)
        batches = list(whole(source, images))
        while time.monotonic() < end:
            time.sleep(0.5)
            yield batches[0][:0]
        yield from batches

    ImageSource.whole = patched


def slow_start(seconds, rank):
    before_step(1, lambda job: time.sleep(seconds))


def refuse_files_over(size, step, rank):
    """The kernel then fails a write part of the way through, as it does on a full disk."""
    before_step(step, lambda job: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))


def on_node_without_flock(name, rank):
    """Leases are short, so that the test does not wait long for one to lapse."""
    socket.gethostname = lambda: name
    fcntl.flock = Mock(side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    locking.LEASE_SECONDS, locking.RENEWAL_SECONDS, locking.EXIT_SECONDS = 3, 0.1, 1


def exhaust_memory(step, victim, rank):
    if rank == victim:
        before_step(step, lambda job: torch.empty(2**50))


def corrupt_prototype(step, victim, rank):
    if rank == victim:
        before_step(step, lambda job: job.learner.method.head.graph.prototypes[0].add_(1))


def scale_edges(factor, victim, rank):
    """Before each comparison, as another model of GPU would."""
    pause = Loop._pause

    def patched(loop, report):
        loop.job.learner.method.head.graph.edge_weights.mul_(factor)
        pause(loop, report)

    if rank == victim:
        Loop._pause = patched


def not_finite(loss_steps, gradient_steps, victim, rank):
    """At some steps a pixel is NaN; at others all is finite until the backward pass."""
    features, now = Learner.features, {}
    before_each_step(lambda job, step: now.update(step=step))

    def patched(learner, images):
        if learner.training and now["step"] in loss_steps:
            images = images.clone()
            images[0, 0, 0, 0] = torch.nan
        result = features(learner, images)
        if learner.training and now["step"] in gradient_steps:
            result.register_hook(lambda gradient: gradient * torch.inf)
        return result

    if rank == victim:
        Learner.features = patched


def collapse(rank):
    """The classifier puts every target image in class 0."""
    forward = Learner.forward

    def patched(learner, *inputs):
        outcome = forward(learner, *inputs)
        logits = outcome.target_logits.detach().clone()
        logits[:, 0] += 1000
        return outcome._replace(target_logits=logits)

    Learner.forward = patched


def collapse_saved_model(rank):
    LtC.predictor = lambda method, domain: lambda features: (features.new_zeros(len(features), method.classes), {})


def claim_gpu_memory(rank):
    """A CPU has no such figure, so this stands in for the one reading, and all that follows it is real."""
    notes = Loop._notes
    Loop._notes = lambda *arguments: notes(*arguments)._replace(gpu_memory_bytes=2**30)


def note_state(folder, steps, rank):
    """Before each of these steps, write a digest of all that a checkpoint would hold of the live model."""

    def note(job, step):
        if step in steps:
            tensors = [tensor for name, tensor in job.tensors().items() if not name.startswith("average.")]
            digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors))
            (folder / f"state-{rank}-{step}").write_text(digest.hexdigest())

    before_each_step(note)


def note_images(folder, rank):
    """A line for each step: a digest of each source image that the network is given, domain by domain."""
    forward = Learner.forward

    def patched(learner, batch, progress):
        digests = [
            hashlib.sha256(image.numpy().tobytes()).hexdigest()[:12] for image in batch.inputs[batch.layout.sources]
        ]
        with (folder / f"images-{rank}").open("a") as file:
            print(*digests, file=file)
        return forward(learner, batch, progress)

    Learner.forward = patched
