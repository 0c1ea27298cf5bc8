"""What `auto` comes to for `train.compile` and `train.capture`: whatever passes a rehearsal on this very device.

A rehearsal has a process of its own, so a crash or a hang in it cannot harm the run.
"""

import hashlib
import inspect
import os
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Never

import torch
from pydantic import BaseModel

from ltc_scale.config.schema import Resolved, TrainSettings
from ltc_scale.distributed.ranks import Ranks
from ltc_scale.errors import SharedError, note
from ltc_scale.method.outside import is_outside
from ltc_scale.method.settings import method_class
from ltc_scale.storage import cache_folder, write_whole

COMMAND = [sys.executable, "-m", "ltc_scale.training.fast_path.trial"]
MEMORY_KEYS = {"zero": 0, "accumulate": 1, "recompute": False}
"""With the only values at which a step is captured. ZeRO's collectives cannot be kept out of a graph, accumulation
runs two kinds of batch, and recomputation winds the random state back."""
SHAPING_KEYS = {
    "data": {"image_size"},
    "model": {"backbone", "batch_norm"},
    "method": True,
    "train": {"batch_per_domain", "fixed_stages", "optimizer", "clip_norm", "rehearsal_timeout", *MEMORY_KEYS},
}
"""The settings that decide which kernels a step runs, and the time that it is given."""
SENT_FROM_OUTSIDE = ("SIGTERM", "SIGINT", "SIGUSR1")
"""A scheduler signals all of a job's processes, which says nothing of the path."""


class FastPath(NamedTuple):
    compiled: bool = False
    captured: bool = False


class Script(BaseModel):
    """What a trial is to do."""

    config: Resolved
    classes: int
    domains: int
    world: int
    device: str
    precision: str
    path: FastPath = FastPath()


def worth_trying(device: torch.device) -> FastPath:
    """On a CPU the convolutions take most of a step, and compiling costs more time than it saves."""
    return FastPath(device.type == "cuda", device.type == "cuda")


def may_capture(train: TrainSettings[Never]) -> bool:
    """It is an error to force a capture that cannot be."""
    against = [f"train.{key}" for key, value in MEMORY_KEYS.items() if getattr(train, key) != value]
    if against and train.capture is True:
        raise SharedError(
            f"train.capture=true cannot go with {' or '.join(against)}: such a step cannot be replayed as CUDA graphs. "
            "Set train.capture=auto."
        )
    return not against


def choose_path(script: Script, ranks: Ranks) -> FastPath:
    """The same on all ranks. Compilation is tried first, and then capture on top of whatever came of that."""
    train = script.config.train
    path = FastPath(train.compile is True, train.capture is True and ranks.on_gpu)
    worth = worth_trying(ranks.device)
    worth = worth._replace(captured=may_capture(train) and worth.captured)
    for key, field, wanted in zip(("compile", "capture"), path._fields, worth, strict=True):
        if getattr(train, key) == "auto" and all(ranks.gather(wanted)):
            candidate = path._replace(**{field: True})
            if not (objection := _objection_of_any_rank(script.model_copy(update={"path": candidate}), key, ranks)):
                path = candidate
            elif ranks.is_first:
                note(f"Training goes on without train.{key}: {objection}")
    return path


def _objection_of_any_rank(script: Script, key: str, ranks: Ranks) -> str:
    """One rank of a host rehearses for all that have the same kind of device, and so fills their compile cache."""
    file = cache_folder("rehearsals") / f"{_fingerprint(script, ranks.device)}.txt"
    kinds, objection = ranks.gather((socket.gethostname(), file.name)), ""
    if kinds.index(kinds[ranks.rank]) == ranks.rank:
        try:
            reason = file.read_text()
        except OSError:
            if ranks.is_first:
                print(f"Rehearsing train.{key}, once for this device and model.", flush=True)
            reason = _rehearse(script)
            with suppress(OSError):
                if not reason.endswith(SENT_FROM_OUTSIDE):
                    write_whole(file, reason.encode())
        objection = reason and f"its rehearsal on {socket.gethostname()} {reason}. To try again, delete {file}."
    return next(filter(None, ranks.gather(objection)), "")


def _rehearse(script: Script) -> str:
    """Why the path must not be taken; empty if it may."""
    seconds = script.config.train.rehearsal_timeout
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        # In a session of its own, so that the compiler's workers end with it. Its input stays open, and it ends when
        # that closes, as it does if this process is killed.
        options: dict = {"stdin": subprocess.PIPE, "stdout": output, "stderr": output, "start_new_session": True}
        with subprocess.Popen([*COMMAND, script.model_dump_json()], **options) as trial:
            try:
                status = trial.wait(seconds)
            except subprocess.TimeoutExpired:
                return f"took over train.rehearsal_timeout, {seconds:g} s"
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(trial.pid, signal.SIGKILL)
        output.seek(0)
        last_line = output.read().strip().rpartition("\n")[2][:300].rstrip(".")
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"failed: {last_line or f'exit status {status}'}" if status else ""


def _fingerprint(script: Script, device: torch.device) -> str:
    """Of the hardware, the software and the shape of the step."""
    hardware = torch.backends.cpu.get_cpu_capability()
    if device.type == "cuda":
        driver = Path("/proc/driver/nvidia/version")
        card = torch.cuda.get_device_properties(device)
        hardware = f"{card.name} {card.total_memory} {driver.read_text() if driver.exists() else ''}"
    software = [sys.version, torch.__version__, *map(version, ("ltc-scale", "deepspeed", "timm"))]
    if is_outside(name := script.config.method.name):
        software.append(inspect.getsource(sys.modules[method_class(name).__module__]))
    shape = script.model_dump_json(exclude={"config", "device"})
    settings = script.config.model_dump_json(include=SHAPING_KEYS)  # type: ignore[arg-type]
    return hashlib.sha256(repr((hardware, software, shape, settings)).encode()).hexdigest()[:20]
