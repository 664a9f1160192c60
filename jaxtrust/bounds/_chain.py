"""A network that is a plain chain of dense layers, folded to one matrix between activations.

This form needs no autodiff and few ops, so it runs in NumPy at once, and compiles quickly.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from jaxtrust.bounds._arrays import namespace
from jaxtrust.bounds._stages import splittable
from jaxtrust.models import IDENTITIES, Network, Node, ancestors, keeps_order

_LEAST_SPARSE_SIZE = 2**16
_MOST_SPARSE_SHARE = 1 / 16
_LARGEST_DIAGONAL = 1024
_MOST_GAIN = 1e15
"""Between two activations. Beyond it, a value on the way could overflow unseen."""

_ACTIVATIONS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "abs": lambda xp, z: (abs(z), xp.sign(z)),
    "leaky_relu": lambda xp, z, slope: (xp.where(z > 0, z, slope * z), xp.where(z > 0, 1, slope)),
    "relu": lambda xp, z: (xp.maximum(z, 0), z > 0),
    "sigmoid": lambda xp, z: ((1 + xp.tanh(z / 2)) / 2, (1 - xp.tanh(z / 2) ** 2) / 4),
    "tanh": lambda xp, z: (xp.tanh(z), 1 - xp.tanh(z) ** 2),
}
"""Each one's value and derivative."""


class Matrices(NamedTuple):
    """One layer: `v @ weights + bias`. Matrices may be SciPy's sparse ones.

    Attributes:
        weights: `(inputs, outputs)`.
        transposed: The same, laid out for rows that go backward.
        absolute: Its absolute values.
        bias: For each output.
        sizes: With `base`, bounds the sum of the sizes of all terms that the model adds up. It is
            None if `absolute` does.
        base: See `sizes`.
        num_terms: The most that the layer's last product sums, for each output.
    """

    weights: Any
    transposed: Any
    absolute: Any
    bias: Float[Any, " outputs"]
    sizes: Any
    base: Float[Any, " outputs"]
    num_terms: Float[Any, " outputs"]


class Link(NamedTuple):
    """What is static in a layer.

    Attributes:
        activation: The node that follows the matrix; None at the end of the chain.
        roundings: That the model makes besides those of the last product; None if it makes none.
        sees_zeros: Whether a zero input reaches that product as a zero.
        longest_sum: In folding, or in using the matrices.
    """

    activation: Node | None
    roundings: int | None
    sees_zeros: bool
    longest_sum: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chain:
    """The layers, in order."""

    layers: tuple[Matrices, ...]
    links: tuple[Link, ...] = dataclasses.field(metadata={"static": True})

    @property
    def is_sparse(self) -> bool:
        """Whether some matrix is SciPy's, which cannot be compiled."""
        return any(hasattr(layer.weights, "nnz") for layer in self.layers)

    @property
    def multiply_adds(self) -> int:
        """The arithmetic of one forward pass."""
        return sum(layer.weights.size for layer in self.layers)

    def run(self, x: Float[Any, "batch inputs"]) -> tuple[Any, list[Any]]:
        """Gives the outputs, apart from rounding, and the derivative of each activation."""
        derivatives = []
        for layer, (node, *_) in zip(self.layers, self.links, strict=True):
            x = times(x, layer.weights) + layer.bias[None]
            if node is not None:
                x, derivative = _ACTIVATIONS[node.op](namespace(x), x, **node.attrs)
                derivatives.append(derivative.astype(x.dtype))
        return x, derivatives


def times(rows: Float[Array, "*batch size"], matrix: Any) -> Float[Array, "*batch columns"]:
    """Multiplies the last axis with a matrix, in one product at full precision."""
    flat = rows.reshape(-1, rows.shape[-1])
    if namespace(rows) is np:
        return (flat @ matrix).reshape(*rows.shape[:-1], matrix.shape[1])
    return jax.numpy.matmul(flat, matrix, precision="highest").reshape(*rows.shape[:-1], -1)


def as_chain(model: Network, dtype: str, *, allow_sparse: bool) -> Chain | None:
    """Gives the chain that ends at the model's logits, or None if the model is not one."""
    graph, layers, links = model.graph, [], []
    positions = [at for at in ancestors(graph.nodes, graph.logits) if graph.computed[at]]
    fold = _Fold(graph.nodes[0].size, allow_sparse)
    for before, position in itertools.pairwise(positions):
        node = graph.nodes[position]
        stored = [None if index == before else _stored(model, index) for index in node.inputs]
        if sum(each is None for each in stored) != 1 or node.inputs.count(before) != 1:
            return None
        if node.op in _ACTIVATIONS and fold.is_affordable and node.attrs.get("slope", 0) <= 1:
            layers.append(fold.matrices(dtype))
            links.append(fold.link(node))
            fold = _Fold(node.size, allow_sparse)
        elif not fold.take(node, stored):
            return None
    if not fold.is_affordable:
        return None
    layers.append(fold.matrices(dtype))
    # An activation straight on the input shares its entries with it.
    is_laid_out_alike = len(splittable(graph).positions) == len(layers)
    return Chain(tuple(layers), (*links, fold.link(None))) if is_laid_out_alike else None


def _stored(model: Network, position: int) -> np.ndarray | None:
    node = model.graph.nodes[position]
    if node.op == "weight":
        return np.asarray(model.weights[node.attrs["slot"]])
    source = _stored(model, node.inputs[0]) if node.op in ("reshape", "transpose") else None
    if source is None:
        return None
    return (
        source.reshape(node.shape)
        if node.op == "reshape"
        else source.transpose(node.attrs["order"])
    )


