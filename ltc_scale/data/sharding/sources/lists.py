"""'path label' lists: reading one, and finding those of a folder."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from ltc_scale.data.sharding.names import LIST_FOLDERS, Name, loose_key, parse_name, split_named
from ltc_scale.data.sharding.sources.listing import Listing
from ltc_scale.data.sharding.sources.locating import on_disk
from ltc_scale.data.sharding.sources.text_files import PATH_HEADINGS, read_lines, tidy_label, tidy_path
from ltc_scale.data.sharding.sources.tree import Folders, Tree
from ltc_scale.errors import UserError
from ltc_scale.images.finding import has_image_suffix
from ltc_scale.text import name_key, some

_SUFFIX = re.compile(r"""\.\w{2,4}(?=["']?(?:[\s,;]|$))""")
_SEVERAL_NUMBERS = re.compile(r"-?[0-9]+[\s,;]+[-0-9#]")
_LIST_ENDING = re.compile(r"(?i:[ _-]list)$|(?<=[^\W_])List$")
_ENDS_WITH_SPLIT = re.compile(r"(.*[ _.-])?(train|test|val)[a-z]*([ _-]list)?\.txt", re.I | re.S)


class ListedPaths(NamedTuple):
    paths: list[str]
    labels: list[str | None]
    lines: list[int]


class FoundList(NamedTuple):
    file: Path
    name: Name
    place: Folders


def read_list(source: Path) -> ListedPaths:
    listed = ListedPaths([], [], [])
    for number, line in enumerate(map(str.strip, read_lines(source)), 1):
        if not line or line.startswith("#"):
            continue
        path, label = (part.strip(" \t,;\"'") for part in split_line(line))
        if not listed.paths and path.lower().replace("_", "") in PATH_HEADINGS:
            continue
        tidy = tidy_label(label, source, number, path)
        if tidy and _SEVERAL_NUMBERS.match(tidy):
            raise UserError(f"{source}, line {number}, has '{label}' after the path. Give one label and nothing else.")
        listed.paths.append(tidy_path(path))
        listed.labels.append(tidy)
        listed.lines.append(number)
    if not listed.paths:
        raise UserError(f"{source} lists no images. Write a line 'path label' for each, or remove the file.")
    return listed


def listing_of(found: FoundList, listed: ListedPaths, starts: list[Path], notes: list[str]) -> Listing:
    paths, labels, lines = listed
    files = on_disk(paths, found.file, starts, found.name.stem, notes, found.name.split)
    stem, split, variant = found.name
    return Listing(
        found.file, stem, split or "all", [*files], labels, lines, is_list=True, is_named=True, variant=variant
    )


def by_last_word(listing: Listing) -> list[Listing]:
    """One for each split, if every line ends with its own, as `1.jpg 0 train` does. A `bullet train` is a class."""
    ends = {label: ["", "", *(label or "").replace(",", " ").rsplit(None, 1)][-2:] for label in set(listing.labels)}
    rests = [rest for rest, _ in ends.values()]
    is_label_and_split = len(set(rests)) < len(rests) or all(rest.removeprefix("-").isdecimal() for rest in rests)
    if not (is_label_and_split and any(rests) and all(split_named(word) for _, word in ends.values())):
        return [listing]
    parts: dict[str, Listing] = {}
    for file, label, line in zip(listing.files, listing.labels, listing.lines, strict=True):
        rest, word = ends[label]
        if (split := str(split_named(word))) not in parts:
            parts[split] = replace(listing, split=split, files=[], labels=[], lines=[])
        parts[split].append(file, tidy_label(rest, listing.source, line, file.path), line)
    return list(parts.values())


def split_line(line: str) -> tuple[str, str]:
    """Paths and labels may both hold spaces, so a path ends at its suffix, or else before the last word."""
    for suffix in reversed(list(_SUFFIX.finditer(line))):
        if has_image_suffix(suffix[0]):
            return line[: suffix.end()], line[suffix.end() :]
    path, *label = line.rsplit("\t" if "\t" in line else None, 1)
    return path, "".join(label)


def list_name(file_name: str) -> Name:
    return parse_name(_LIST_ENDING.sub("", file_name[: -len(".txt")]))


def find_lists(tree: Tree) -> tuple[list[FoundList], list[Path]]:
    """Those to read, and those passed over."""
    usual, elsewhere = [], defaultdict(list)
    for found in _all_lists(tree):
        if _holds_lists(found.place):
            usual.append(found)
        elif _is_own(found.place, found.name):
            # In a split's folder, the paths tell the domain.
            stem = None if split_named(found.place[0]) else found.place[0]
            usual.append(found._replace(name=found.name._replace(stem=stem)))
        else:
            elsewhere[found.place].append(found)
    if not usual and len(elsewhere) == 1:
        ((place, lists),) = elsewhere.items()
        if not tree.image_counts[place[0]] and len({name.stem for _, name, _ in lists if name.split == "train"}) > 1:
            usual = elsewhere.pop(place)
    chosen = one_variant(usual)
    others = [*(found for found in usual if found not in chosen), *chain(*elsewhere.values())]
    return chosen, [found.file for found in others]


def one_variant(lists: list[FoundList]) -> list[FoundList]:
    """`a_train.txt` wins over `a_train_old.txt`, and `a_train_kfold.txt` serves if it has no rival."""
    variants: dict[str | None, dict[str, str]] = defaultdict(dict)
    for found in lists:
        variants[found.name.stem].setdefault(found.name.variant, found.file.name)
    for rivals in variants.values():
        if len(rivals) > 1 and "" not in rivals:
            raise UserError(
                f"These lists are rivals for one domain: {some(rivals.values())}. Keep one set, or join them, or put "
                "one set in a folder and give that, with --from DIR for the images."
            )
    return [found for found in lists if not found.name.variant or "" not in variants[found.name.stem]]


def _all_lists(tree: Tree) -> Iterator[FoundList]:
    spelling = {name_key(top): top for top in tree.tops}
    tops = set(spelling)
    for place, names in sorted(tree.files.items()):
        for file_name in (name for name in names if name.lower().endswith(".txt")):
            name = list_name(file_name)
            # Captions lie beside their images, and are far too many to open.
            if len(place) > 1 and name.stem and not name.split and tree.image_counts[place[0]]:
                continue
            file = tree.root.joinpath(*place, file_name)
            ends_with_split = bool(name.split and _ENDS_WITH_SPLIT.fullmatch(file_name))
            if name.stem and name_key(file.stem) in tops and not ends_with_split:
                name = Name(file.stem, None)
            is_named = ends_with_split or name_key(name.stem or "") in tops
            # Where a list is expected, its name is enough, and a faulty one is then an error.
            is_expected = (_holds_lists(place) and is_named) or (_is_own(place, name) and ends_with_split)
            if is_expected or (file.is_file() and _starts_with_images(file)):
                stem = name.stem and spelling.setdefault(name_key(name.stem), name.stem)
                yield FoundList(file, name._replace(stem=stem), place)


def _holds_lists(place: Folders) -> bool:
    return not place or (len(place) == 1 and loose_key(place[0]) in LIST_FOLDERS)


def _is_own(place: Folders, name: Name) -> bool:
    """Whether a list lies in its domain's folder."""
    return len(place) == 1 and name_key(name.stem or place[0]) == name_key(place[0])


def _starts_with_images(text_file: Path) -> bool:
    """Tells a list from a read-me, a licence or a file of class names."""
    with text_file.open(encoding="utf-8", errors="replace") as file:
        lines = [line for line in map(str.strip, file.read(4096).splitlines()) if line and not line.startswith("#")]
    return 2 * sum(has_image_suffix(split_line(line)[0]) for line in lines) > len(lines)
