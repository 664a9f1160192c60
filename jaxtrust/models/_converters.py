"""`load` and `convert`: they find the converter for a file or an object by entry point."""

import dataclasses
import functools
from collections.abc import Callable
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

from jaxtrust.core import InputError, UnsupportedError, read_bytes, size_limit
from jaxtrust.models._classifier import Classifier, Function
from jaxtrust.models._network import Network

_GROUP = "jaxtrust.converters"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as a PyTorch, Keras or NumPy file",
    b"\x89HDF": "an HDF5 file, such as a Keras model",
    b"\x93NUMPY": "a NumPy array",
    b"\x80": "a pickle, which could run code when opened",
    b"version https://git-lfs": "a Git LFS pointer, not the model: run `git lfs pull`",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Converter:
    """What an entry point of the group `jaxtrust.converters` names.

    Its module is imported for every model, so it must put off importing its framework.

    Attributes:
        name: The format or framework, as errors show it.
        claims_file: Whether a file's unpacked content looks like this format.
        load: `(content, path, *, example) -> Network`; `example` is a batch or None.
        claims_object: Whether an object belongs to this framework.
        convert: `(obj, *, example) -> Network`.
    """

    name: str
    claims_file: Callable[[bytes], bool]
    load: Callable[..., Network]
    claims_object: Callable[[Any], bool]
    convert: Callable[..., Network]


def load(
    path: str | PathLike[str], *, example: Any = None, max_size: int | str | None = None
) -> Network:
    """Gives the model in a file, recognised by its content and checked against its own runtime.

    Args:
        path: An ONNX file, gzipped or not.
        example: A batch of inputs. Needed only if the file leaves sizes other than the batch open.
        max_size: The most that the file may unpack to or declare, in bytes or as `"4G"`. By
            default `JAXTRUST_MAX_SIZE`, or else 1 GiB.

    Raises:
        UnsupportedError: The model uses ops that jaxtrust lacks; all of them are named.
        InputError: The file is missing, damaged, too large or of another format.
    """
    with size_limit(max_size):
        content = read_bytes(path)
        for converter in _converters():
            if converter.claims_file(content):
                return converter.load(content, Path(path), example=example)
    looks = (text for start, text in _OTHER_FORMATS.items() if content.startswith(start))
    found = next(looks, "not a model that jaxtrust knows") if content else "empty"
    raise InputError(f"{path} is {found}. Give a model in one of these formats: {_names()}.")


def convert(obj: Any, *, example: Any = None) -> Network:
    """Gives a framework's model as a `Network`, checked against its source.

    Args:
        obj: An `onnx.ModelProto`, the path of a model file, or a `Network`, which is kept as is.
        example: A batch of inputs. Needed only if the model leaves sizes other than the batch open.

    Raises:
        UnsupportedError: No converter takes `obj`, or it uses ops that jaxtrust lacks.
    """
    if isinstance(obj, Network):
        return obj
    if isinstance(obj, str | PathLike):
        return load(obj, example=example)
    for converter in _converters():
        if converter.claims_object(obj):
            return converter.convert(obj, example=example)
    kind = f"{type(obj).__module__}.{type(obj).__qualname__}"
    raise UnsupportedError(f"No converter takes a {kind}. Export the model as one of: {_names()}.")


def as_network(model: Any) -> Network:
    """Converts what an engine was given, and refuses a model that no engine can run on."""
    network = convert(model)
    if network.dtype.kind != "f":
        raise UnsupportedError(
            f"The engines need a model with floating-point inputs, and this one takes "
            f"{network.dtype}. Export it from the first layer that takes floats."
        )
    return network


def as_classifier(model: Any, example_fn: Callable[[], Any]) -> Classifier:
    """Does as `as_network`, but also takes a bare JAX function of batches like `example_fn()`."""
    if isinstance(model, Function):
        return model
    known = isinstance(model, Network) or any(each.claims_object(model) for each in _converters())
    return (
        Function.traced(model, example_fn()) if callable(model) and not known else as_network(model)
    )


@functools.cache
def _converters() -> tuple[Converter, ...]:
    points = sorted(metadata.entry_points(group=_GROUP), key=lambda point: point.name)
    return tuple(point.load() for point in points)


def _names() -> str:
    return ", ".join(converter.name for converter in _converters())
