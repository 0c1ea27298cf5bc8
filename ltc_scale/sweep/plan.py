"""From a sweep to its runs and their folder. Every run is checked before the first starts."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from ltc_scale.backbones.names import DIGIT_NETWORKS, TIMM_NAMES
from ltc_scale.config.automatic import resolve
from ltc_scale.config.loading import flat_values, load_config, read_json
from ltc_scale.config.schema import Config
from ltc_scale.data.target_labels import with_target_labels
from ltc_scale.data.task import as_domains, open_manifest, open_task
from ltc_scale.errors import UserError
from ltc_scale.locking import FolderLock
from ltc_scale.metrics.trackers import refuse_missing_trackers
from ltc_scale.runs.cards import Result, RunCard
from ltc_scale.runs.folder import RunFolder
from ltc_scale.storage import write_json
from ltc_scale.sweep.definition import Row, Sweep
from ltc_scale.text import distinct_name, join_names, name_key, safe_name

MAX_RUNS = 1000
"""Also the largest array that SLURM takes by default."""
OWN_KEYS = {"data.target": "--targets", "run.seed": "--seeds", "run.dir": "--out"}


class Setting(NamedTuple):
    """A line of the table: a row of the sweep, with one value for each key that it varies."""

    row: Row
    varied: dict[str, Any]
    altered: tuple[str, ...] = ()
    """What the command line changes in a named row, where that could make its name untrue."""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.row.name, *_overrides(self.varied)])) or "default"

    @property
    def title(self) -> str:
        return ", ".join([self.name, *self.altered])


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

    @property
    def discard_mark(self) -> Path:
        """It is there while the run's checkpoints are to be deleted once it has finished."""
        return self.folder.with_name(f".{self.folder.name}.discard-checkpoints")

    def result(self) -> Result | None:
        return RunFolder(self.folder).result()

    def discard_checkpoints(self) -> None:
        folder = RunFolder(self.folder)
        if self.discard_mark.exists() and self.result() and folder.has_model():
            shutil.rmtree(folder.checkpoints, ignore_errors=True)
            self.discard_mark.unlink(missing_ok=True)


def plan_runs(sweep: Sweep, overrides: Sequence[str], out: Path) -> list[Run]:
    """In the table's order. A row's own settings win over `overrides`, and those over the sweep's."""
    shared = [*_overrides(sweep.set), *overrides]
    first = sweep.rows[0]
    # The method may be among what varies, and decides which keys there are.
    own = first.set | {key: values[0] for key, values in first.vary.items() if key == "method.name"}
    shards = load_config(first.base or sweep.base, [*shared, *_overrides(own)]).data.shards
    targets = _targets(sweep.targets, shards)
    count = len(targets) * len(sweep.seeds) * sum(math.prod(map(len, row.vary.values())) for row in sweep.rows)
    if count > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, over the limit of {MAX_RUNS:,}. Split it into several.")
    runs = [run for row in sweep.rows for run in _runs_of(row, sweep, overrides, targets, out)]
    if not runs:
        raise UserError("Every target is among data.sources, so there is nothing to train. Give other --targets.")
    folder, users = Counter(run.folder for run in runs).most_common(1)[0]
    if users > 1:
        raise UserError(
            f"Two runs would share {folder}. Give each row a name of its own, and each target and seed once."
        )
    return runs


def _runs_of(row: Row, sweep: Sweep, given: Sequence[str], targets: list[str], out: Path) -> Iterator[Run]:
    settings = [Setting(row, dict(zip(row.vary, values, strict=True))) for values in product(*row.vary.values())]
    base, names = row.base or sweep.base, [setting.name for setting in settings]
    for setting in settings:
        own = [*_overrides(row.set), *_overrides(setting.varied)]
        overrides = [*_overrides(sweep.set), *given, *own]
        if key := next((key for key in map(_key, overrides) if key in OWN_KEYS), None):
            raise UserError(f"A sweep sets {key} itself. Use {OWN_KEYS[key]}.")
        if row.name:
            as_written = load_config(base, [*_overrides(sweep.set), *own])
            setting = setting._replace(altered=_altered(row, sweep, given, as_written, load_config(base, overrides)))
        line = out.absolute() / distinct_name(setting.name, names, _file_name)
        for target, seed in product(targets, sweep.seeds):
            config = load_config(base, [*overrides, f"run.seed={seed}"])
            domains = _domains(config.data.shards)
            config.data.target, config.run.dir = target, (folder := _run_folder(line, target, seed, domains))
            if target not in as_domains(config.data.sources or [], domains):
                yield Run(setting, target, seed, folder, _checked(config, folder))


