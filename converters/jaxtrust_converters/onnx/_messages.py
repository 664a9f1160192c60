"""Text from a model file, made fit for a one-line message."""

from collections.abc import Iterable

_MOST_LISTED = 8


def plain(text: object, limit: int = 240) -> str:
    """Gives `text` on one line of bounded length, with control characters escaped."""
    whole = text.decode(errors="backslashreplace") if isinstance(text, bytes) else str(text)
    short = whole if len(whole) <= limit else f"{whole[: limit // 2]}...{whole[-limit // 2 :]}"
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in short)


def quoted(name: object) -> str:
    """Gives a name from the file in quotes."""
    return f"'{plain(name, 80)}'"


def listed(items: Iterable[str]) -> str:
    """Joins the first few items, and counts the rest."""
    every = list(items)
    more = f" and {len(every) - _MOST_LISTED} more" if len(every) > _MOST_LISTED else ""
    return ", ".join(every[:_MOST_LISTED]) + more
