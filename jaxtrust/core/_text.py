"""Text in whatever encoding an editor or a spreadsheet saved it."""

import codecs
from os import PathLike

from jaxtrust.core._files import read_bytes

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_text(path: str | PathLike[str]) -> str:
    """Gives a text file's content."""
    return decode_text(read_bytes(path))


def decode_text(content: bytes) -> str:
    """Does as `read_text` for content that has been read."""
    return content.decode(unicode_encoding(content) or narrow_encoding(content), "replace")


def unicode_encoding(content: bytes) -> str | None:
    """Gives the encoding that a byte order mark or the zeros of UTF-16 show, if there are any."""
    for start, encoding in _BYTE_ORDER_MARKS.items():
        if content.startswith(start):
            return encoding
    head = content[:4096]
    for zeros, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if 0.9 * len(zeros) < zeros.count(0) == head.count(0):
            return encoding
    return None


def narrow_encoding(content: bytes) -> str:
    """Gives that of any other text."""
    try:
        return "ascii" if content.isascii() else content.decode() and "utf-8"
    except UnicodeDecodeError:
        return "cp1252"
