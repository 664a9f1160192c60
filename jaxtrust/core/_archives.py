"""Zip archives in memory, opened only if all that they declare fits the size limit."""

import contextlib
import io
import zipfile
import zlib
from collections.abc import Iterator

from jaxtrust.core._errors import InputError
from jaxtrust.core._files import check_size

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError)


def archive_names(content: bytes) -> list[str]:
    """Lists the members of a zip archive; nothing if `content` is not a whole one."""
    if content.startswith(b"PK"):
        with (
            contextlib.suppress(*_DAMAGE, ValueError),
            zipfile.ZipFile(io.BytesIO(content)) as file,
        ):
            return file.namelist()
    return []


@contextlib.contextmanager
def open_archive(content: bytes, name: str) -> Iterator[zipfile.ZipFile]:
    """Opens the archive `name`. A member never unpacks to more than it declares."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(sum(info.file_size for info in archive.infolist()), f"{name}, unpacked,")
            yield archive
    except _DAMAGE as error:
        raise InputError(f"{name} is a damaged archive ({error}). Copy it again.") from None
