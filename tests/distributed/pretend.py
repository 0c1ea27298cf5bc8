"""Cards that are not there. As a program, this is `ltc-scale` with the GPUs that SLURM gives its task."""

import os
import socket
import sys
from types import SimpleNamespace

import pytest
import torch

from ltc_scale import cli

CUDA_13_BUILD = ("sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120")


def card(uuid, name="H100", major=9, minor=0):
    return SimpleNamespace(uuid=uuid, name=name, major=major, minor=minor)


def install(patch, cards, build=CUDA_13_BUILD):
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    patch.setattr(torch.cuda, "init", lambda: None)
    patch.setattr(torch.cuda, "current_device", lambda: 0)
    patch.setattr(torch.cuda, "device_count", lambda: len(cards))
    patch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    patch.setattr(torch.cuda, "get_arch_list", lambda: list(build))


def show_choice(uuids_by_rank, rank):
    """The rank names the card that it takes, and leaves where it would start NCCL."""
    patch, uuids = pytest.MonkeyPatch(), uuids_by_rank[rank]
    install(patch, list(map(card, uuids)))
    patch.setattr(torch.cuda, "set_device", lambda device: print(f"{rank} takes {uuids[device.index]}", flush=True))
    patch.setattr(torch.distributed, "init_process_group", lambda backend, **_: sys.exit(backend != "nccl"))


if __name__ == "__main__":
    node = os.environ["SLURMD_NODENAME"]
    socket.gethostname = lambda: node
    install(pytest.MonkeyPatch(), [card(f"{node}-{gpu}") for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",")])
    sys.exit(cli.main())
