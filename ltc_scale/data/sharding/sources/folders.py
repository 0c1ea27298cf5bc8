"""Domains, splits and classes from where files lie: DOMAIN/[images/][train|test/]CLASS/IMAGE."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from ltc_scale.data.sharding.catalogue import Catalogue
from ltc_scale.data.sharding.files import ImageFile
from ltc_scale.data.sharding.names import IMAGE_FOLDERS, paired_folders, parse_name, split_named
from ltc_scale.errors import UserError
from ltc_scale.text import name_key, some

FilesByFolder = dict[tuple[str, ...], list[ImageFile]]
"""Files by the folders that lead to them."""
MAX_BESIDE_SPLITS = 4
"""Among more other folders than this, 'train' is a class, as it is in DomainNet."""
_NUMBERED = re.compile(r"(?!class|label|categ)([^\W\d_]{2,})[ _-]?\d+", re.I)


def add_folders(catalogue: Catalogue, files: Iterable[ImageFile]) -> None:
    layout: FilesByFolder = defaultdict(list)
    for file in files:
        layout[tuple(file.path.split("/")[:-1])].append(file)
    while not catalogue.entries and _is_wrapped(layout):
        layout = _merged(layout)

    if not catalogue.entries:
        layout = _with_domains_on_top(layout)
    if () in layout:
        catalogue.notes.append(f"In no domain's folder, so left out: {some([file.path for file in layout[()]])}.")
    domains = _subfolders(layout)
    usual = {name for inside in domains.values() for name in _possible_classes(inside)}
    for domain, inside in domains.items():
        for split, of_split in _splits(domain, _unwrapped(domain, inside, usual, catalogue.notes), catalogue.notes):
            classes = _unwrapped(domain, of_split, usual, catalogue.notes)
            _check_further_level(domain, classes, catalogue)
            for folders, found in classes.items():
                name = folders[0] if folders and split_named(folders[0]) != "unlabelled" else None
                for file in found:
                    catalogue.add(domain, split, file, name)


def _with_domains_on_top(layout: FilesByFolder) -> FilesByFolder:
    """From SPLIT/DOMAIN/CLASS, or from DOMAIN_train beside DOMAIN_test."""
    top = _subfolders(layout)
    splits = {name for name in top if split_named(name) and _hold_folders(_subfolders(top[name]))}
    if len(splits) == len(top) > 1 or _has_train_and_test(splits):
        layout = _moved(layout, lambda at: () if len(at) == 1 and at[0] in splits else at)
        return _moved(layout, lambda at: (at[1], at[0], *at[2:]) if at and at[0] in splits else at)
    # `holdout` or `full` may well name a domain.
    if top and all(split_named(name) and name.lower().startswith(("train", "test", "val")) for name in top):
        raise UserError(
            f"The top folders, {some(top)}, are splits and not domains. Arrange the images as "
            "DOMAIN/train/CLASS/IMAGE. If each is a domain, as in VisDA-2017, give the folders other names."
        )
    paired = paired_folders(top)
    return _moved(layout, lambda at: (*paired[at[0]], *at[1:]) if at and at[0] in paired else at)


def _subfolders(layout: FilesByFolder) -> dict[str, FilesByFolder]:
    subfolders: dict[str, FilesByFolder] = defaultdict(dict)
    for folders, files in layout.items():
        if folders:
            subfolders[folders[0]][folders[1:]] = files
    return subfolders


def _moved(layout: FilesByFolder, move: Callable[[tuple[str, ...]], tuple[str, ...]]) -> FilesByFolder:
    moved: FilesByFolder = defaultdict(list)
    for folders, files in layout.items():
        moved[move(folders)] += files
    return moved


def _merged(layout: FilesByFolder) -> FilesByFolder:
    """The layout with its top folders dissolved."""
    return _moved(layout, lambda folders: folders[1:])


def _is_wrapped(layout: FilesByFolder) -> bool:
    """Whether one folder holds all the domains, as after unpacking an archive, and is not itself a domain."""
    top = list(_subfolders(layout).values())
    if len(top) != 1:
        return False
    inside = _subfolders(top[0])
    if all(map(split_named, inside)):
        return False
    if len(inside) == 1:
        return _is_wrapped(top[0])
    return _hold_folders(inside) and not _has_train_and_test(inside)


def _hold_folders(folders: dict[str, FilesByFolder]) -> bool:
    """Classes hold images, where domains, but for a bare target, hold only folders."""
    return bool(folders) and sum(() not in content for content in folders.values()) * 2 >= len(folders)


def _has_train_and_test(names: Iterable[str]) -> bool:
    splits = {parse_name(name).split for name in names if not parse_name(name).stem}
    return "train" in splits and not splits.isdisjoint({"test", "val"})


def _labelled_folders(layout: FilesByFolder) -> dict[str, FilesByFolder]:
    return {name: inside for name, inside in _subfolders(layout).items() if split_named(name) != "unlabelled"}


def _possible_classes(layout: FilesByFolder) -> Iterator[str]:
    """The names, at any depth, of folders that hold images or have others beside them."""
    folders = _labelled_folders(layout)
    for name, inside in folders.items():
        if len(folders) > 1 or () in inside:
            yield name_key(name)
        yield from _possible_classes(inside)


def _unwrapped(domain: str, layout: FilesByFolder, classes: set[str], notes: list[str]) -> FilesByFolder:
    """Without the folders that only lead to the classes: `images`, or a lone one that is nowhere a class."""
    folders = _labelled_folders(layout)
    if len(folders) == 1:
        wrappers = [n for n in folders if n.lower() in IMAGE_FOLDERS or not (name_key(n) in classes or split_named(n))]
    else:
        wrappers = [name for name in folders if name.lower() in IMAGE_FOLDERS and _holds_classes(folders[name])]
    others = [name for name in folders if name not in wrappers]
    if len(wrappers) != 1 or len(others) > MAX_BESIDE_SPLITS or any(map(split_named, others)):
        return layout
    if others:
        notes.append(f"{domain}: beside '{wrappers[0]}', so left out, are the folders {some(others)}.")
    kept = {at: files for at, files in layout.items() if not at or at[0] not in others}
    return _unwrapped(domain, _moved(kept, lambda at: at[1:] if at and at[0] in wrappers else at), classes, notes)


def _holds_classes(layout: FilesByFolder) -> bool:
    return () not in layout and len(_subfolders(layout)) > 1


def _splits(domain: str, layout: FilesByFolder, notes: list[str]) -> list[tuple[str, FilesByFolder]]:
    inner = {at[1] for at in layout if at[1:]}
    if _has_train_and_test(inner) and all(map(split_named, inner)) and not any(map(split_named, _subfolders(layout))):
        layout = _moved(layout, lambda at: (at[1], at[0], *at[2:]) if at[1:] else ("train", *at))
    subfolders = _subfolders(layout)
    exact = {name: split for name in subfolders if (split := split_named(name))}
    # `train2017` or `test_set` serves where no folder has the plain name.
    splits = {name: split for name in subfolders if (split := parse_name(name).split) and split not in exact.values()}
    splits |= exact
    others = [name for name in subfolders if name not in splits]
    if not _are_splits(domain, subfolders, exact, splits, others):
        return [("train", layout)]
    if others:
        notes.append(f"{domain}: beside its splits, so left out, are the folders {some(others)}.")
    return [("unlabelled", {(): layout.get((), [])}), *((split, subfolders[name]) for name, split in splits.items())]


def _are_splits(
    domain: str, subfolders: dict[str, FilesByFolder], exact: dict[str, str], splits: dict[str, str], others: list[str]
) -> bool:
    """'train', 'test tube' and 'full' are classes too. Splits come together, and hold folders of classes."""
    with_classes = {name for name in splits if _holds_classes(subfolders[name])}
    if len(exact) == len(subfolders):
        return bool(with_classes) or set(exact.values()) != {"all"}
    if len(others) > MAX_BESIDE_SPLITS:
        return False
    if _has_train_and_test(exact) and len(others) <= len(exact):
        return True
    if {splits[name] for name in with_classes} > {"train"}:
        return True
    if unclear := next((name for name in with_classes if exact.get(name) in ("train", "test")), None):
        if not others:
            return True
        raise UserError(
            f"In '{domain}', the folder '{unclear}' may be a split or a class, as it holds only folders. Beside it: "
            f"{some(others)}. If these are splits, name them train, val and test, or move them out. If they are "
            f"classes, give '{unclear}' another name."
        )
    return False


def _check_further_level(domain: str, layout: FilesByFolder, catalogue: Catalogue) -> None:
    """Folders inside a class belong to it. But `fold1` and `fold2` with the same folders in each are hardly classes."""
    outer = _labelled_folders(layout)
    inner = [set(_subfolders(inside)) for inside in outer.values()]
    if len(inner) < 2 or len(shared := sorted(set.intersection(*inner))) < 2:
        return
    if _is_series(outer) and not _is_series(shared):
        catalogue.doubts[domain] = (
            f"In '{domain}', the classes may be {some(outer, 4)}, or the folders in each, {some(shared, 4)}. Arrange "
            "the images as DOMAIN/CLASS/IMAGE or DOMAIN/{train,test}/CLASS/IMAGE, or label them in metadata.csv. "
            "If neither are classes, add --unlabelled DOMAIN."
        )
    elif all(names == inner[0] for names in inner):
        catalogue.notes.append(
            f"{domain}: each class folder holds the same folders, {some(shared)}, which belong to it."
        )


def _is_series(names: Iterable[str]) -> bool:
    words = {match and match[1].lower() for match in map(_NUMBERED.fullmatch, names)}
    return len(words) == 1 and None not in words
