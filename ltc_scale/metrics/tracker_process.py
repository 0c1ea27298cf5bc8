"""The process of one tracker: it sends the lines of metrics.jsonl that the tracker lacks, until training ends."""

import json
import os
import signal
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from typing import Any, NamedTuple

from ltc_scale.metrics.trackers import PATIENCE_SECONDS, Feed
from ltc_scale.runs.history import Record, read_records
from ltc_scale.storage import write_whole
from ltc_scale.text import distinct_name, safe_name

PROJECT = "ltc-scale"
POLL_SECONDS = 1
FIELDS = {
    *("progress", "learning_rate", "loss", "gradient_norm", "skipped_steps", "predicted_classes", "target_score"),
    *("images_per_second", "step_seconds", "data_wait_seconds"),
}


class Connection(NamedTuple):
    last_step: int
    """Of those that the tracker has from earlier starts."""
    send: Callable[[dict[str, float], Record], None]
    finish: Callable[[str], None]
    """It takes the run's ending."""


def open_tensorboard(feed: Feed, tracking: Any) -> Connection:
    """The curves are written anew, and so lose the steps past the checkpoint just as metrics.jsonl does."""
    for earlier in feed.folder.glob("events.out.tfevents.*"):
        earlier.unlink()
    tracker = tracking.TensorBoardTracker(feed.stage, feed.folder.parent)
    tracker.start()
    # Indented, so that TensorBoard's Markdown shows it as it is.
    tracker.log({"settings": "\n".join(f"    {key} = {json.dumps(value)}" for key, value in feed.settings.items())}, 0)
    return Connection(
        0, lambda values, record: tracker.log(values, record.step, walltime=record.time), lambda _: tracker.finish()
    )


def open_wandb(feed: Feed, tracking: Any) -> Connection:
    identity = _remember_id(feed, _remembered_id(feed) or uuid.uuid4().hex)
    options = {"id": identity, "resume": "allow", "name": _title(feed), "dir": feed.folder}
    tracker = tracking.WandBTracker(os.environ.get("WANDB_PROJECT", PROJECT), **options)
    tracker.start()
    tracker.store_init_configuration(feed.settings)
    return Connection(
        tracker.run.step - 1,
        lambda values, record: tracker.log(values, record.step, commit=True),
        lambda ending: tracker.run.finish(exit_code=int(ending not in ("finished", "stopped"))),
    )


def open_mlflow(feed: Feed, tracking: Any) -> Connection:
    # MLflow's default is a database, for which its light build has no driver.
    os.environ.setdefault("MLFLOW_TRACKING_URI", "mlruns")
    os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
    import mlflow

    tracker = tracking.MLflowTracker(PROJECT, run_id=_remembered_id(feed), run_name=_title(feed))
    tracker.start()
    run = tracker.active_run
    sent = mlflow.MlflowClient().get_metric_history(_remember_id(feed, run.info.run_id), "progress")
    if not run.data.params:  # It refuses to change one.
        tracker.store_init_configuration(feed.settings)

    def send(values: dict[str, float], record: Record) -> None:
        named = {distinct_name(name, values, _mlflow_name): value for name, value in values.items()}
        tracker.log(named, record.step, timestamp=int(1000 * record.time))

    return Connection(
        max((metric.step for metric in sent), default=0),
        send,
        lambda ending: mlflow.end_run({"finished": "FINISHED", "stopped": "KILLED"}.get(ending, "FAILED")),
    )


def _mlflow_name(name: str) -> str:
    """It refuses most punctuation, and whatever could leave a folder."""
    return "/".join(map(partial(safe_name, longest=100), name.split("/", 1)))


def _title(feed: Feed) -> str:
    return f"{'/'.join(feed.run_dir.parts[-2:])} ({feed.stage})"


def _remembered_id(feed: Feed) -> str | None:
    return file.read_text().strip() if (file := feed.folder / "id").exists() else None


def _remember_id(feed: Feed, identity: str) -> str:
    write_whole(feed.folder / "id", identity.encode())
    return identity


def figures(record: Record) -> dict[str, float]:
    accuracy = {f"accuracy/{domain}": percent for domain, percent in (record.accuracy or {}).items()}
    return record.model_dump(include=FIELDS, exclude_none=True) | record.method_figures() | accuracy


def follow(feed: Feed, ending: Future) -> Iterator[Record]:
    with feed.history.open("rb") as file:
        unfinished, ended = b"", False
        while not ended:
            ended = bool(wait([ending], POLL_SECONDS).done)
            whole, _, unfinished = (unfinished + file.read()).rpartition(b"\n")
            yield from read_records(whole)


def _await_ending(ending: Future) -> None:
    """The input closes with no word if the trainer is killed. Nobody else is then left to end a tracker that hangs."""
    ending.set_result(os.read(0, 64).decode().strip() or "failed")
    time.sleep(2 * PATIENCE_SECONDS)
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    # A scheduler signals all of a job's processes, and this one is to outlast the trainer's last step.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    feed = Feed.model_validate_json(sys.argv[1])
    ending: Future[str] = Future()
    threading.Thread(target=_await_ending, args=[ending], daemon=True).start()
    try:
        from accelerate import PartialState, tracking

        PartialState(cpu=True)
        opener = {"tensorboard": open_tensorboard, "wandb": open_wandb, "mlflow": open_mlflow}[feed.tracker]
        connection = opener(feed, tracking)
        for record in follow(feed, ending):
            if record.step > connection.last_step:
                connection.send(figures(record), record)
        connection.finish(ending.result())
    except Exception as error:  # The trackers share no type of error.
        traceback.print_exc()
        print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
        os._exit(1)  # Their exit handlers would wait for a server, and write below that last line.


if __name__ == "__main__":
    main()