def _altered(row: Row, sweep: Sweep, given: Sequence[str], as_written: Config, config: Config) -> tuple[str, ...]:
    """A row's name speaks of its method, of the keys that tell it from other rows, and of its own base's model."""
    telling = {key for each in sweep.rows for key in each.set}
    _refuse_other_method(row, sweep, as_written.method.name, config.method.name)
    before, after = flat_values(as_written), flat_values(config)
    sections = ("method.", "model.") if row.base else ("method.",)
    return tuple(
        override
        for key, override in {_key(override): override for override in given}.items()
        if before.get(key) != after.get(key) and (key in telling or key.startswith(sections))
    )


def _refuse_other_method(row: Row, sweep: Sweep, method: str, given: str) -> None:
    compares_methods = any("method.name" in each.set for each in sweep.rows)
    if given != method and (compares_methods or name_key(method) in name_key(row.name)):
        raise UserError(
            f"method.name={given} would change the method of the row '{row.name}', which is {method}. "
            "Leave it out, or sweep over a preset with --vary method.name=A,B."
        )


def vary_rows(sweep: Sweep, key: str, values: list[str]) -> None:
    """Repeat every row for the command line's values."""
    for row in sweep.rows:
        if row.name and key == "method.name":
            method = load_config(row.base or sweep.base, _overrides(sweep.set | row.set)).method.name
            for value in values:
                _refuse_other_method(row, sweep, method, value)
        row.vary[key] = values


def refuse_missing_models(runs: list[Run]) -> None:
    """A run that has begun has its weights in its checkpoint. The imports take seconds, so they wait for a need."""
    for model in (run.config.model for run in runs if not RunFolder(run.folder).earlier_run()):
        if isinstance(model.pretrained, Path):
            from ltc_scale.backbones.weights import refuse_unless_weights_file

            refuse_unless_weights_file(model.backbone, model.pretrained)
        if model.backbone not in ("auto", "alexnet", *DIGIT_NETWORKS, *TIMM_NAMES):
            from ltc_scale.backbones.build import check_timm_name

            check_timm_name(model.backbone)


def _run_folder(line: Path, target: str, seed: int, domains: list[str]) -> Path:
    """Domains whose names reduce to the same are told apart, unless this one has the plain folder already."""
    plain = f"{_file_name(target)}-seed{seed}"
    if (earlier := line / f"{plain}.json").is_file() and read_json(earlier)["data"]["target"] == target:
        return line / plain
    return line / f"{distinct_name(target, domains, _file_name)}-seed{seed}"


def _checked(config: Config, folder: Path) -> Config:
    """Refuse what the trainer would, and so never put a run of other settings or data into the table."""
    task = open_task(config.data.shards, config.data.target, config.data.sources)
    refuse_missing_trackers(config.monitoring.trackers)
    task, run = with_target_labels(task, config.data.target_labels), RunFolder(folder)
    try:
        if earlier := run.earlier_run():
            config = earlier.fill_in(config)
        run.refuse_other_run(RunCard.of(config, resolve(config, gpu=False), task))
    except UserError as error:
        raise UserError(str(error).replace("run.dir", "--out")) from None
    return config


def _targets(given: list[str] | None, shards: Path | None) -> list[str]:
    if given:
        return as_domains(given, _domains(shards))
    manifest = open_manifest(shards)
    return [domain for domain in manifest.domains if any(split.labelled for split in manifest.splits[domain].values())]


def _domains(shards: Path | None) -> list[str]:
    return open_manifest(shards).domains


def _key(override: str) -> str:
    return override.partition("=")[0]


def _overrides(values: dict[str, Any]) -> list[str]:
    return [f"{key}={_text(value)}" for key, value in values.items()]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return join_names(map(str, value))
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


def write_configs(runs: list[Run], keep_checkpoints: bool) -> None:
    """Whole, so that a run which waits in a queue is not changed by an edit to its base."""
    for run in runs:
        run.folder.parent.mkdir(exist_ok=True)
        write_json(run.config_file, run.config.model_dump(mode="json"))
        if keep_checkpoints:
            run.discard_mark.unlink(missing_ok=True)
        else:
            run.discard_mark.touch()
