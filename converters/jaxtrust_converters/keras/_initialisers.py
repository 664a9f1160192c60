"""Finds each variable's initialiser, which a Keras variable forgets once it has a value."""

import contextlib
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from jaxtrust.models import Init
from jaxtrust_converters.jax._initialisers import variance_scaling
from jaxtrust_converters.keras._patching import intercepted

_LARGEST_LITERAL = 4096


def find_initialisers(layers: Sequence[Any]) -> dict[int, Init | None]:
    """Gives, by its `id`, how each variable is drawn, or None if that is not known.

    Args:
        layers: All the layers of a model, each before those inside it.
    """
    found: dict[int, Init | None] = {}
    for layer in reversed(layers):
        own = [variable for variable in layer.weights if id(variable) not in found]
        initialisers = [_by_attribute(layer, variable) for variable in own]
        if any(v.trainable and each is None for v, each in zip(own, initialisers, strict=True)):
            replayed = _by_rebuilding(layer)
            initialisers = [
                replayed.get(id(variable), each)
                for variable, each in zip(own, initialisers, strict=True)
            ]
        for variable, each in zip(own, initialisers, strict=True):
            found[id(variable)] = _describe(each, tuple(variable.shape))
    return found


def _by_attribute(layer: Any, variable: Any) -> Any:
    """Keras's layers keep the initialiser of `bias` as `bias_initializer`, and so on."""
    if isinstance(layer, keras.layers.EinsumDense):
        return None  # it tells the initialiser its kernel's axes only as it is built
    name = variable.name.removesuffix("_kernel")
    is_depthwise = name == "kernel" and hasattr(layer, "depthwise_initializer")
    return getattr(layer, f"{'depthwise' if is_depthwise else name}_initializer", None)


def _by_rebuilding(layer: Any) -> dict[int, Any]:
    """Makes a second such layer from the configuration, and sees what it gives `add_weight`."""
    asked: dict[int, Any] = {}

    def add_weight(original: Any, *args: Any, **kwargs: Any) -> Any:
        variable = original(*args, **kwargs)
        given = args[2] if len(args) > 2 else kwargs.get("initializer")
        asked[id(variable)] = given or "glorot_uniform"
        return variable

    state = random.getstate()  # unseeded initialisers draw their seeds from it
    try:
        with intercepted({(keras.Layer, "add_weight"): add_weight}):
            twin = type(layer).from_config(layer.get_config())
            if not twin.built:
                twin.build_from_config(layer.get_build_config())
    except Exception:  # a layer need not be serialisable
        return {}
    finally:
        random.setstate(state)
    pairs = zip(layer.weights, twin.weights, strict=False)
    return {id(old): asked.get(id(new)) for old, new in pairs if old.shape == new.shape}


def _describe(initialiser: Any, shape: tuple[int, ...]) -> Init | None:
    with contextlib.suppress(ValueError, TypeError):
        initialiser = keras.initializers.get(initialiser)
    # A subclass that draws in its own way has another `__call__`.
    describe_fn = _KINDS.get(getattr(type(initialiser), "__call__", None))  # noqa: B004
    return describe_fn(initialiser, shape) if describe_fn else None


def _truncated(mean: float, deviation: float) -> Init:
    return "truncated_normal", mean, deviation, mean - 2 * deviation, mean + 2 * deviation


def _variance_scaling(source: Any, shape: tuple[int, ...]) -> Init:
    axes = getattr(source, "input_axes", None), getattr(source, "output_axes", None)
    if None not in axes:
        fans = [math.prod(shape[axis] for axis in each or ()) for each in axes]
    else:
        fans = [size * math.prod(shape[:-2]) for size in shape[-2:]] or [1]
    fan = {"fan_in": fans[0], "fan_out": fans[-1], "fan_avg": (fans[0] + fans[-1]) / 2}[source.mode]
    kind = source.distribution.removeprefix("untruncated_")
    return variance_scaling(source.scale / max(1, fan), kind)


def _fixed(source: Any, shape: tuple[int, ...]) -> Init | None:
    values = keras.ops.convert_to_numpy(source(shape))
    if np.unique(values).size == 1:
        return "constant", values.item(0)
    return ("constant", values.tolist()) if values.size <= _LARGEST_LITERAL else None


_BY_NAME: dict[str, Callable[[Any, tuple[int, ...]], Init | None]] = {
    "Constant": _fixed,
    "Identity": _fixed,
    "Ones": lambda source, shape: "ones",
    "Orthogonal": lambda source, shape: ("orthogonal", source.gain),
    "RandomNormal": lambda source, shape: ("normal", source.mean, source.stddev),
    "RandomUniform": lambda source, shape: ("uniform", source.minval, source.maxval),
    "TruncatedNormal": lambda source, shape: _truncated(source.mean, source.stddev),
    "VarianceScaling": _variance_scaling,
    "Zeros": lambda source, shape: "zeros",
}
_KINDS = {getattr(keras.initializers, name).__call__: fn for name, fn in _BY_NAME.items()}
