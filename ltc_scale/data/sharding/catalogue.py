"""What a source holds, before any image is read: files by domain and split, with their class names."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from ltc_scale.data.manifest import UNLABELLED
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.errors import UserError, suggest
from ltc_scale.text import name_key, printable, some

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
}


class Entry(NamedTuple):
    file: ImageFile
    class_name: str | None


class Sample(NamedTuple):
    file: ImageFile
    label: int


class Plan(NamedTuple):
    classes: list[str]
    domains: list[str]
    samples: dict[tuple[str, str], list[Sample]]
    """By domain and split, in the order of the tars."""
    notes: list[str]


@dataclass
class Catalogue:
    entries: dict[str, dict[str, list[Entry]]] = field(default_factory=dict)
    """By domain, then by 'train', 'val' or 'test'."""
    class_order: list[str] = field(default_factory=list)
    """Classes whose order the source fixes. Any others follow, sorted by name."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""

    def add(self, domain: str, split: str, file: ImageFile, class_name: str | None) -> None:
        self.entries.setdefault(domain, {}).setdefault(split, []).append(Entry(file, class_name))

    def plan(self, unlabelled: Collection[str] = ()) -> Plan:
        """Number the classes and shuffle each split. The `unlabelled` domains lose their labels."""
        domains, notes = sorted(self.entries), list(self.notes)
        for domain in unlabelled:
            if domain not in domains:
                raise UserError(f"--unlabelled names no domain: '{domain}'. {suggest(domain, domains)}")
        splits = {domain: _train_and_test(domain, self.entries[domain], notes) for domain in domains}
        spellings = {
            domain: {name for entries in by_split.values() for _, name in entries if name and domain not in unlabelled}
            for domain, by_split in splits.items()
        }
        _refuse_unrelated_domains(spellings)
        classes = _classes(spellings, self.class_order, notes)
        numbers = {name_key(name): number for number, name in enumerate(classes)}
        samples = {}
        for domain, by_split in splits.items():
            labels: dict[str | None, int] = {name: numbers[name_key(name)] for name in spellings[domain]}
            for split, entries in by_split.items():
                numbered = (Sample(file, labels.get(name, UNLABELLED)) for file, name in entries)
                samples[printable(domain), split] = sorted(numbered, key=_shuffled)
        return Plan([printable(name) for name in classes], [printable(name) for name in domains], samples, notes)


def _train_and_test(domain: str, splits: dict[str, list[Entry]], notes: list[str]) -> dict[str, list[Entry]]:
    if "train" not in splits:
        raise UserError(
            f"Domain '{domain}' has only {' and '.join(splits)} images. Give it train images too, "
            "or take the split's name away so that these are used for training."
        )
    if "val" in splits:
        use = "are left out, as it has test images" if "test" in splits else "are its test split"
        notes.append(f"{domain}: its {len(splits['val']):,} validation images {use}.")
    test = splits.get("test") or splits.get("val")
    return {"train": splits["train"], "test": test} if test else {"train": splits["train"]}


def _classes(spellings: dict[str, set[str]], order: list[str], notes: list[str]) -> list[str]:
    """Each class under the spelling that most domains use."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for names in spellings.values():
        for name in sorted(names):
            votes[name_key(name)][name] += 1
    fixed = [key for key in map(name_key, order) if key in votes]
    keys = dict.fromkeys([*fixed, *sorted(votes, key=_natural)])
    if merged := [" = ".join(votes[key]) for key in keys if len(votes[key]) > 1]:
        notes.append(f"Spellings taken as one class: {some(merged)}.")
    return [votes[key].most_common(1)[0][0] for key in keys]


def _natural(key: str) -> tuple[list[str | int], str]:
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", key))], key


def _shuffled(sample: Sample) -> bytes:
    """Blind to labels, and to folders unless file names repeat, so that relabelling a target keeps its order."""
    path = printable(sample.file.path).encode()
    return b"".join(hashlib.blake2b(part, digest_size=8).digest() for part in (path.rpartition(b"/")[2], path))


def _refuse_unrelated_domains(spellings: dict[str, set[str]]) -> None:
    keys = {domain: set(map(name_key, names)) for domain, names in spellings.items() if names}
    if not keys:
        raise UserError(
            f"No image has a class, in any of the domains found: {some(spellings)}. Give the folder that holds "
            "DOMAIN/CLASS/IMAGE, or lists or a CSV file with labels for the source domains."
        )
    domains_with = Counter(key for names in keys.values() for key in names)
    alone = [domain for domain, names in keys.items() if all(domains_with[key] == 1 for key in names)]
    if alone and len(keys) > 1:
        found = "; ".join(f"'{domain}' has {some(sorted(spellings[domain]), 4)}" for domain in alone)
        raise UserError(
            f"A domain shares no class with any other: {found}. Name the classes alike in every domain, "
            "or, if these names are not classes, add --unlabelled DOMAIN."
        )
