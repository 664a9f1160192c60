"""Which networks the package `sparse` is tried on. Asking must not import numba."""

import numpy as np

from jaxtrust.core import num_cores
from jaxtrust.models import Network

_BYTES_A_TERM = 24
"""In the layers, and in the arrays that they are built from."""

_BYTES_A_NEURON = 400
"""For each thread, if a tenth of the neurons is loose."""

_LEAST_BYTES = 2**23
"""For a few batches of domains."""

MOST_TERMS = 2**24
"""Every pass reads them from memory, where a convolution's own form reads one kernel."""


def suits_unrolling(model: Network, memory: int = 2**30) -> bool:
    """Whether the network is in float32, and small enough. Its ops may still rule it out."""
    graph = model.graph
    sizes = (node.size for node, used in zip(graph.nodes, graph.computed, strict=True) if used)
    needed = _BYTES_A_TERM * graph.multiply_adds + _BYTES_A_NEURON * num_cores() * sum(sizes) // 3
    fits = graph.multiply_adds <= MOST_TERMS and _LEAST_BYTES + needed <= memory
    return fits and model.dtype == np.float32


def is_tiny(model: Network) -> bool:
    """Whether it is so small that loading numba's kernels would take longer than the work."""
    graph = model.graph
    return graph.multiply_adds < 2**14 and not any(node.op == "conv" for node in graph.nodes)
