"""Runs a traced function in NumPy until compiling it is worth the wait.

XLA takes about 3 ms an equation to compile a graph's bounds, and far more for some large graphs,
while many properties are decided in a few calls. A primitive without a rule here is run by JAX.
"""

import dataclasses
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxtrust.bounds import tuning_compiler_options
from jaxtrust.core import on_accelerator

_COMPILE_SECONDS = 3e-3
_MOST_COMPILED_EQUATIONS = 8000
_CALLS = {"closed_call", "custom_jvp_call", "custom_vjp_call", "jit"}


@dataclasses.dataclass
class _Trace:
    program: "_Program"
    structure: Any
    seconds: float = 0.0
    is_compiled: bool = False


class Patient:
    """Does as `jax.jit(fn, static_argnames="plan")`, and gives NumPy arrays."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._lock = threading.Lock()
        self._traces = functools.lru_cache(maxsize=32)(self._trace)

    @functools.cached_property
    def _jitted(self) -> Any:
        return jax.jit(self._fn, static_argnames="plan", compiler_options=tuning_compiler_options())

    def __call__(self, *arguments: Any, plan: Any, seconds_left: float = 0.0) -> tuple[Any, float]:
        """Gives the result, and the seconds spent tracing or compiling, which needs time left."""
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        started = time.monotonic()
        with self._lock:
            trace = self._traces(structure, shapes, plan, on_accelerator())
            cost = _COMPILE_SECONDS * trace.program.size
            is_due = cost < min(2 * trace.seconds, seconds_left / 2)
            is_due &= trace.program.size < _MOST_COMPILED_EQUATIONS
            if not trace.is_compiled and (is_due or on_accelerator()):
                self._jitted.lower(*arguments, plan=plan).compile()
                trace.is_compiled = True
        ready = time.monotonic()
        if trace.is_compiled:
            return jax.device_get(self._jitted(*arguments, plan=plan)), ready - started
        outputs = trace.program([np.asarray(leaf) for leaf in leaves])
        trace.seconds += time.monotonic() - ready
        return jax.tree.unflatten(trace.structure, map(np.asarray, outputs)), ready - started

    def _trace(self, structure: Any, shapes: Sequence[Any], plan: Any, _: bool) -> _Trace:
        traced = self._jitted.trace(*jax.tree.unflatten(structure, shapes), plan=plan)
        return _Trace(_Program(traced.jaxpr), jax.tree.structure(traced.out_info))


class _Program:
    """A closed jaxpr as a list of steps, without those that no output needs."""

    def __init__(self, closed: Any) -> None:
        jaxpr = closed.jaxpr
        self._inputs, self._outputs = jaxpr.invars, jaxpr.outvars
        self._constants = dict(zip(jaxpr.constvars, map(np.asarray, closed.consts), strict=True))
        needed = {atom for atom in jaxpr.outvars if isinstance(atom, core.Var)}
        self._steps, self.size = list[Any](), 0
        for equation in reversed(jaxpr.eqns):
            if needed.intersection(equation.outvars):
                read = {atom for atom in equation.invars if isinstance(atom, core.Var)}
                self._steps.append((self._function(equation), equation, read - needed))
                needed |= read
        self._steps.reverse()

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        values = self._constants | dict(zip(self._inputs, inputs, strict=True))

        def read(atom: Any) -> Any:
            is_literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

        for fn, equation, finished in self._steps:
            found = fn(*map(read, equation.invars))
            several = equation.primitive.multiple_results
            values.update(zip(equation.outvars, found if several else [found], strict=True))
            for variable in finished:
                del values[variable]
        return list(map(read, self._outputs))

    def _function(self, equation: Any) -> Callable[..., Any]:
        name, params = equation.primitive.name, equation.params
        self.size += 1
        if name in _CALLS:
            inner = self._nested(params.get("call_jaxpr") or params["jaxpr"])
            return lambda *inputs: inner(inputs)
        if name == "while":
            test, body = map(self._nested, (params["cond_jaxpr"], params["body_jaxpr"]))
            return functools.partial(
                _loop, test, body, params["cond_nconsts"], params["body_nconsts"]
            )
        out = equation.outvars[0].aval
        is_plain = name != "div" or out.dtype.kind == "f"
        if name in _ENTRYWISE and is_plain:
            return _ENTRYWISE[name]
        if name in _RULES and not params.get("dimensions" if name == "reshape" else ""):
            return functools.partial(
                _RULES[name], **{**params, "shape": out.shape, "dtype": out.dtype}
            )
        return lambda *inputs: jax.device_get(equation.primitive.bind(*inputs, **params))

    def _nested(self, closed: Any) -> "_Program":
        program = _Program(closed)
        self.size += program.size - 1
        return program


def _loop(test: _Program, body: _Program, num_test: int, num_body: int, *inputs: Any) -> list[Any]:
    state = list(inputs[num_test + num_body :])
    while test([*inputs[:num_test], *state])[0]:
        state = body([*inputs[num_test : num_test + num_body], *state])
    return state


def _broadcast(x: Any, *, shape: Any, broadcast_dimensions: Any, **_: Any) -> Any:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(sorted(range(x.ndim), key=broadcast_dimensions.__getitem__))
    aligned = ordered.reshape([sizes.get(axis, 1) for axis in range(len(shape))])
    return aligned if aligned.shape == shape else np.broadcast_to(aligned, shape)


def _dot(a: Any, b: Any, *, dimension_numbers: Any, shape: Any, **_: Any) -> Any:
    def as_matrices(x: Any, summed: Sequence[int], shared: Sequence[int]) -> Any:
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *shared)]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in (shared, free, summed)]
        return x.transpose([*shared, *free, *summed]).reshape(sizes)

    left, right = map(as_matrices, (a, b), *dimension_numbers)
    return (left @ right.swapaxes(1, 2)).reshape(shape)


def _pad(x: Any, fill: Any, *, padding_config: Any, **_: Any) -> Any:
    spread, places, kept = [], [], []
    for size, (low, high, gap) in zip(x.shape, padding_config, strict=True):
        length, start = max(size * (gap + 1) - gap, 0), max(low, 0)
        spread.append(start + length + max(high, 0))
        places.append(slice(start, start + length, gap + 1))
        kept.append(slice(max(-low, 0), spread[-1] + min(high, 0)))
    padded = np.full(spread, fill, x.dtype)
    padded[tuple(places)] = x
    return padded[tuple(kept)]


def _slice(x: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _select(which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool else np.choose(which, cases)


def _reduction(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda x, *, axes, dtype, **_: ufunc.reduce(x, axis=tuple(axes), dtype=dtype)


_ENTRYWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "add", "sign", "sqrt", "square", "tanh")},
    **dict.fromkeys(("copy", "stop_gradient"), lambda x: x),
    "acosh": np.arccosh,
    "add_any": np.add,
    "and": np.bitwise_and,
    "atanh": np.arctanh,
    "div": np.divide,
    "eq": np.equal,
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select_n": _select,
    "sub": np.subtract,
}

_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("reshape", "squeeze"), lambda x, *, shape, **_: x.reshape(shape)),
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension, **_: np.concatenate(parts, dimension),
    "convert_element_type": lambda x, *, dtype, **_: x.astype(dtype, copy=False),
    "dot_general": _dot,
    "pad": _pad,
    "reduce_and": _reduction(np.logical_and),
    "reduce_max": _reduction(np.maximum),
    "reduce_min": _reduction(np.minimum),
    "reduce_or": _reduction(np.logical_or),
    "reduce_sum": _reduction(np.add),
    "rev": lambda x, *, dimensions, **_: np.flip(x, dimensions),
    "slice": _slice,
    "split": lambda x, *, sizes, axis, **_: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *parts, axis, **_: np.stack(parts, axis),
    "transpose": lambda x, *, permutation, **_: x.transpose(permutation),
    "unstack": lambda x, *, axis, **_: list(np.moveaxis(x, axis, 0)),
}
