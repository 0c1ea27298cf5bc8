"""From the paths in a list or table to files on this machine, where they may lie elsewhere or be spelt otherwise."""

import os
import unicodedata
from itertools import accumulate
from pathlib import Path

from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import IMAGE_FOLDERS, loose_key, parse_name, shared_folders
from ltc_scale.errors import UserError
from ltc_scale.images.finding import IMAGE_SUFFIXES, MAX_FOLDER_DEPTH, Spellings, list_folder

PROBED_PATHS = 50


def probes(paths: list[str]) -> list[str]:
    """A few paths from all over a list."""
    return paths[:: 1 + len(paths) // PROBED_PATHS]


def on_disk(
    paths: list[str],
    listed_in: Path,
    starts: list[Path],
    domain: str | None,
    notes: list[str],
    split: str | None = None,
) -> list[DiskFile]:
    """The files, under whichever of `starts`, or of their folders, holds most, with as little cut off as may be."""
    finder, sample = _Finder(), probes(paths)
    own = [finder.spellings.as_stored(start / domain) for start in starts[:1] if domain]
    shared = shared_folders(paths)[:MAX_FOLDER_DEPTH]
    for prefix in accumulate((f"{folder}/" for folder in shared), initial=""):
        kept = [path.removeprefix(prefix) for path in sample]
        # Domains often have the same file names, so with its name cut off a path is sought in its own folder alone.
        cuts_domain = domain and loose_key(domain) in map(loose_key, prefix.split("/"))
        near = own if cuts_domain and loose_key(starts[0].resolve().name) != loose_key(str(domain)) else [*starts, *own]
        enough = len(kept) // 2 + 1
        folder = finder.best(near, kept, enough if prefix else 1)
        if folder := folder or finder.best(_inside(near, kept[0], domain), kept, enough, alone=True):
            notes += [f"Paths that start with '{prefix}' were found in {folder}."] if prefix else []
            return [DiskFile(folder, finder.as_stored(folder, path.removeprefix(prefix))) for path in paths]
    if folder := finder.best(_of_split([*starts, *own], domain, split), sample, len(sample) // 2 + 1, alone=True):
        # File names repeat from split to split, so the stored path keeps the folder, unless it must tell the domain.
        start, lead = (folder.parent, f"{folder.name}/") if domain else (folder, "")
        return [DiskFile(start, finder.as_stored(start, lead + path)) for path in paths]
    raise _not_found(paths[0], listed_in, starts[0], shared)


def _subfolders(starts: list[Path]) -> list[Path]:
    present = [start for start in dict.fromkeys(starts) if _exists(start, "") and start.is_dir()]
    return [start / name for start in present for name, is_folder in list_folder(start) if is_folder]


def _of_split(starts: list[Path], domain: str | None, split: str | None) -> list[Path]:
    """Such as `train`, `lab_train` and `train/lab`."""
    names = {folder: parse_name(folder.name) for folder in _subfolders(starts)} if split else {}
    own = ("", loose_key(domain or ""))
    folders = [folder for folder, name in names.items() if name.split == split and loose_key(name.stem or "") in own]
    return [*folders, *(folder / domain for folder in folders if domain)]


def _inside(starts: list[Path], path: str, domain: str | None) -> list[Path]:
    """The folders one level down in which `path` cannot be taken for another domain's."""
    first, has_folder, _ = path.partition("/")
    tells_domain = has_folder and (domain is None or loose_key(first) == loose_key(domain))
    return [folder for folder in _subfolders(starts) if tells_domain or loose_key(folder.name) in IMAGE_FOLDERS]


def _not_found(path: str, listed_in: Path, start: Path, shared: list[str]) -> UserError:
    fault = f"The images in {listed_in} cannot be found: there is no {start / path}, for one."
    for suffix in sorted(IMAGE_SUFFIXES):
        if _exists(start, path + suffix):
            return UserError(f"{fault} There is {path + suffix}: add the suffix to each path.")
    example = "/".join(path.split("/")[max(len(shared) - 1, 0) :])
    return UserError(f"{fault} Correct the paths, or give the folder that holds {example} as --from DIR.")


class _Finder:
    def __init__(self) -> None:
        self.spellings = Spellings(loose_key)
        self.folders: dict[tuple[Path, str], str] = {}

    def best(self, starts: list[Path], paths: list[str], enough: int, *, alone: bool = False) -> Path | None:
        """The first that holds the most. With `alone`, a tie is no answer."""
        found = {start: sum(_exists(start, self.as_stored(start, path)) for path in paths) for start in starts}
        most = max([enough, *found.values()])
        best = [start for start, count in found.items() if count == most]
        return best[0] if len(best) == 1 or (best and not alone) else None

    def as_stored(self, start: Path, path: str) -> str:
        inside, slash, name = path.rpartition("/")
        if not path.isascii() and _exists(start, path):
            return path
        if (start, inside) not in self.folders:
            stored = self.spellings.as_stored(start / inside)
            parts = stored.parts[0 if Path(inside).is_absolute() else len(start.parts) :]
            self.folders[start, inside] = inside if stored == start / inside else str(Path(*parts))
        path = self.folders[start, inside] + slash + name
        if path.isascii():
            return path
        # macOS stores accents apart from their letters, and keyboards type them joined.
        forms = (self.folders[start, inside] + slash + unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        return next((form for form in (path, *forms) if _exists(start, form)), path)


def _exists(folder: Path, path: str) -> bool:
    try:
        return os.access(folder / path, os.F_OK)
    except UnicodeEncodeError:
        raise UserError(f"This locale cannot spell {str(folder / path)!a}. Set PYTHONUTF8=1 and run again.") from None
