"""Holds a real job at chosen steps, so that a test acts in mid-run however fast or loaded the machine is."""

import os
import time
from pathlib import Path


def wait_until(condition, explain=lambda: "", seconds=600):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)
    return found


class Gate:
    """The job must log every step, and be started with `environment`."""

    def __init__(self, folder, *steps):
        self.folder = folder
        folder.mkdir()
        for step in steps:
            (folder / str(step)).touch()
        own = {"GATE": str(folder), "PYTHONPATH": str(Path(__file__).parent / "startup"), "DS_ACCELERATOR": "cpu"}
        self.environment = os.environ | own

    def reached(self, step):
        return (self.folder / f"{step}.reached").exists()

    def open(self, step):
        (self.folder / str(step)).unlink()
