"""The names of all files under a folder, from one walk."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ltc_scale.data.sharding.files import DiskFile
from ltc_scale.data.sharding.names import IMAGE_FOLDERS, split_named
from ltc_scale.data.sharding.output import are_shard_files
from ltc_scale.images.finding import has_image_suffix, is_candidate, walk

Folders = tuple[str, ...]


@dataclass
class Tree:
    root: Path
    files: dict[Folders, list[str]]
    """By the folders that lead to them."""

    @classmethod
    def of(cls, root: Path) -> "Tree":
        """Without shards, as OUT may lie in SOURCE."""
        files: dict[Folders, list[str]] = {}
        for folder, name in walk(root):
            files.setdefault(folder, []).append(name)
        shards = [folders for folders, names in files.items() if are_shard_files(names)]
        return cls(root, {at: names for at, names in files.items() if not any(at[: len(s)] == s for s in shards)})

    def inside(self, top: str) -> "Tree":
        return Tree(self.root / top, {at[1:]: names for at, names in self.files.items() if at[:1] == (top,)})

    @cached_property
    def tops(self) -> list[str]:
        return sorted({folders[0] for folders in self.files if folders})

    @cached_property
    def image_counts(self) -> Counter[str]:
        """By top folder, going by suffixes."""
        return Counter(at[0] for at, names in self.files.items() if at for name in names if has_image_suffix(name))

    @cached_property
    def with_class_folders(self) -> set[str]:
        """The top folders that would be labelled domains as they are."""
        return {
            folders[0]
            for folders, names in self.files.items()
            if any(not split_named(name) and name.lower() not in IMAGE_FOLDERS for name in folders[1:])
            and any(map(has_image_suffix, names))
        }

    def images(self, tops: Collection[str] | None = None, *, by_suffix: bool = False) -> Iterator[DiskFile]:
        """In these top folders, or everywhere. Unless `by_suffix`, files of other names are opened to tell."""
        for folders, names in self.files.items():
            if tops is None or (folders and folders[0] in tops):
                folder, start = self.root.joinpath(*folders), "".join(f"{name}/" for name in folders)
                for name in names:
                    if has_image_suffix(name) or (not by_suffix and is_candidate(folder / name)):
                        yield DiskFile(self.root, start + name)
