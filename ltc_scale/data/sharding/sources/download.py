"""Where a recipe's files come from: a folder at hand, or downloads that resume and are named only once verified."""

import hashlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from ssl import SSLError
from typing import BinaryIO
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
"""Seconds before each new try. A try that gets further needs no pause, and starts the count again."""
_BY_OTHER_MEANS = "get the file elsewhere, put it in a folder, and add --from DIR"
_ENDED_EARLY = "the connection closed early"
_PASSING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_EARLY, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass
class RecipeInputs:
    at_hand: Path | None
    out: Path
    overwrite: bool
    progress: Progress
    notes: list[str]

    def find(self, name: str) -> Iterator[Path]:
        """The files and folders at hand that have this name, the least nested first."""
        return (folder / name for folder in self.folders if (folder / name).exists())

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
    def folders(self) -> list[Path]:
        """Those at hand, the least nested first."""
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
    while fault := _try_the_rest(url, partial, md5, progress):
        if partial.stat().st_size > furthest:
            failures, furthest = 0, partial.stat().st_size
            continue
        if failures == len(RETRY_PAUSES):
            raise UserError(
                f"Cannot download {url}: {fault}. The same command goes on from where it stopped. "
                f"If the link is dead, {_BY_OTHER_MEANS}."
            )
        time.sleep(RETRY_PAUSES[failures])
        failures += 1
    partial.replace(target)


def md5_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()


def _try_the_rest(url: str, partial: Path, md5: str, progress: Progress) -> str | None:
    """None once the file is whole and right. Otherwise what went wrong, if another try might get past it."""
    have = partial.stat().st_size
    try:
        with urlopen(Request(url, headers={"Range": f"bytes={have}-"} if have else {}), timeout=STALL_SECONDS) as reply:
            if reply.headers.get_content_type() == "text/html":
                return "the server answers with a web page"
            span = re.fullmatch(r"bytes (\d+)-\d+/(?:(\d+)|\*)", reply.headers.get("Content-Range", ""))
            start = int(span[1]) if span else have * (reply.status == HTTPStatus.PARTIAL_CONTENT)
            size = int(span[2]) if span and span[2] else None
            end = None if reply.length is None else start + reply.length
            with partial.open("r+b") as file:
                if start > have or not _repeats(reply, file, start, have):
                    return f"the reply does not continue {partial}. If that lasts, delete that file"
                with progress.bar(partial.stem, size or end, done=have, unit="B") as bar:
                    while chunk := reply.read1(CHUNK_BYTES):
                        bar.update(file.write(chunk))
                if file.tell() < (size or end or 0):
                    return _ENDED_EARLY
        # A proxy may cut a reply and correct its length, so only the server's word or a second try proves the end.
        is_whole = size is not None or end == have
    except HTTPError as error:
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return _passing_fault(url, error)
        is_whole = True
    except URLError as error:
        return str(error.reason)
    except (HTTPException, ConnectionError, TimeoutError, SSLError) as error:
        return str(error)
    if (found := md5_of(partial)) == md5:
        return None
    if not is_whole:
        return _ENDED_EARLY
    rejected = partial.replace(partial.with_suffix(".rejected"))
    raise UserError(
        f"{url} did not give the published file: its MD5 is {found}, not {md5}. It is set aside as {rejected}. "
        f"The same command downloads it afresh; or {_BY_OTHER_MEANS}."
    )


def _repeats(reply: HTTPResponse, file: BinaryIO, start: int, have: int) -> bool:
    """Read past what is here already. A server that starts over sends the same bytes, and an error page does not."""
    file.seek(start)
    while file.tell() < have:
        if not (chunk := reply.read1(min(CHUNK_BYTES, have - file.tell()))):
            raise ConnectionError(_ENDED_EARLY)
        if chunk != file.read(len(chunk)):
            return False
    return True


def _passing_fault(url: str, error: HTTPError) -> str:
    answer = f"the server answers {error.code} {error.reason}"
    if error.code == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        raise UserError(
            f"Cannot download {url}: your proxy answers {error.code}, and wants a login. Put it in http_proxy and "
            "https_proxy, as http://USER:PASSWORD@HOST:PORT. The same command then goes on from where it stopped."
        ) from None
    if error.code < 500 and error.code not in _PASSING:
        raise UserError(f"The link {url} is dead: {answer}. To go on, {_BY_OTHER_MEANS}.") from None
    return answer
