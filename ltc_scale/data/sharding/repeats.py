"""One file that a source gives more than once: in two domains, or under two labels. Paths tell, with no image read."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ltc_scale.data.sharding.files import DiskFile, ImageFile, Stretch, ZipMember
from ltc_scale.errors import UserError
from ltc_scale.text import name_key, some

FEW_FILES, FEW_SHARE = 2, 0.05
"""Up to so many of a domain's files, or this share of them, may have two labels."""


class Entry(NamedTuple):
    file: ImageFile
    class_name: str | None
    listed_in: Path | None = None
    line: int = 0

    def labelling(self) -> str:
        place = f"{self.listed_in}, line {self.line}" if self.listed_in else self.file.path
        return f"'{self.class_name}' ({place})"


class Identities:
    """Equal for two paths to one file through linked folders. To follow each file's own link would cost a call each."""

    def __init__(self) -> None:
        self._real: dict[tuple[Path, str], str] = {}

    def real_folder(self, start: Path, inside: str = "") -> str:
        if (start, inside) not in self._real:
            self._real[start, inside] = os.path.realpath(start / inside)
        return self._real[start, inside]

    def of(self, file: ImageFile) -> int:
        """A hash, which takes far less memory than a path."""
        if isinstance(file, DiskFile):
            inside, _, name = file.path.rpartition("/")
            return hash(f"{self.real_folder(file.folder, inside)}/{name}")
        if isinstance(file, Stretch):
            return hash(f"{self.real_folder(file.container)} {file.offset}")
        return hash(f"{file.archive}/{file.member}") if isinstance(file, ZipMember) else id(file)

    def of_all(self, files: Iterable[ImageFile]) -> set[int]:
        return set(map(self.of, files))


def refuse_repeated_domains(domains: dict[str, dict[str, list[Entry]]]) -> None:
    """As a source, such a domain would teach the labels of the one that it repeats."""
    identities, owners, sizes = Identities(), dict[int, str](), {}
    for domain, splits in domains.items():
        files = identities.of_all(entry.file for entries in splits.values() for entry in entries)
        sizes[domain] = len(files)
        shared = Counter(owners[file] for file in files if file in owners)
        for other, count in shared.most_common():
            if 2 * count > sizes[other] or 2 * shared.total() > len(files):
                raise UserError(
                    f"The domains '{other}' and '{domain}' have {count:,} files in common, so training on one would "
                    "learn the other's labels. Remove the link, list or rows that repeat them, or correct their paths."
                )
        owners |= dict.fromkeys(files, domain)


def without_twice_labelled(domain: str, splits: dict[str, list[Entry]], notes: list[str]) -> dict[str, list[Entry]]:
    identities, first, clashes = Identities(), dict[int, Entry](), {}
    for entry in (entry for entries in splits.values() for entry in entries if entry.class_name):
        earlier = first.setdefault(file := identities.of(entry.file), entry)
        if earlier is not entry and name_key(str(earlier.class_name)) != name_key(str(entry.class_name)):
            clashes[file] = f"{earlier.file.path} is {earlier.labelling()} and {entry.labelling()}"
    if not clashes:
        return splits
    kept = {
        split: [entry for entry in entries if identities.of(entry.file) not in clashes]
        for split, entries in splits.items()
    }
    if len(clashes) > max(FEW_FILES, FEW_SHARE * len(first)) or not all(kept.values()):
        raise UserError(
            f"{len(clashes):,} of the {len(first):,} labelled files of '{domain}' have two labels. "
            f"{next(iter(clashes.values()))}, for one. Give each file one label."
        )
    notes.append(f"{domain}: left out for having two labels: {some(clashes.values(), 5)}.")
    return kept
