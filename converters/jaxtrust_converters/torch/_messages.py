"""The wording of refusals, each of which is one line."""

from collections.abc import Iterable
from typing import NamedTuple

from jaxtrust.core import UnsupportedError

_MOST_PLACES = 3


class Gap(NamedTuple):
    """An op that cannot be converted: its name, the module that calls it, and in what case."""

    op: str
    where: str
    case: str = ""


def refusal(gaps: Iterable[Gap]) -> UnsupportedError:
    """Gives the error that names every op of `gaps`."""
    places: dict[str, dict[str, None]] = {}
    for op, where, case in gaps:
        label = f"{plain(op, 60)} {case}".strip()
        places.setdefault(label, {})[module_name(where)] = None
    listing = "; ".join(f"{label} (in {some(list(found))})" for label, found in places.items())
    return UnsupportedError(
        f"The PyTorch model uses ops that jaxtrust cannot convert: {listing}. Rewrite these with "
        "the ops in docs/pytorch.md, or convert the part of the model that is free of them."
    )


def torchscript_refusal(subject: str) -> UnsupportedError:
    """Gives the error for a scripted or traced model, which `torch.export` does not take."""
    return UnsupportedError(
        f"{subject} is TorchScript, which jaxtrust does not read. Give the module that it was "
        "made from, or a .pt2 or ONNX export of that."
    )


def module_name(where: str) -> str:
    """Names the module at a path."""
    return repr(plain(where, 80)) if where else "forward"


def some(names: list[str]) -> str:
    """Lists the first few of `names`, and counts the rest."""
    rest = len(names) - _MOST_PLACES
    return ", ".join(names[:_MOST_PLACES]) + (f" and {rest} more" if rest > 0 else "")


def cause(error: BaseException) -> str:
    """Gives the kind of an error from PyTorch or the user's code, and its first line."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {plain(first_line, 200)}"


def plain(text: str, limit: int) -> str:
    """Gives text from a file or a traceback as one short, printable line."""
    line = "".join(char if char.isprintable() else "?" for char in " ".join(text.split()))
    return line if len(line) <= limit else line[:limit] + "..."
