"""Downloads that go on after a break, and that get their name only once verified."""

import hashlib
import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from ssl import SSLError
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from ltc_scale.data.sharding.progress import Progress
from ltc_scale.errors import UserError

CHUNK_BYTES = 2**20
STALL_SECONDS = 30
RETRY_PAUSES = (1, 4)
"""Seconds before each new try. The count starts again whenever a try gets further than any before."""
_BY_OTHER_MEANS = "get the file elsewhere, put it in a folder, and add --from DIR"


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