class _Fold:
    """The affine map since the last activation, in float64."""

    def __init__(self, size: int, allow_sparse: bool) -> None:
        self._allow_sparse = allow_sparse
        self._weights: Any = None
        self._sizes: Any = None
        self._scale, self._num_terms = np.ones(size), np.ones(size)
        self._bias, self._base = np.zeros(size), np.zeros(size)
        self._roundings, self._num_products, self._longest, self._gain = 0, 0, 0, 1.0
        self._sees_zeros = True

    @property
    def is_affordable(self) -> bool:
        """A layer with no product becomes a diagonal matrix, which must not be huge."""
        return self._weights is not None or len(self._scale) <= _LARGEST_DIAGONAL

    def take(self, node: Node, stored: list[Any]) -> bool:
        """Folds in one more node, if it is of a kind that can be."""
        if keeps_order(node) or node.op in IDENTITIES:
            return True
        first, *rest = stored
        if node.op == "dense" and first is None and rest[0].shape == (len(self._bias), node.size):
            self._multiply(rest[0])
            self._shift(np.broadcast_to(rest[1], node.shape).ravel() if rest[1:] else 0.0)
        elif node.size == len(self._bias) and (found := as_entrywise(node, stored)) is not None:
            factor, shift, size = (np.broadcast_to(each, node.shape).ravel() for each in found)
            self._scale, self._bias = self._scale * factor, self._bias * factor
            self._base, self._gain = (
                self._base * abs(factor),
                self._gain * max(1, abs(factor).max()),
            )
            self._shift(shift, size)
            self._roundings += 6 if node.op == "batch_norm" else 2
        else:
            return False
        return bool(self._gain < _MOST_GAIN and self._base.max() < _MOST_GAIN)

    def matrices(self, dtype: str) -> Matrices:
        """Gives the map so far."""
        if self._weights is None:
            self._weights = self._sizes = self._matrix(np.eye(len(self._scale), dtype=np.float32))
        weights = (self._weights * self._scale[None]).astype(dtype)
        sizes = (
            (self._sizes * abs(self._scale)[None]).astype(dtype) if self._num_products > 1 else None
        )
        if hasattr(weights, "nnz"):
            # SciPy multiplies from the left by the transpose, which it wants by rows.
            weights, transposed = weights.tocsc(), weights.T.tocsc()
        else:
            transposed = np.ascontiguousarray(weights.T)
        bias, base, num_terms = (x.astype(dtype) for x in (self._bias, self._base, self._num_terms))
        return Matrices(weights, transposed, abs(weights), bias, sizes, base, num_terms)

    def link(self, activation: Node | None) -> Link:
        """Gives what is static in the map so far."""
        is_exact = not (self._roundings or self._num_products)
        longest = self._longest + self._roundings + max(self._weights.shape)
        node = activation and activation._replace(inputs=())
        return Link(node, None if is_exact else self._roundings, self._sees_zeros, longest)

    def _multiply(self, kernel: np.ndarray) -> None:
        matrix = self._matrix(kernel)
        absolute, scale = abs(matrix), self._scale[:, None]
        if self._weights is None:
            self._weights, self._sizes = matrix * scale, absolute * abs(scale)
            self._sees_zeros = not self._roundings
        else:
            self._weights = self._weights @ (matrix * scale)
            self._sizes = self._sizes @ (absolute * abs(scale))
            self._roundings += int(self._num_terms.max()) + 2
            self._sees_zeros = False
        self._longest += len(kernel) if self._num_products or self._roundings else 0
        self._bias, self._base = self._bias @ matrix, self._base @ absolute
        self._num_terms, self._scale = (absolute > 0).sum(axis=0), np.ones(kernel.shape[1])
        self._num_products += 1
        self._gain *= float(np.maximum(1, absolute.sum(axis=0).max()))

    def _shift(self, shift: Any, size: Any = None) -> None:
        self._bias, self._base = (
            self._bias + shift,
            self._base + abs(shift if size is None else size),
        )

    def _matrix(self, kernel: np.ndarray) -> Any:
        is_large = self._allow_sparse and kernel.size >= _LEAST_SPARSE_SIZE
        stays_sparse = hasattr(self._weights, "nnz")
        if not (is_large or stays_sparse) or (kernel[:64] != 0).mean() > _MOST_SPARSE_SHARE:
            return kernel.astype(np.float64)
        from scipy import sparse

        places = np.flatnonzero(kernel.ravel() != 0)
        entries = kernel.ravel()[places].astype(np.float64), np.divmod(places, kernel.shape[1])
        return sparse.csr_array(entries, shape=kernel.shape)


def as_entrywise(node: Node, stored: list[Any]) -> tuple[Any, Any, Any] | None:
    """Gives a node as `factor * x + shift`, and the size of the terms in that shift."""
    first, *rest = (None if each is None else each.astype(np.float64) for each in stored)
    other: Any = rest[0] if first is None and rest else first
    with np.errstate(all="ignore"):
        if node.op == "batch_norm" and first is None:
            scale, bias, mean, variance = (np.asarray(each) for each in rest)
            factor = scale / np.sqrt(variance + node.attrs["epsilon"])
            return factor, bias - mean * factor, abs(bias) + abs(mean * factor)
        forms: dict[str, Callable[[], Any]] = {
            "add": lambda: (1.0, other, other),
            "div": lambda: (1 / other, 0.0, 0.0) if first is None else None,
            "mul": lambda: (other, 0.0, 0.0),
            "neg": lambda: (-1.0, 0.0, 0.0),
            "sub": lambda: (1.0, -other, other) if first is None else (-1.0, other, other),
        }
        return forms[node.op]() if node.op in forms else None
