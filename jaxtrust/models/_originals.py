"""Remembers how to run the file that a network came from, for replaying counterexamples.

This is kept beside the network, since all that is in one must be an array or comparable.
"""

import weakref
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxtrust.models._network import Network

Outputs = Float[np.ndarray, "rows outputs"]
RunFn = Callable[[np.ndarray], list[Outputs]]

_ORIGINALS: "weakref.WeakKeyDictionary[Network, RunFn]" = weakref.WeakKeyDictionary()


def remember_original(network: Network, run_fn: RunFn) -> None:
    """Records `run_fn`, which gives a batch's outputs, and then its logits if they differ."""
    _ORIGINALS[network] = run_fn


def original_outputs(
    network: Network, x: Float[np.ndarray, " rows *shape"], *, logits: bool
) -> Outputs:
    """Gives the outputs or logits by the file's own runtime if it is known, else by the network."""
    is_head = logits and network.graph.logits < len(network.graph.nodes) - 1
    found = _ORIGINALS[network](x) if network in _ORIGINALS else []
    if len(found) > is_head:
        return found[is_head]
    return np.asarray(network.logits(x) if logits else network(x)).reshape(len(x), -1)
