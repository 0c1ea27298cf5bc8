"""What comes from outside a rank: its place under deepspeed, torchrun, accelerate or srun, and requests to stop."""

import os
import re
import signal
import socket
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import psutil

LAUNCHERS = ("deepspeed", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run", "accelerate")
TRY_AGAIN = 75
"""EX_TEMPFAIL: the exit status after SIGUSR1, on which the SLURM script requeues the job."""


class Place(NamedTuple):
    rank: int
    world: int
    local_rank: int
    local_world: int


def find_place() -> Place:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        world = int(env["WORLD_SIZE"])
        local_world = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or world
        return Place(int(env["RANK"]), world, int(env.get("LOCAL_RANK", 0)), int(local_world))
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        world = int(env["SLURM_STEP_NUM_TASKS"])
        # "4(x2),1" is two nodes with four tasks each, and then a node with one.
        groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        local_world = [int(tasks) for tasks, nodes in groups for _ in range(int(nodes or 1))][int(env["SLURM_NODEID"])]
        return Place(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), local_world)
    return Place(0, 1, 0, 1)


def export_place(place: Place) -> None:
    """Set the variables that torch, DeepSpeed and accelerate read."""
    env = os.environ
    env.update(RANK=str(place.rank), WORLD_SIZE=str(place.world), LOCAL_RANK=str(place.local_rank))
    env.update(LOCAL_WORLD_SIZE=str(place.local_world))
    if place.world > 1 and "MASTER_ADDR" not in env and "SLURM_STEP_NODELIST" in env:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        node = subprocess.check_output(["scontrol", "show", "node", hosts.split()[0]], text=True)
        env["MASTER_ADDR"] = re.findall(r"NodeAddr=(\S+)", node)[0]
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))


def local_ranks(world: int) -> list[dict[str, str]]:
    """The variables with which so many CPU ranks meet on this machine, with no launcher."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address, port = unused.getsockname()
    job = {"WORLD_SIZE": str(world), "MASTER_ADDR": address, "MASTER_PORT": str(port), "CUDA_VISIBLE_DEVICES": ""}
    return [job | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(world)]


def follow_launchers() -> None:
    """A signal kills some launchers outright. Their ranks then send themselves SIGTERM, and so leave no orphans."""
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not any(Path(word).name in LAUNCHERS for word in ancestor.cmdline()[:4]):
                break
            launchers.append(ancestor)

    def watch() -> None:
        with suppress(psutil.Error):
            while all(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in launchers):
                time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if launchers:
        threading.Thread(target=watch, name="launchers", daemon=True).start()


class StopRequest:
    """A handler only notes a signal. The loop passes it to all ranks, which save and leave together."""

    def __init__(self) -> None:
        """SIGUSR1 is caught from the start. The others may kill the process until there is work to lose."""
        self.signal = 0
        signal.signal(signal.SIGUSR1, self._note)

    def catch_all(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._note)

    def release(self) -> None:
        """Between stages there is no work to lose."""
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        # Being cancelled outranks the time limit's warning: a cancelled job must not requeue itself.
        if number != signal.SIGUSR1 or not self.signal:
            self.signal = number


class Stopped(Exception):
    """All ranks raise this at the same point, with their work saved."""

    def __init__(self, signals: set[int], point: str) -> None:
        names = ", ".join(signal.Signals(number).name for number in sorted(signals))
        super().__init__(f"Stopped by {names} {point}. The same command resumes.")
        others = signals - {signal.SIGUSR1}
        self.status = 128 + max(others) if others else TRY_AGAIN
