"""Reading 'path label' lists, and naming the classes that they number."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeGuard

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.data.sharding.sources.text_files import PATH_HEADINGS, read_lines, tidy_label, tidy_path
from ltc_scale.errors import UserError
from ltc_scale.images.finding import has_image_suffix
from ltc_scale.text import name_key

FOLDER_AGREEMENT = 0.9
"""A list's folders are its classes if this share of its lines lie in their label's usual folder."""
_SUFFIX = re.compile(r"""\.\w{2,4}(?=["']?(?:[\s,;]|$))""")
_SEVERAL_NUMBERS = re.compile(r"-?[0-9]+[\s,;]+[-0-9#]")


class ImageList(NamedTuple):
    source: Path
    domain: str | None
    """None if each path's first folder is its domain."""
    split: str
    files: Sequence[ImageFile]
    labels: list[str | None]


def read_list(source: Path) -> tuple[list[str], list[str | None]]:
    """A list's paths and labels."""
    paths: list[str] = []
    labels: list[str | None] = []
    for number, line in enumerate(map(str.strip, read_lines(source)), 1):
        if not line or line.startswith("#"):
            continue
        path, label = (part.strip(" \t,;\"'") for part in split_line(line))
        if not paths and path.lower().replace("_", "") in PATH_HEADINGS:
            continue
        tidy = tidy_label(label, source, number)
        if tidy and _SEVERAL_NUMBERS.match(tidy):
            raise UserError(f"{source}, line {number}, has '{label}' after the path. Give one label and nothing else.")
        paths.append(tidy_path(path))
        labels.append(tidy)
    if not paths:
        raise UserError(f"{source} lists no images. Write a line 'path label' for each, or remove the file.")
    return paths, labels


def split_line(line: str) -> tuple[str, str]:
    """Paths and labels may both hold spaces, so a path ends at its suffix, or else before the last word."""
    for suffix in reversed(list(_SUFFIX.finditer(line))):
        if has_image_suffix(suffix[0]):
            return line[: suffix.end()], line[suffix.end() :]
    path, *label = line.rsplit("\t" if "\t" in line else None, 1)
    return path, "".join(label)


def add_lists(catalogue: Catalogue, lists: list[ImageList]) -> None:
    names = _class_names(lists)
    catalogue.class_order += [names[number] for number in sorted(names)]
    for listed in lists:
        classes = {label: names.get(int(label), str(int(label))) for label in set(listed.labels) if _is_number(label)}
        for file, label in zip(listed.files, listed.labels, strict=True):
            domain = listed.domain or _first_folder(listed.source, file.path)
            catalogue.add(domain, listed.split, file, classes.get(label or "", label))


def _is_number(label: str | None) -> TypeGuard[str]:
    return label is not None and label.isdecimal()


def _first_folder(source: Path, path: str) -> str:
    folder, inside, _ = path.partition("/")
    if not inside or folder in ("", ".."):
        raise UserError(
            f"Neither the name of {source} nor its path '{path}' tells the domain. "
            "Name the list DOMAIN.txt, DOMAIN_train.txt or DOMAIN_test.txt."
        )
    return folder


def _class_names(lists: list[ImageList]) -> dict[int, str]:
    """The folder that each label number stands for. Lists that number the classes differently are refused."""
    names: dict[int, str] = {}
    first_use: dict[int | str, tuple[int, str, Path]] = {}
    for listed in lists:
        for number, folder in _folders_by_number(listed).items():
            names.setdefault(number, folder)
            for key in (number, name_key(folder)):
                other_number, other_folder, other_list = first_use.setdefault(key, (number, folder, listed.source))
                if (other_number, name_key(other_folder)) != (number, name_key(folder)):
                    raise UserError(
                        f"The lists disagree: '{other_folder}' is {other_number} in {other_list}, and '{folder}' is "
                        f"{number} in {listed.source}. Number and name the classes alike, or write names as labels."
                    )
    return names


def _folders_by_number(listed: ImageList) -> dict[int, str]:
    """Empty unless the list keeps each class in a folder of its own."""
    lines = Counter(
        (int(label), file.path.rpartition("/")[0].rpartition("/")[2])
        for file, label in zip(listed.files, listed.labels, strict=True)
        if _is_number(label)
    )
    usual = dict(reversed([pair for pair, _ in lines.most_common()]))
    distinct = len(usual) == len({name_key(folder) for folder in usual.values() if folder}) > 1
    return usual if distinct and sum(lines[pair] for pair in usual.items()) >= FOLDER_AGREEMENT * lines.total() else {}
