"""From a sweep to its runs. Every one is checked before the first starts."""

import json
import math
import re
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
from ltc_scale.reporting.result import Result
from ltc_scale.sweep.definition import Row, Sweep
from ltc_scale.training.run_folder import RunCard, refuse_other_run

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
        return Result.load(self.folder) if (self.folder / Result.FILE).exists() else None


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
            _check(config, folder)
            yield Run(setting, target, seed, folder, config)


def _check(config: Config, folder: Path) -> None:
    """Refuse what the trainer would, and so never put a run of other settings or data into the table."""
    task = open_task(config.data.shards, config.data.target, config.data.sources)
    refusals = []
    # The run may have met either device, and `auto` depends on it.
    for gpu in (False, True):
        card = RunCard(data_checksum=task.manifest.checksum(), config=resolve(config, gpu))
        card.config.data.sources = task.sources
        try:
            return refuse_other_run(folder, card)
        except UserError as error:
            refusals.append(str(error).replace("run.dir", "--out"))
    raise UserError(min(refusals, key=len))


def _labelled_domains(base: str | None, overrides: list[str]) -> list[str]:
    shards = load_config(base, overrides).data.shards
    if shards is None:
        raise UserError("No data is given. Add data.shards=DIR, a folder that `ltc-scale shard` wrote, or a --config.")
    manifest = open_manifest(shards)
    return [domain for domain in manifest.domains if any(split.labelled for split in manifest.splits[domain].values())]


def _overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in values.items()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return value if isinstance(value, str) else json.dumps(value)


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.=+-]+", "_", name).encode()[:200].decode(errors="ignore").strip("._") or "_"
