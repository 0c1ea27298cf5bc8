"""Where a recipe's files come from: a folder at hand, earlier downloads, or the network."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ltc_scale.data.images import list_folder
from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.catalogue import some
from ltc_scale.data.sharding.download import download, md5_of
from ltc_scale.data.sharding.output import DOWNLOADS, claimed
from ltc_scale.data.sharding.progress import Progress
from ltc_scale.data.sharding.recipe import Published
from ltc_scale.errors import UserError

SEARCH_DEPTH = 3


@dataclass
class Supply:
    at_hand: Path | None
    out: Path
    overwrite: bool
    progress: Progress
    notes: list[str]

    def find(self, name: str) -> Iterator[Path]:
        """The files and folders at hand that have this name, the least nested first."""
        return (folder / name for folder in self._folders if (folder / name).exists())

    def obtain(self, base_url: str, wanted: list[Published]) -> dict[str, Path]:
        """The files by name. With a folder at hand, nothing is downloaded."""
        downloads = self.out / DOWNLOADS
        given = {file.name: path for file in wanted if (path := next(self.find(file.name), None))}
        paths = {file.name: given.get(file.name, downloads / file.name) for file in wanted}
        if missing := [file for file in wanted if not paths[file.name].exists()]:
            self._download(base_url, missing)
        self._compare([(given[file.name], file.md5) for file in wanted if file.name in given])
        if downloads.exists():
            self.notes.append(f"Training does not need {downloads}: delete it to free the space.")
        return paths

    @cached_property
    def _folders(self) -> list[Path]:
        if not self.at_hand or not self.at_hand.is_dir():
            return []
        folders = level = [self.at_hand]
        for _ in range(SEARCH_DEPTH - 1):
            level = [folder / name for folder in level for name, is_folder in list_folder(folder) if is_folder]
            folders = folders + level
        return folders

    def _download(self, base_url: str, files: list[Published]) -> None:
        if self.at_hand:
            addresses = "".join(f"\n  {base_url}{file.path}" for file in files)
            raise UserError(
                f"{self.at_hand} lacks {some([file.name for file in files])}. Put them there, "
                f"or leave out --from to download everything. They are published at:{addresses}"
            )
        if (self.out / Manifest.FILE).exists() and not self.overwrite:
            raise UserError(f"{self.out} already holds finished shards. To download and shard again, add --overwrite.")
        with claimed(self.out):
            (self.out / DOWNLOADS).mkdir(exist_ok=True)
            for file in files:
                download(base_url + file.path, self.out / DOWNLOADS / file.name, file.md5, self.progress)

    def _compare(self, files: list[tuple[Path, str]]) -> None:
        """A repacked zip or an edited list is the user's choice, so it earns a note and not an error."""
        if not files:
            return
        altered = []
        with self.progress.bar("Verifying", sum(path.stat().st_size for path, _ in files), unit="B") as bar:
            for path, md5 in files:
                if md5_of(path) != md5:
                    altered.append(path.name)
                bar.update(path.stat().st_size)
        if altered:
            self.notes.append(f"Not the published files, so results may not compare with others': {some(altered)}.")
