"""How this package's kernels are compiled. They allocate nothing."""

from pathlib import Path

from jaxtrust.core.native import entry_maker, inlined, kernel

_COMPILED = (
    "_vectors",
    "_records",
    "_lines",
    "_products",
    "_lanes",
    "_passes",
    "_gradients",
    "_packing",
)

entry = entry_maker(Path(__file__).with_name(f"{name}.py") for name in _COMPILED)

__all__ = ["entry", "inlined", "kernel"]
