"""Reading files under a size limit, and writing them atomically."""

import contextlib
import gzip
import os
import re
import secrets
import zlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from os import PathLike
from pathlib import Path

from jaxtrust.core._errors import InputError

_DEFAULT_LIMIT = "1G"
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_CHUNK = 2**22
_limit: ContextVar[int | None] = ContextVar("size_limit", default=None)
_unfinished: set[Path] = set()


@contextlib.contextmanager
def size_limit(max_size: int | str | None) -> Iterator[None]:
    """Sets, for this scope, the most that a file may unpack to or declare. None keeps it."""
    token = _limit.set(_limit.get() if max_size is None else parse_size(max_size, "`max_size`"))
    try:
        yield
    finally:
        _limit.reset(token)


def check_size(num_bytes: int, what: str) -> None:
    """Refuses `what` if it needs more than the size limit. Call it before allocating."""
    variable = "JAXTRUST_MAX_SIZE"
    limit = _limit.get() or parse_size(os.environ.get(variable, _DEFAULT_LIMIT), variable)
    if num_bytes > limit:
        raise InputError(
            f"{what} needs at least {_show_size(num_bytes)}, over the size limit of "
            f"{_show_size(limit)}. If you trust it, raise the limit with --max-size or {variable}."
        )


def read_bytes(path: str | PathLike[str]) -> bytes:
    """Gives a file's content, unpacked if it is gzipped, within the size limit."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            found = "a folder" if path.is_dir() else "not a regular file"
            raise InputError(f"{path} is {found}. Name a file.")
        check_size(path.stat().st_size, str(path))
        with path.open("rb") as file:
            packed = file.read(2) == b"\x1f\x8b"
        return _unpack(path) if packed else path.read_bytes()
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}). Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def check_writable(path: str | PathLike[str], inputs: Iterable[Path] = ()) -> None:
    """Refuses an output path before a long job, rather than after it."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder. Add a file name.")
    if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is an input of this job and would be lost. Write somewhere else.")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot write {path}: {nearest} is not a writable folder.")


def write_atomically(path: str | PathLike[str], content: str | bytes) -> Path:
    """Writes a file so that readers see the old content or the new, never a part."""
    path = Path(path)
    target = path.resolve()
    draft = target.with_name(f".jaxtrust-{secrets.token_hex(6)}.tmp")
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    _unfinished.add(draft)
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a device or a pipe must not be replaced
            return path
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        _discard(draft)
    return path


def discard_unfinished_writes() -> None:
    """Removes the drafts of writes still under way, for a process that is about to end at once."""
    for draft in list(_unfinished):
        _discard(draft)


def _discard(draft: Path) -> None:
    with contextlib.suppress(OSError):
        draft.unlink()
    _unfinished.discard(draft)


def _unpack(path: Path) -> bytes:
    # Measure first and keep nothing, so that a bomb is refused without ever being held.
    with gzip.open(path) as file:
        size = 0
        while chunk := file.read(_CHUNK):
            size += len(chunk)
            check_size(size, f"{path}, unpacked,")
        file.seek(0)
        return file.read(size)


def parse_size(size: int | str, name: str) -> int:
    """Gives the bytes of a number, or of a text such as `"4G"`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmgt]?)(?:i?b)?", str(size).strip().lower())
    num_bytes = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if num_bytes < 1:
        raise InputError(f"{name} must be a size such as 500M or 4G, got {size!r}.")
    return num_bytes


def _show_size(num_bytes: int) -> str:
    prefix = max((unit for unit in _UNITS if _UNITS[unit] <= num_bytes), key=_UNITS.__getitem__)
    amount = min(num_bytes, 2**200) / _UNITS[prefix]
    return f"{amount:.4g} {prefix.upper()}iB" if prefix else f"{num_bytes} bytes"
