"""Which rank this process is, under deepspeed, torchrun, accelerate, srun or no launcher at all."""

import os
import subprocess
from typing import NamedTuple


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
        local_world = -(-world // int(env["SLURM_STEP_NUM_NODES"]))
        return Place(int(env["SLURM_PROCID"]), world, int(env["SLURM_LOCALID"]), local_world)
    return Place(0, 1, 0, 1)


def export_place(place: Place) -> None:
    """Set the variables that torch, DeepSpeed and accelerate read."""
    env = os.environ
    env.update(RANK=str(place.rank), WORLD_SIZE=str(place.world), LOCAL_RANK=str(place.local_rank))
    env.update(LOCAL_WORLD_SIZE=str(place.local_world))
    if place.world > 1 and "MASTER_ADDR" not in env and "SLURM_STEP_NODELIST" in env:
        hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]], text=True)
        env["MASTER_ADDR"] = hosts.split()[0]
        env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))
