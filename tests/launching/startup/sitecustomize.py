"""Python runs this in every process that a `Gate` starts, whatever the launcher."""

import os
import sys
import time
from pathlib import Path

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # deepspeed sets it anew, and only a CPU repeats a run bit for bit.


def hold_before_logging(event, arguments):
    if event == "open" and arguments[1] == "a" and str(arguments[0]).endswith("metrics.jsonl"):
        step = Path(arguments[0]).read_bytes().count(b"\n") + 1
        gate = Path(os.environ["GATE"], str(step))
        if gate.exists():
            gate.with_suffix(".reached").touch()
        while gate.exists():
            time.sleep(0.05)


sys.addaudithook(hold_before_logging)
