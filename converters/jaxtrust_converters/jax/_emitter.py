"""The graph under construction, with arrays that are not part of it yet."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxtrust.models import OPS, GraphBuilder, Init, Value

_PARTIAL = {"div": 1, "gather": 1, "log": 0, "pow": 0, "sqrt": 0}
"""The ops that give NaN for some values of one input, with that input's position."""


@dataclasses.dataclass(eq=False)
class Stored:
    """An array that does not depend on the input. It joins the graph when an op first reads it.

    Attributes:
        array: Its value.
        is_users: Whether the user's code holds it, as opposed to having computed it.
        role: In training, once a mark or its use has shown it.
        init: How it is drawn afresh.
        value: Its node, once it has one.
    """

    array: np.ndarray
    is_users: bool = False
    role: str | None = None
    init: Init = "keep"
    value: Value | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        """The array's dtype."""
        return self.array.dtype


Tensor = Value | Stored


class Origin(NamedTuple):
    """How a value was computed."""

    op: str
    inputs: tuple[Tensor, ...] = ()
    settings: dict[str, Any] = {}  # noqa: RUF012


class NoRuleError(Exception):
    """A primitive, or this use of it, has no counterpart. The message names it."""


def is_plain(x: Any) -> bool:
    """Whether `x` is an array that training leaves alone, so that ops on it can be folded."""
    return isinstance(x, Stored) and x.role is None


def as_parameter(x: Tensor, init: Init) -> Tensor:
    """Takes `x` for a trained weight if it is the user's and nothing else is known of it."""
    if isinstance(x, Stored) and is_plain(x) and x.is_users and x.value is None:
        x.role, x.init = "parameter", init
    return x


def scalar_of(x: Tensor) -> float | None:
    """Gives the one number that fills `x`, if it is a plain array of that kind."""
    if isinstance(x, Stored) and is_plain(x) and _unbroadcast(x.array).size == 1:
        return float(x.array.flat[0])
    return None


class Emitter:
    """Adds ops to a builder, and remembers them so that rules can spot common patterns.

    Attributes:
        builder: Of the network.
        pending: The marked operands of a batch norm whose output is still to come.
        notes: What results must say about the conversion, as keys.
    """

    def __init__(self, builder: GraphBuilder) -> None:
        self.builder = builder
        self.pending: dict[str, Tensor] = {}
        self.notes: dict[str, None] = {}
        self._origins: dict[int, Origin] = {}
        self._after_nan: set[int] = set()

    def op(self, name: str, *inputs: Tensor | float, **settings: Any) -> Value:
        """Adds an op. Numbers take the dtype of the last tensor."""
        dtype = [each.dtype for each in inputs if isinstance(each, Tensor)][-1]
        tensors = tuple(x if isinstance(x, Tensor) else Stored(np.array(x, dtype)) for x in inputs)
        values = [self.value(x, compact=OPS[name].elementwise) for x in tensors]
        out = self.builder.op(name, *values, **settings)
        if OPS[name].elementwise:
            out = self.broadcast(out, np.broadcast_shapes(*(x.shape for x in tensors)))
        is_partial = name in _PARTIAL and isinstance(tensors[_PARTIAL[name]], Value)
        if is_partial or any(map(self.may_be_nan, tensors)):
            self._after_nan.add(out.position)
        return self.note(out, Origin(name, tensors, settings))

    def may_be_nan(self, x: Tensor) -> bool:
        """Whether `x` comes from an op that can make NaN of ordinary numbers."""
        return isinstance(x, Value) and x.position in self._after_nan

    def cast(self, x: Tensor, dtype: DTypeLike) -> Tensor:
        """Gives `x` in another dtype. All floats of a network have the same one."""
        if dtype == x.dtype or np.dtype(dtype).kind == x.dtype.kind == "f":
            return x
        inside_network = self.builder.constant(np.zeros((), dtype)).dtype
        return x if inside_network == x.dtype else self.op("cast", x, dtype=inside_network.name)

    def note(self, x: Value, origin: Origin) -> Value:
        """Records where `x` came from, and gives it back."""
        self._origins[x.position] = origin
        return x

    def origin(self, x: Tensor) -> Origin:
        """Gives how `x` was computed, as far as that is known."""
        unknown = Origin("")
        return self._origins.get(x.position, unknown) if isinstance(x, Value) else unknown

    def value(self, x: Tensor, *, compact: bool = False) -> Value:
        """Gives the node of `x`. If `compact`, its repeated axes may have size 1."""
        if isinstance(x, Value):
            return x
        if compact and is_plain(x) and (small := _unbroadcast(x.array)).shape != x.shape:
            return self.builder.constant(np.array(small))
        if x.value is None:
            x.value = self.builder.weight(np.array(x.array), role=x.role or "constant", init=x.init)
        return x.value

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Any:
        """Gives `x` in another shape."""
        return self._move(x, tuple(shape), np.reshape, self.builder.reshape, x.shape)

    def transpose(self, x: Tensor, order: Sequence[int] | np.ndarray) -> Any:
        """Gives `x` with its axes in another order."""
        unchanged = tuple(range(len(x.shape)))
        return self._move(
            x, tuple(map(int, order)), np.transpose, self.builder.transpose, unchanged
        )

    def broadcast(self, x: Tensor, shape: Sequence[int]) -> Any:
        """Gives `x` repeated along its axes of size 1."""

        def graph_fn(value: Value, shape: tuple[int, ...]) -> Value:
            return self.builder.op("broadcast", value, shape=shape)

        return self._move(x, tuple(shape), np.broadcast_to, graph_fn, x.shape)

    def _move(
        self,
        x: Tensor,
        setting: tuple[int, ...],
        array_fn: Callable[..., np.ndarray],
        graph_fn: Callable[..., Value],
        unchanged: tuple[int, ...],
    ) -> Tensor:
        if setting == unchanged:
            return x
        if isinstance(x, Stored) and is_plain(x):
            return Stored(array_fn(x.array, setting), x.is_users)
        moved = graph_fn(self.value(x), setting)
        if self.may_be_nan(x):
            self._after_nan.add(moved.position)
        return moved


def _unbroadcast(array: np.ndarray) -> np.ndarray:
    return np.asarray(array[tuple(slice(None if step else 1) for step in array.strides)])
