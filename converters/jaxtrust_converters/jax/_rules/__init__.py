"""The rule of each primitive: `(emit, *inputs, **params) -> output`, or a list of outputs.

Every rule is also given the `out_shape` and `out_dtype` of its first output, and ignores what it
does not need.
"""

from collections.abc import Callable
from typing import Any

from jaxtrust_converters.jax._rules import _elementwise, _layers, _shapes
from jaxtrust_converters.jax._rules._shapes import MOVES, move_entries

__all__ = ["FOLDED_BY_RULE", "MOVES", "RULES", "move_entries"]

RULES: dict[str, Callable[..., Any]] = _elementwise.RULES | _layers.RULES | _shapes.RULES

FOLDED_BY_RULE = {"convert_element_type", "name", *_shapes.VIEWS}
"""Primitives whose rules take plain arrays too, and keep track of whose they are."""
