"""From a sweep to its runs and their folder. Every run is checked before the first starts."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import load_config
from ltc_scale.config.schema import Config
from ltc_scale.data.task import open_manifest, open_task
from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.storage import write_json
from ltc_scale.sweep.definition import Row, Sweep
from ltc_scale.text import safe_name

MAX_RUNS = 1000
"""Also the largest array that SLURM takes by default."""
OWN_KEYS = {"data.target": "--targets", "run.seed": "--seeds", "run.dir": "--out"}


class Setting(NamedTuple):
    """A line of the table: a row of the sweep, with one value for each key that it varies."""

    row: Row
    varied: dict[str, Any]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.row.name, *_overrides(self.varied)])) or "default"


@dataclass(frozen=True)
class Run:
    setting: Setting
    target: str
    seed: int
    folder: Path
    config: Config

    @property
    def config_file(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.json")

    @property
    def log(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.log")

    def result(self) -> Result | None:
        return RunFolder(self.folder).result()


def plan_runs(sweep: Sweep, overrides: Sequence[str], out: Path) -> list[Run]:
    """In the table's order. A row's own settings win over `overrides`, and those over the sweep's."""
    shared = [*_overrides(sweep.set), *overrides]
    first = sweep.rows[0]
    targets = sweep.targets or _labelled_domains(first.base or sweep.base, [*shared, *_overrides(first.set)])
    count = len(targets) * len(sweep.seeds) * sum(math.prod(map(len, row.vary.values())) for row in sweep.rows)
    if count > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MAX_RUNS:,}. Split it into several.")
    runs = [
        run
        for row in sweep.rows
        for values in product(*row.vary.values())
        for run in _runs_of(Setting(row, dict(zip(row.vary, values, strict=True))), sweep, shared, targets, out)
    ]
    if not runs:
        raise UserError("Every target is among data.sources, so there is nothing to train. Give other --targets.")
    folder, users = Counter(run.folder for run in runs).most_common(1)[0]
    if users > 1:
        raise UserError(
            f"Two runs would share {folder}. Give each row a name of its own, and each target and seed once."
        )
    return runs


def _runs_of(setting: Setting, sweep: Sweep, shared: list[str], targets: list[str], out: Path) -> Iterator[Run]:
    overrides = [*shared, *_overrides(setting.row.set), *_overrides(setting.varied)]
    for key in (override.partition("=")[0] for override in overrides):
        if key in OWN_KEYS:
            raise UserError(f"A sweep sets {key} itself. Use {OWN_KEYS[key]}.")
    for target, seed in product(targets, sweep.seeds):
        folder = out.absolute() / _file_name(setting.name) / f"{_file_name(target)}-seed{seed}"
        config = load_config(setting.row.base or sweep.base, [*overrides, f"run.seed={seed}"])
        config.data.target, config.run.dir = target, folder
        if target not in (config.data.sources or []):
            yield Run(setting, target, seed, folder, _checked(config, folder))


def _checked(config: Config, folder: Path) -> Config:
    """Refuse what the trainer would, and so never put a run of other settings or data into the table."""
    task = open_task(config.data.shards, config.data.target, config.data.sources)
    run = RunFolder(folder)
    try:
        if earlier := run.earlier_run():
            config = earlier.fill_in(config)
        run.refuse_other_run(RunCard.of(config, resolve(config, gpu=False), task))
    except UserError as error:
        raise UserError(str(error).replace("run.dir", "--out")) from None
    return config


def _labelled_domains(base: str | None, overrides: list[str]) -> list[str]:
    manifest = open_manifest(load_config(base, overrides).data.shards)
    return [domain for domain in manifest.domains if any(split.labelled for split in manifest.splits[domain].values())]


def _overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in values.items()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)


def _file_name(name: str) -> str:
    return safe_name(name, r"[^\w.=+-]+").strip("._") or "_"


def adopt(out: Path) -> None:
    """Mark the folder as a sweep's, unless it holds files of the user's that a table might replace."""
    if out.is_dir() and any(out.iterdir()) and not (out / ".sweep").exists():
        raise UserError(f"{out} holds files that are not a sweep's. Give a new folder as --out.")
    out.mkdir(parents=True, exist_ok=True)
    (out / ".sweep").touch()


def locked(out: Path) -> FolderLock:
    return FolderLock(out / ".lock", f"Another sweep is training in {out}. Wait for it to end, or give another --out.")


def write_configs(runs: list[Run]) -> None:
    """Whole, so that a run which waits in a queue is not changed by an edit to its base."""
    for run in runs:
        run.folder.parent.mkdir(exist_ok=True)
        write_json(run.config_file, run.config.model_dump(mode="json"))
