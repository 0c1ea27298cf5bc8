"""TensorBoard, Weights & Biases and MLflow. Each has a process that follows metrics.jsonl, so training never waits."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from pydantic import BaseModel

from ltc_scale.config.loading import recipe_values
from ltc_scale.config.schema import Config, Resolved
from ltc_scale.errors import UserError, note
from ltc_scale.metrics import RunFacts, Sink
from ltc_scale.runs.history import Record

COMMAND = [sys.executable, "-m", "ltc_scale.metrics.tracker_process"]
PATIENCE_SECONDS = 45
"""For a tracker to finish after training has. All three together fit in the warning that the SLURM script asks for."""
DEFAULTS = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
"""Nothing goes to a tool's makers unless the user's environment says so."""


class Feed(BaseModel):
    """What a tracker's process is to send."""

    tracker: str
    run_dir: Path
    stage: str
    """Each counts its steps from 1, and so is a run of its own to a tracker."""
    history: Path
    settings: dict[str, Any]

    @property
    def folder(self) -> Path:
        """In the run's own folder, since the frozen stage's is deleted."""
        return self.run_dir / "trackers" / self.tracker / self.stage

    @property
    def log(self) -> Path:
        return self.folder / "output.log"


def refuse_missing_trackers(trackers: list) -> None:
    # A folder of a tracker's files may have its name, and passes for a package with no origin.
    if missing := [name for name in dict.fromkeys(trackers) if not ((spec := find_spec(name)) and spec.origin)]:
        raise UserError(
            f"monitoring.trackers needs {' and '.join(missing)}, which this Python lacks. Run: pip install "
            f"'ltc-scale[{','.join(missing)}]'"
        )


def open_trackers(facts: RunFacts, config: Resolved, history: Path) -> list[Sink]:
    stage, settings = "finetuned" if config.train.finetune else "frozen", recipe_values(cast(Config, config))
    return [
        TrackerSink(Feed(tracker=name, run_dir=Path(facts.run_dir), stage=stage, history=history, settings=settings))
        for name in dict.fromkeys(config.monitoring.trackers)
    ]


class TrackerSink:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        self.process: subprocess.Popen | None = None
        try:
            feed.folder.mkdir(parents=True, exist_ok=True)
            with feed.log.open("wb") as log:
                # In a session of its own, so that Ctrl-C spares it and whatever it starts can be ended with it.
                options: dict = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "start_new_session": True}
                self.process = subprocess.Popen([*COMMAND, feed.model_dump_json()], env=_environment(), **options)
        except (OSError, ValueError) as error:
            self._give_up(f"could not start: {error}")

    def write(self, record: Record) -> None:
        if self.process and self.process.poll() is not None:
            self.close("failed")

    def close(self, ending: str) -> None:
        process, self.process = self.process, None
        if process is None:
            return
        try:
            process.communicate(f"{ending}\n".encode(), PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            self._give_up(f"had not finished {PATIENCE_SECONDS} s after training, and was ended")
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            self._give_up(f"failed: {self._last_words() or f'exit status {process.returncode}'}")
        process.wait()

    def _last_words(self) -> str:
        with suppress(OSError):
            return self.feed.log.read_text(errors="replace").strip().rpartition("\n")[2][:300].rstrip(".")
        return ""

    def _give_up(self, reason: str) -> None:
        note(f"Warning: {self.feed.tracker} {reason}. See {self.feed.log}. The run goes on, and keeps its own metrics.")


def _environment() -> dict[str, str]:
    """With a launcher's variables, accelerate would have the process wait for other ranks."""
    launchers = ("RANK", "WORLD_SIZE", "LOCAL_", "ACCELERATE_", "PMI", "OMPI_", "MPI_", "MV2_")
    own = {name: value for name, value in os.environ.items() if not name.startswith(launchers)}
    return DEFAULTS | own | {"OMP_NUM_THREADS": "1"}
