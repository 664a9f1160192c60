"""How this package's kernels are compiled. They allocate nothing."""

from pathlib import Path

from jaxtrust.bounds.sparse._vectors import LANES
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

# Machines with different lanes share one cache if numba is told to compile for a generic CPU.
entry = entry_maker((Path(__file__).with_name(f"{name}.py") for name in _COMPILED), f"_{LANES}")

__all__ = ["entry", "inlined", "kernel"]
