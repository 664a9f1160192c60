"""A user's JAX function as it is now, so that compiled code never stands for what it once was.

JAX keys its compilations on a function's identity, which stays the same when the weights or
globals that it reads change. The lowered text is no key either: newer versions leave large
captured arrays out of it, and let the executable share their memory with NumPy.
"""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jaxtrust.core._provenance import digest


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A function that equals another only if both computed the same when they were taken.

    Take one at each call of an engine, pass it to `jax.jit` as a static argument, and call it in
    the place of `fn`.

    >>> scale = np.ones(3, np.float32)
    >>> before = Snapshot.of(lambda x: scale * x, np.zeros(3, np.float32))
    >>> before == Snapshot.of(lambda x: scale * x, np.zeros(3, np.float32))
    True
    >>> scale[1] = 2
    >>> before == Snapshot.of(lambda x: scale * x, np.zeros(3, np.float32))
    False
    """

    fn: Callable[..., Any] = dataclasses.field(compare=False)
    fingerprint: str

    @classmethod
    def of(cls, fn: Callable[..., Any], *examples: Any, differentiated: bool = False) -> "Snapshot":
        """Traces `fn` on `examples`, which are pytrees of arrays or of their shapes.

        Args:
            differentiated: Whether its gradient will be taken, so that custom rules count too.
        """
        import jax

        def with_gradient(*arguments: Any) -> Any:
            outputs, pull_back = jax.vjp(fn, *arguments)
            return outputs, pull_back(outputs)

        if differentiated:
            with contextlib.suppress(Exception):  # it may have no gradient, and still be of use
                return cls(fn, code_fingerprint(jax.jit(with_gradient).trace(*examples)))
        # A new function gets past JAX's cache of traces.
        traced = jax.jit(lambda *arguments: fn(*arguments)).trace(*examples)
        return cls(fn, code_fingerprint(traced))

    def __call__(self, *arguments: Any) -> Any:
        return call_on_copies(self.fn, *arguments)


def code_fingerprint(traced: Any) -> str:
    """Hashes the result of `jax.jit(fn).trace(...)`: its code, and every array that it captures.

    Code that calls back into Python gets a new hash each time, as what it does cannot be seen.
    """
    text = traced.lower().as_text()
    calls_back = "callback" in text
    return digest(text, uuid.uuid4().hex if calls_back else "", *captured_arrays(traced.jaxpr))


def captured_arrays(jaxpr: Any) -> Iterator[np.ndarray]:
    """Yields the constants and literals of a jaxpr, and of all that are nested in it."""
    from jax.extend import core

    yield from map(_as_numbers, getattr(jaxpr, "consts", ()))
    for equation in jaxpr.eqns:
        literals = (each.val for each in equation.invars if isinstance(each, core.Literal))
        yield from map(_as_numbers, literals)
        for parameter in equation.params.values():
            for nested in parameter if isinstance(parameter, tuple) else (parameter,):
                if isinstance(nested, core.Jaxpr | core.ClosedJaxpr):
                    yield from captured_arrays(nested)


def call_on_copies(fn: Callable[..., Any], *arguments: Any) -> Any:
    """Traces `fn(*arguments)` with copies of the NumPy arrays that it captures.

    The compiled code then stays as it is when the user changes one of those in place.
    """
    import jax

    jaxpr, shapes = jax.make_jaxpr(lambda *each: fn(*each), return_shape=True)(*arguments)
    copies = [each if isinstance(each, jax.Array) else np.array(each) for each in jaxpr.consts]
    # `fn` may have turned 64-bit mode on for itself, and its constants must keep their width.
    is_wide = any(each.dtype in (np.float64, np.int64, np.uint64) for each in copies)
    with jax.enable_x64(True) if is_wide else contextlib.nullcontext():
        outputs = jax.core.eval_jaxpr(jaxpr.jaxpr, copies, *jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _as_numbers(constant: Any) -> np.ndarray:
    import jax

    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    array = np.asarray(jax.random.key_data(constant) if is_key else constant)
    return array.reshape(-1).view(np.uint8)  # bfloat16 and its like have no buffer of their own
