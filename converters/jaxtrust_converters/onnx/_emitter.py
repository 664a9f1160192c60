"""What the rules build with: ops that fold on constants and go into the graph otherwise."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.models import OPS, GraphBuilder, Init, Value, fan_in_uniform
from jaxtrust_converters.onnx._folding import FOLDS
from jaxtrust_converters.onnx._tensors import Budget

_LEARNING_OPS = ("add", "concat", "mul", "sub")
"""The ops whose constant operand counts as a parameter, once the input has passed a layer."""


@dataclasses.dataclass(frozen=True, eq=False)
class Known:
    """A tensor whose value does not depend on the input.

    Attributes:
        array: The value.
        learned: Whether it comes from an initializer that looks like a trained one.
        transposes: The tensor and the order of axes that gave this one, if that is all it is.
    """

    array: np.ndarray
    learned: bool = False
    transposes: "tuple[Known, tuple[int, ...]] | None" = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def dtype(self) -> np.dtype:
        return self.array.dtype


Tensor = Known | Value


class Emitter:
    """Lowers one graph.

    Attributes:
        opset: The version of ONNX's ops that the graph uses.
        num_outputs: Of the node that is being lowered.
        unbiased: For each product with a kernel: its input, its kernel and its axis of features.
        mixes_precisions: Whether the file computes in both float32 and float64.
    """

    def __init__(self, builder: GraphBuilder, opset: int, constants: Budget) -> None:
        self.builder, self.opset, self.constants = builder, opset, constants
        self.float = np.dtype(np.float64 if builder.input.dtype == np.float64 else np.float32)
        self.num_outputs = 1
        self.unbiased: dict[Value, tuple[Value, Value, int]] = {}
        self.mixes_precisions = False
        self._weights = Budget("weights")
        self._stored: dict[tuple[Known, str], tuple[Value, tuple[int, ...]]] = {}
        self._trained: set[Value] = set()

    def op(self, name: str, *inputs: Tensor | float, **settings: Any) -> Tensor:
        """Applies an op of the table. Plain numbers take the dtype of the last tensor."""
        dtype = [each for each in inputs if isinstance(each, Tensor)][-1].dtype
        tensors = [x if isinstance(x, Tensor) else Known(np.asarray(x, dtype)) for x in inputs]
        known = [each for each in tensors if isinstance(each, Known)]
        if len(known) == len(tensors) and name in FOLDS:
            return self._fold(name, known, settings)
        if name not in OPS:
            raise UnsupportedError("on values that depend on the input")
        learns = name in _LEARNING_OPS and any(each in self._trained for each in tensors)
        values = [
            self.weight(x) if learns and isinstance(x, Known) and x.learned else self.value(x)
            for x in tensors
        ]
        return self._follow(self.builder.op(name, *values, **settings), values)

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """Gives `x` in another shape, which has no open size."""
        if math.prod(shape) != math.prod(x.shape) or min(shape, default=0) < 0:
            raise ValueError(f"a tensor of shape {x.shape} cannot take the shape {tuple(shape)}")
        if tuple(shape) == x.shape:
            return x
        if isinstance(x, Known):
            return self._fold("reshape", [x], {"shape": shape})
        return self._follow(self.builder.reshape(x, shape), [x])

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """Gives `x` with its axes in another order."""
        if sorted(order) != list(range(len(x.shape))):
            raise ValueError(f"{list(order)} is no order of the axes of shape {x.shape}")
        if isinstance(x, Value):
            return self._follow(self.builder.transpose(x, order), [x])
        root, before = _untransposed(x)
        origin = root, tuple(before[axis] for axis in order)
        return Known(x.array.transpose(order), x.learned, origin)

    def move_axis(self, x: Tensor, source: int, target: int) -> Tensor:
        """Gives `x` with one axis moved and the others in their order."""
        order = list(range(len(x.shape)))
        order.insert(target % len(order), order.pop(source))
        return self.transpose(x, order)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        """Gives `x` as `dtype`, or for a computed `x` as the network's counterpart of it."""
        if isinstance(x, Value):
            self.mixes_precisions |= dtype.kind == "f" and dtype != self.float
            if dtype.kind == "f" and dtype.itemsize < self.float.itemsize:
                # This op has no bound rule, so no proof rests on float64's margins for float32.
                return self.op("cast", x, dtype=self.float.name)
            narrow = np.dtype(np.int32) if dtype.itemsize == 8 else dtype
            dtype = self.float if dtype.kind == "f" else narrow
        return x if x.dtype == dtype else self.op("cast", x, dtype=dtype.name)

    def arange(self, size: int) -> np.ndarray:
        """Gives the indices below `size`, within the size limit."""
        self.constants.spend([size], np.int64, "An index")
        return np.arange(size)

    def take(self, x: Tensor, places: np.ndarray, axis: int) -> Tensor:
        """Gives the entries of `x` at `places`, which are not negative, along one axis."""
        return self.op("gather", x, Known(places), axis=axis)

    def value(self, x: Tensor) -> Value:
        """Gives `x` as a node of the graph, which training leaves alone if it is a constant."""
        return self.weight(x, role="constant", init="keep")

    def weight(self, x: Tensor, *, role: str = "parameter", init: Init = "like") -> Value:
        """Stores a constant `x`, once however many layers share it, even transposed."""
        if isinstance(x, Value):
            return x
        if x.dtype.kind != "f" or not x.array.size:
            role, init = "constant", "keep"
        root, order = _untransposed(x)
        if (root, role) not in self._stored:
            self._weights.spend(x.shape, x.dtype, "A weight")
            self._check_representable(x.array)
            self.mixes_precisions |= x.dtype.kind == "f" and x.dtype != self.float
            new = self.builder.weight(x.array, role=role, init=init)
            self._stored[root, role] = new, order
        stored, stored_order = self._stored[root, role]
        value = self.builder.transpose(stored, [stored_order.index(axis) for axis in order])
        if role == "parameter":
            self._trained.add(value)
        return value

    def layer_weight(self, x: Tensor, kernel: Tensor) -> Value:
        """Stores the kernel or the bias of a layer whose kernel has its outputs last."""
        return self.weight(x, init=fan_in_uniform(math.prod(kernel.shape[:-1])))

    def _follow(self, output: Value, inputs: Sequence[Value]) -> Value:
        if not self._trained.isdisjoint(inputs):
            self._trained.add(output)
        return output

    def _fold(self, name: str, inputs: Sequence[Known], settings: dict[str, Any]) -> Known:
        fold, arrays = FOLDS[name], [each.array for each in inputs]
        shape = fold.allocates(*arrays, **settings)
        if shape is not None:
            data = arrays[:1] if name == "gather" else arrays
            dtype = settings.get("dtype") or np.result_type(*{array.dtype for array in data})
            self.constants.spend(shape, dtype, "A constant")
        with np.errstate(all="ignore"):
            array = np.asarray(fold.evaluate(*arrays, **settings))
        return Known(array, array.dtype.kind == "f" and any(each.learned for each in inputs))

    def _check_representable(self, array: np.ndarray) -> None:
        narrow = self.float if array.dtype.kind == "f" else np.dtype(np.int32)
        if array.dtype.itemsize > narrow.itemsize:
            with np.errstate(all="ignore"):
                if not np.array_equal(array.astype(narrow), array, equal_nan=True):
                    raise UnsupportedError(
                        f"with {array.dtype} constants that do not fit the model's {narrow}"
                    )


def _untransposed(x: Known) -> tuple[Known, tuple[int, ...]]:
    return x.transposes or (x, tuple(range(len(x.shape))))
