"""Which rank this process is, under deepspeed, torchrun, accelerate, srun or no launcher at all."""

import os
import re
import signal
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

LAUNCHERS = ("deepspeed", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run", "accelerate")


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


def follow_launchers() -> None:
    """A signal kills some launchers outright. Their ranks then send themselves SIGTERM, and so leave no orphans."""
    launchers = []
    with suppress(psutil.Error):
        for ancestor in psutil.Process().parents():
            if not any(Path(word).name in LAUNCHERS for word in ancestor.cmdline()[:4]):
                break
            launchers.append(ancestor)

    def watch() -> None:
        while all(map(_is_alive, launchers)):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if launchers:
        threading.Thread(target=watch, name="launchers", daemon=True).start()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
