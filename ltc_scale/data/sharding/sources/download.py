"""Where a recipe's files come from: a folder at hand, or downloads that resume and are named only once verified."""

import hashlib
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from ltc_scale.data.manifest import Manifest
from ltc_scale.data.sharding.output import DOWNLOADS, claimed
from ltc_scale.data.sharding.sources.recipe import Published
from ltc_scale.errors import UserError
from ltc_scale.images.finding import list_folder
from ltc_scale.progress import Progress
from ltc_scale.text import some

SEARCH_DEPTH = 3
CHUNK_BYTES = 2**20
STALL_SECONDS = 30
RETRY_PAUSES = (1, 4)
"""Seconds before each new try. The count starts again whenever a try gets further than any before."""
_BY_OTHER_MEANS = "get the file elsewhere, put it in a folder, and add --from DIR"


@dataclass
class RecipeInputs:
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


def download(url: str, target: Path, md5: str, progress: Progress) -> None:
    partial = target.with_name(f"{target.name}.partial")
    partial.touch()
    failures, furthest = 0, partial.stat().st_size
    while fault := _try_the_rest(url, partial, progress):
        if partial.stat().st_size > furthest:
            failures, furthest = 0, partial.stat().st_size
        if failures == len(RETRY_PAUSES):
            raise UserError(
                f"Cannot download {url}: {fault}. The same command goes on from where it stopped. "
                f"If the link is dead, {_BY_OTHER_MEANS}."
            )
        time.sleep(RETRY_PAUSES[failures])
        failures += 1
    if (found := md5_of(partial)) != md5:
        rejected = partial.replace(partial.with_suffix(".rejected"))
        raise UserError(
            f"{url} did not give the published file: its MD5 is {found}, not {md5}. It is set aside as {rejected}. "
            f"The same command downloads it afresh; or {_BY_OTHER_MEANS}."
        )
    partial.replace(target)


def md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _try_the_rest(url: str, partial: Path, progress: Progress) -> str | None:
    """Returns what went wrong, if another try might get past it."""
    have = partial.stat().st_size
    try:
        with urlopen(Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=STALL_SECONDS) as reply:
            have = have if reply.status == HTTPStatus.PARTIAL_CONTENT else 0
            total = None if reply.length is None else have + reply.length
            bar = progress.bar(partial.stem, total, done=have, unit="B")
            with bar, partial.open("ab" if have else "wb") as file:
                while chunk := reply.read1(CHUNK_BYTES):
                    bar.update(file.write(chunk))
                return "the connection closed early" if total and file.tell() < total else None
    except HTTPError as error:
        if error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return None  # There is no rest.
        answer = f"the server answers {error.code} {error.reason}"
        if error.code >= 500 or error.code == HTTPStatus.TOO_MANY_REQUESTS:
            return answer
        raise UserError(f"The link {url} is dead: {answer}. To go on, {_BY_OTHER_MEANS}.") from None
    except URLError as error:
        return str(error.reason)
    except (HTTPException, ConnectionError, TimeoutError, SSLError) as error:
        return str(error)
