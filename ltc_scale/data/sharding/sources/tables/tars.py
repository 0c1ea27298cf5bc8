"""WebDataset tars: KEY.jpg, with its label and perhaps its domain and split in KEY.cls, KEY.domain or KEY.json."""

import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path

from ltc_scale.data.sharding.files import MAX_FILE_BYTES, Stretch
from ltc_scale.data.sharding.sources.tables.columns import MAYBE_SPLITS, NotATableError, cells_by_column
from ltc_scale.data.sharding.sources.tables.json_lines import MAX_RECORD, json_object
from ltc_scale.data.sharding.sources.tables.scratch import Scratch
from ltc_scale.errors import UserError
from ltc_scale.images.finding import has_image_suffix, is_junk

TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
PLAIN_ARCHIVE_AFTER = 200
"""So many images in several folders, with nothing that labels them, are no WebDataset."""
_COLUMNS = ("domain", "label", "split", *MAYBE_SPLITS)

Members = dict[str, Stretch | dict]
"""By name: where an image lies, or the cells that another member gives."""


def tar_rows(file: Path, shown_as: str, scratch: Scratch) -> Iterator[tuple[int, dict]]:
    try:
        members = _members(file, shown_as, scratch)
    except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError):
        raise UserError(
            f"{file} is cut off or is not a tar. Fetch it again, or unpack it and give the folder."
        ) from None
    from webdataset.tariterators import group_by_keys  # Late, as it loads torch.

    # Sorted, as `tar` itself does not keep a sample's members together.
    parts = ({"fname": name, "data": members[name], "__url__": shown_as} for name in sorted(members))
    for number, sample in enumerate(group_by_keys(parts, lcase=False), 1):
        cells: dict = {}
        for suffix in sorted(sample, key=lambda suffix: suffix != "json"):
            cells |= sample[suffix] if isinstance(sample[suffix], dict) else {}
        images = [suffix for suffix, part in sample.items() if isinstance(part, Stretch)]
        images = [suffix for suffix in images if "." not in suffix] or images  # KEY.jpg, and not KEY.mask.png.
        if len(images) > 1:
            raise UserError(
                f"In {file}, the sample {sample['__key__']} has several images: {', '.join(images)}. "
                "A key ends at its first dot: give each image a key of its own."
            )
        if images or "label" in cells:
            image = sample[images[0]] if images else Stretch(file, -number, 0, f"{shown_as}/{sample['__key__']}")
            yield number, cells | {"path": image.path, "file": image}


def _members(file: Path, shown_as: str, scratch: Scratch) -> Members:
    members: Members = {}
    with tarfile.open(file) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            *folders, name = (path := member.name.removeprefix("./")).split("/")
            if not (member.isfile() or member.islnk()) or any(map(is_junk, [*folders, name])):
                continue
            if member.islnk():
                found = members.get(member.linkname.removeprefix("./"))
            elif has_image_suffix(name):
                found = _image(file, archive, member, f"{shown_as}/{path}", scratch)
            else:
                found = _cells(file, archive, member, name.partition(".")[2].lower().removesuffix(".txt"))
            if found and members.setdefault(path, found) is not found:
                raise UserError(f"{file} holds {path} twice. Give each sample a key of its own.")
            if len(members) == PLAIN_ARCHIVE_AFTER:
                _refuse_plain_archive(file, members)
        _refuse_unread_rest(archive)
    _refuse_plain_archive(file, members)
    return members


def _image(file: Path, archive: tarfile.TarFile, member: tarfile.TarInfo, path: str, scratch: Scratch) -> Stretch:
    is_compressed = not isinstance(archive.fileobj, io.BufferedReader)
    if is_compressed and member.size <= MAX_FILE_BYTES:
        return scratch.keep(_content(archive, member), path)
    return Stretch(file, member.offset_data, member.size, path)


def _cells(file: Path, archive: tarfile.TarFile, member: tarfile.TarInfo, suffix: str) -> dict:
    column = next(iter(cells_by_column(file, {suffix: None}, _COLUMNS)), None)
    if not column and suffix != "json":
        return {}
    if member.size > MAX_RECORD:
        raise UserError(f"In {file}, {member.name} is over the limit of 1 MiB. Keep only the label and domain in it.")
    content = _content(archive, member)
    if column:
        return {column: content.decode(errors="surrogateescape")}
    is_object = content.lstrip().startswith(b"{")
    return cells_by_column(file, json_object(content, f"In {file}, {member.name}"), _COLUMNS) if is_object else {}


def _content(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    opened = archive.extractfile(member)
    assert opened
    return opened.read()


def _refuse_plain_archive(file: Path, members: Members) -> None:
    folders = {name.rpartition("/")[0] for name, part in members.items() if isinstance(part, Stretch)}
    if len(folders) > 1 and all(isinstance(part, Stretch) for part in members.values()):
        raise NotATableError(f"{file} is an archive of folders, and no WebDataset. Unpack it and give the folder.")


def _refuse_unread_rest(archive: tarfile.TarFile) -> None:
    """tarfile takes a missing or damaged header for the end. A true end is a block of zeros, and only zeros follow."""
    stream = archive.fileobj
    has_end = stream.tell() == archive.offset + tarfile.BLOCKSIZE
    if not has_end or any(chunk.strip(b"\0") for chunk in iter(lambda: stream.read(MAX_RECORD), b"")):
        raise tarfile.ReadError
