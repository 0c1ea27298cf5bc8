"""A user's CSV of labels for some of a domain's images, matched to the shards by path and to classes by name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ltc_scale.data.reader import joined, open_splits
from ltc_scale.data.sharding.sources.tables.spreadsheet import csv_rows
from ltc_scale.data.sharding.sources.text_files import tidy_label, tidy_path, where
from ltc_scale.data.task import Task
from ltc_scale.errors import UserError, suggest
from ltc_scale.text import name_key, printable, some

MOST_NAMED = 5


def with_target_labels(task: Task, file: Path | None) -> Task:
    if file is None:
        return task
    paths = joined(*open_splits(task.folder, task.manifest, task.target)).paths()
    labels = read_labels(file, task.target, paths, task.classes)
    if tested := [paths[row] for row in labels if row >= task.manifest.splits[task.target]["train"].images]:
        raise UserError(f"{file} labels images of the test split, which only scores: {some(tested, 3)}. Take them out.")
    return replace(task, target_labels=labels)


def read_labels(file: Path, domain: str, paths: Sequence[str], classes: Sequence[str]) -> dict[int, int]:
    """From positions in `paths` to positions in `classes`. A row with no label is passed over."""
    if not file.is_file():
        raise UserError(f"There is no file {file}. Give a CSV of path,label; `ltc-scale suggest` begins one.")
    images, names = _Images(domain, paths), _Classes(classes)
    labels: dict[int, int] = {}
    faults = []
    for line, row in csv_rows(file, required=("path", "label")):
        typed = row["label"] if row["label"] in names.exact else tidy_label(row["label"], file, line)
        if typed is None:
            continue
        try:
            image, label = images.find(row["path"]), names.find(typed)
            if labels.setdefault(image, label) != label:
                raise UserError(f"'{row['path']}' is both {classes[labels[image]]} and {classes[label]}. Keep one.")
        except UserError as fault:
            faults.append(f"{where(file, line)}: {fault}")
            if len(faults) > MOST_NAMED:
                faults[-1] = "There are more."
                break
    if faults:
        raise UserError("\n".join(faults))
    if not labels:
        raise UserError(f"{file} holds no label. Fill in its `label` column, and save it as CSV.")
    return dict(sorted(labels.items()))


class _Images:
    """A path may have more leading folders than the recorded one, as `predict`'s have, or fewer."""

    def __init__(self, domain: str, paths: Sequence[str]) -> None:
        self.domain, self.paths = domain, paths
        self.by_name: dict[str, list[int]] = defaultdict(list)
        for position, path in enumerate(paths):
            self.by_name[_parts(path)[-1]].append(position)

    def find(self, typed: str) -> int:
        parts, shared = _parts(typed), {}
        for position in self.by_name.get(parts[-1], ()):
            recorded = _parts(self.paths[position])
            length = min(len(parts), len(recorded))
            if parts[-length:] == recorded[-length:]:
                shared[position] = (parts == recorded, length)
        if not shared:
            raise UserError(
                f"the shards have no image '{typed}' in {self.domain}. Its paths look like '{self.paths[0]}'. Mend the "
                "path, or shard again if the image is new."
            )
        best, *others = sorted(shared, key=shared.__getitem__, reverse=True)
        if others and shared[others[0]] == shared[best]:
            raise UserError(f"'{typed}' could be '{self.paths[best]}' or '{self.paths[others[0]]}'. Give more of it.")
        return best


def _parts(path: str) -> list[str]:
    return tidy_path(printable(path)).split("/")


class _Classes:
    def __init__(self, classes: Sequence[str]) -> None:
        self.exact = {name: position for position, name in enumerate(classes)}
        self.alike: dict[str, list[str]] = defaultdict(list)
        for name in classes:
            self.alike[_as_a_spreadsheet_keeps(name)].append(name)

    def find(self, typed: str) -> int:
        typed = printable(typed)
        names = [typed] if typed in self.exact else self.alike.get(_as_a_spreadsheet_keeps(typed), [])
        if len(names) > 1:
            raise UserError(f"'{typed}' could be the class '{names[0]}' or '{names[1]}'. Write it exactly.")
        if not names:
            raise UserError(f"no source has the class '{typed}'. {suggest(typed, self.exact)}")
        return self.exact[names[0]]


def _as_a_spreadsheet_keeps(name: str) -> str:
    """It drops a number's leading zeros, and may keep the apostrophe that marks text."""
    key = name_key(name.removeprefix("'"))
    return (key.lstrip("0") or "0") if key.isdecimal() else key
