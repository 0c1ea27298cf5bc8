"""What the name of a folder, a list or a table says about its domain and split."""

import re
from collections import Counter
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from ltc_scale.text import name_key

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "crossval", "eval", "evaluation", "dev", "holdout"], "val"),
    **dict.fromkeys(["all", "full", "trainval"], "all"),
    **dict.fromkeys(["unlabelled", "unlabeled"], "unlabelled"),
}
"""'all' stands for 'train' where a domain has no such split. 'unlabelled' joins 'train'."""
SPLIT_NAMES |= {word + ending: split for word, split in SPLIT_NAMES.items() for ending in ("set", "data")}
IMAGE_FOLDERS = {"images", "image", "imgs", "img", "data"}
LIST_FOLDERS = {"txt", "list", "lists", "imagelist", "imagelists", "splits"}
_OF_NO_DOMAIN = {"", "all", "labels", "filelist", "metadata", "annotations", "shard", "shards", "part", "default"}
_OF_NO_DOMAIN |= IMAGE_FOLDERS | LIST_FOLDERS


def _words(*splits: str) -> str:
    return "|".join(word for word, split in SPLIT_NAMES.items() if split in splits)


_SPLIT_WITHIN = re.compile(rf"(.*)(?<![^\W_])({_words('train', 'test', 'val')})(?![^\W\d_])(.*)", re.I | re.S)
_ALL_AT_END = re.compile(rf"(.*)(?<![^\W_])({_words('all')})()", re.I | re.S)


class Name(NamedTuple):
    """`sketch_train_kfold` is the stem `sketch`, the split `train` and the variant `kfold`."""

    stem: str | None
    """None if it names no domain, as `labels` does not."""
    split: str | None
    variant: str = ""


def parse_name(name: str) -> Name:
    stem, split, variant = name, None, ""
    if match := _SPLIT_WITHIN.fullmatch(name) or _ALL_AT_END.fullmatch(name):
        stem, split, variant = match[1].rstrip(" _.-"), SPLIT_NAMES.get(match[2].lower()), match[3].strip(" _.-")
        if not stem and variant[:1].isalpha():
            stem, variant = variant, ""
    return Name(None if names_no_domain(stem) else stem, split, variant)


def split_named(name: str) -> str | None:
    """The split, if that is all that the name says."""
    return SPLIT_NAMES.get(name.lower())


def paired_folders(folders: Collection[str]) -> dict[str, tuple[str, str]]:
    """The domain and split of those that go together, as `lab_train` and `lab_test` do."""
    names = {folder: name for folder in folders if (name := parse_name(folder)).split and not name.variant}
    stems = Counter(name.stem for name in names.values())
    return {
        folder: (stem, split)
        for folder, (stem, split, _) in names.items()
        if stem and split and stems[stem] > 1 and stem not in folders
    }


def names_no_domain(name: str) -> bool:
    return loose_key(name) in _OF_NO_DOMAIN


def loose_key(name: str) -> str:
    """Equal for `Real World`, `real_world` and `RealWorld`."""
    return name_key(name).replace(" ", "").replace("-", "")


def shared_folders(paths: Collection[str]) -> list[str]:
    """Those that all the paths start with."""
    first, last = (path.split("/")[:-1] for path in (min(paths, default=""), max(paths, default="")))
    return [folder for folder, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))]
