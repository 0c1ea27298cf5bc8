"""A run's domains and classes. Choosing them needs only the manifest and the indexes, so mistakes show at once."""

import hashlib
import io
import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ltc_scale.data.manifest import Manifest, Split
from ltc_scale.data.sharding import recipe_files
from ltc_scale.errors import UserError, suggest
from ltc_scale.storage import DamagedError
from ltc_scale.text import printable, split_names

MAX_NODES = 30_000
"""Domains × classes. Finding each prototype's neighbours takes memory that grows with the square of this."""


@dataclass(frozen=True)
class Task:
    folder: Path
    manifest: Manifest
    sources: list[str]
    target: str
    classes: list[str]
    """Those that a source has, in the manifest's order. A class of the target alone could not be learnt."""
    unchecked: bool = False
    """Whether copies of the target's images are trained on, as they were in a run that the first release began."""

    target_labels: dict[int, int] = field(default_factory=dict)
    """Those that the user handed over for training: from a row of the target's train split to one of `classes`."""

    def as_first_released(self) -> "Task":
        return replace(self, classes=self.manifest.classes, unchecked=True)

    @property
    def domains(self) -> list[str]:
        """In the order of a batch and of the graph: the target is last."""
        return [*self.sources, self.target]


def open_task(folder: Path | None, target: str | None, sources: list[str] | None) -> Task:
    manifest = open_manifest(folder)
    assert folder is not None
    if len(manifest.domains) < 2:
        raise UserError(
            f"{folder} holds only the domain '{manifest.domains[0]}', and adaptation needs a source and a target. "
            "Shard a folder with at least two domains."
        )
    if target is None:
        raise UserError(f"No target is given. Add data.target=NAME, one of: {', '.join(manifest.domains)}.")
    target, sources = printable(target), sources and as_domains(sources, manifest.domains)
    for key, name in [("data.target", target), *(("data.sources", source) for source in sources or [])]:
        if name not in manifest.domains:
            raise UserError(f"{key}: {folder} has no domain '{name}'. {suggest(name, manifest.domains)}")
    usable = [name for name in manifest.domains if name != target and manifest.splits[name]["train"].labelled]
    if unusable := [name for name in sources or [] if name not in usable]:
        reason = "is the target" if unusable[0] == target else "has no labels"
        raise UserError(f"'{unusable[0]}' {reason}, so it cannot be a source. Take it out of data.sources.")
    sources = [name for name in usable if sources is None or name in sources]
    if not sources:
        raise UserError(f"No domain but the target '{target}' has labels. Choose another target, or add a source.")
    for domain in [*sources, target]:
        check_sizes(folder, manifest, domain)
    labels = np.concatenate([read_index(folder, manifest.splits[name]["train"])["label"] for name in sources])
    task = Task(
        folder, manifest, sources, target, [manifest.classes[label] for label in np.unique(labels) if label >= 0]
    )
    if len(task.classes) < 2:
        raise UserError(f"The sources in {folder} have only one class. Shard images of at least two.")
    if (nodes := len(task.domains) * len(task.classes)) > MAX_NODES:
        raise UserError(f"Domains × classes is {nodes:,}, over the limit of {MAX_NODES:,}. Name fewer data.sources.")
    return task


def as_domains(typed: list[str], domains: list[str]) -> list[str]:
    """Typed names in the Unicode form that shards store, with those joined again that were split at their own comma."""
    names = list(map(printable, typed))
    for domain in sorted(domains, key=len, reverse=True):
        pieces = split_names(domain)
        for start in range(len(names)):
            if names[start : start + len(pieces)] == pieces and not set(pieces) <= set(domains):
                names[start : start + len(pieces)] = [domain]
    return names


def open_manifest(folder: Path | None) -> Manifest:
    if folder is None:
        raise UserError("No data is given. Add data.shards=DIR, a folder that `ltc-scale shard` wrote, or a --config.")
    if (folder / Manifest.FILE).exists():
        return Manifest.load(folder)
    is_recipe = folder.name in recipe_files()
    if not is_recipe and folder.is_dir() and any(child.is_dir() for child in folder.iterdir()):
        raise UserError(
            f"{folder} holds no shards. If these are your images, shard them and train on the result:\n"
            f"  ltc-scale shard {shlex.quote(str(folder))} OUT"
        )
    raise UserError(
        f"There are no shards in {folder}. Set data.shards to where they are, or build them:\n"
        f"  ltc-scale shard {folder.name if is_recipe else 'IMAGES'} {shlex.quote(str(folder))}"
    )


def check_sizes(folder: Path, manifest: Manifest, domain: str) -> None:
    """A missing or cut-off file shows before training; a changed byte shows when its image is read."""
    for split in manifest.splits[domain].values():
        for file in (split.index, *split.shards):
            path = folder / file.path
            if not path.is_file() or path.stat().st_size != file.bytes:
                raise damaged(path, "is cut off or changed" if path.is_file() else "is missing")


def read_index(folder: Path, split: Split) -> np.ndarray:
    content = (folder / split.index.path).read_bytes()
    if hashlib.sha256(content).hexdigest() != split.index.sha256:
        raise damaged(folder / split.index.path, "is changed")
    return np.load(io.BytesIO(content), allow_pickle=False)


def damaged(path: Path, how: str) -> DamagedError:
    return DamagedError(
        f"The shard file {path} {how}. Copy it again, or rerun `ltc-scale shard`, which repairs it.", path
    )
