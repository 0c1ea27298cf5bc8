"""What a source holds, before any image is read: files by domain and split, with their class names."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ltc_scale.data.manifest import UNLABELLED
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.data.sharding.repeats import Entry, refuse_repeated_domains, without_twice_labelled
from ltc_scale.errors import UserError, suggest
from ltc_scale.text import name_key, printable, some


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
    """By domain, then by 'train', 'val', 'test', or another of the values of `SPLIT_NAMES`."""
    class_order: list[str] = field(default_factory=list)
    """Classes whose order the source fixes. Any others follow, sorted by name."""
    notes: list[str] = field(default_factory=list)
    """What the user should know about how the source was read."""
    doubts: dict[str, str] = field(default_factory=dict)
    """By domain, why its labels cannot be trusted. That is an error unless it is stored without them."""

    def add(
        self,
        domain: str,
        split: str,
        file: ImageFile,
        class_name: str | None,
        listed_in: Path | None = None,
        line: int = 0,
    ) -> None:
        self.entries.setdefault(domain, {}).setdefault(split, []).append(Entry(file, class_name, listed_in, line))

    def plan(self, unlabelled: Collection[str] = ()) -> Plan:
        """Number the classes and shuffle each split. The `unlabelled` domains lose their labels."""
        notes, unlabelled = list(dict.fromkeys(self.notes)), list(map(printable, unlabelled))
        splits = {
            domain: _train_and_test(domain, found, notes) for domain, found in self._by_stored_name(notes).items()
        }
        domains = list(splits)
        for domain in unlabelled:
            if domain not in domains:
                raise UserError(f"--unlabelled names no domain: '{domain}'. {suggest(domain, domains)}")
        if doubt := next((doubt for name, doubt in self.doubts.items() if printable(name) not in unlabelled), None):
            raise UserError(doubt)
        refuse_repeated_domains(splits)
        spellings: dict[str, set[str]] = {domain: set() for domain in domains}
        for domain in (domain for domain in domains if domain not in unlabelled):
            splits[domain] = without_twice_labelled(domain, splits[domain], notes)
            spellings[domain] = {
                each.class_name for entries in splits[domain].values() for each in entries if each.class_name
            }
        _refuse_unrelated_domains(spellings, self.notes)
        classes = _classes(spellings, self.class_order, notes)
        numbers = {name_key(name): number for number, name in enumerate(classes)}
        samples = {}
        for domain, by_split in splits.items():
            labels: dict[str | None, int] = {name: numbers[name_key(name)] for name in spellings[domain]}
            for split, entries in by_split.items():
                numbered = (Sample(file, labels.get(name, UNLABELLED)) for file, name, _, _ in entries)
                samples[domain, split] = sorted(numbered, key=_shuffled)
        return Plan([printable(name) for name in classes], domains, samples, notes)

    def _by_stored_name(self, notes: list[str]) -> dict[str, dict[str, list[Entry]]]:
        """Names that differ only in Unicode form are one domain."""
        domains: dict[str, dict[str, list[Entry]]] = {}
        for spelling in sorted(self.entries):
            if (domain := printable(spelling)) in domains:
                notes.append(f"{domain}: two Unicode forms of this name are taken as one domain.")
            splits = domains.setdefault(domain, {})
            for split, entries in self.entries[spelling].items():
                splits[split] = splits.get(split, []) + entries
        return domains


def as_lines(notes: list[str]) -> str:
    """To end an error with, as what was passed over may be its cause."""
    return "".join(f"\n  {note}" for note in list(dict.fromkeys(notes))[-5:])


def _train_and_test(domain: str, splits: dict[str, list[Entry]], notes: list[str]) -> dict[str, list[Entry]]:
    labels_dropped = [entry._replace(class_name=None) for entry in splits.get("unlabelled", [])]
    if not (train := (splits.get("train") or splits.get("all", [])) + labels_dropped):
        raise UserError(
            f"Domain '{domain}' has only {' and '.join(splits)} images. Give it train images too, "
            "or take the split's name away so that these are used for training."
        )
    if "train" in splits and "all" in splits:
        notes.append(
            f"{domain}: the {len(splits['all']):,} given as all its images are left out, as it has a train split."
        )
    if "val" in splits:
        use = "are left out, as it has test images" if "test" in splits else "are its test split"
        notes.append(f"{domain}: its {len(splits['val']):,} validation images {use}.")
    test = splits.get("test") or splits.get("val")
    return {"train": train, "test": test} if test else {"train": train}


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


def _refuse_unrelated_domains(spellings: dict[str, set[str]], notes: list[str]) -> None:
    keys = {domain: set(map(name_key, names)) for domain, names in spellings.items() if names}
    if not keys:
        raise UserError(
            f"No image has a class, in any of the domains found: {some(spellings)}. Give the folder that holds "
            f"DOMAIN/CLASS/IMAGE, or lists or a table with labels for the source domains.{as_lines(notes)}"
        )
    domains_with = Counter(key for names in keys.values() for key in names)
    alone = [domain for domain, names in keys.items() if all(domains_with[key] == 1 for key in names)]
    if alone and len(keys) > 1:
        found = "; ".join(f"'{domain}' has {some(sorted(spellings[domain]), 4)}" for domain in alone)
        raise UserError(
            f"A domain shares no class with any other: {found}. Name the classes alike in every domain, "
            "or, if these names are not classes, add --unlabelled DOMAIN."
        )
