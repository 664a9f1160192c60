"""Chooses the form in which the bounds of a batch are worked out."""

from typing import TYPE_CHECKING

from jaxtrust.bounds._batch import Bounder
from jaxtrust.bounds._rules import check_supported
from jaxtrust.bounds._unrollable import is_tiny, suits_unrolling
from jaxtrust.core import on_accelerator
from jaxtrust.models import Network

if TYPE_CHECKING:
    from jaxtrust.bounds.sparse import SparseBounder


def bounder_for(
    model: Network, *, method: str, dtype: str | None, is_box: bool
) -> "Bounder | SparseBounder":
    """Gives the fastest bounder. `is_box` says that no region is cut by an L2 ball."""
    check_supported(model.graph)
    is_wanted = method == "crown" and is_box and dtype != "float64" and not on_accelerator()
    if is_wanted and suits_unrolling(model) and not is_tiny(model):
        from jaxtrust.bounds.sparse import SparseBounder, unroll

        if (layers := unroll(model)) is not None:
            return SparseBounder(layers)
    return Bounder(model, method=method, dtype=dtype)
