"""From an ONNX model to a checked `Network`."""

from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from jaxtrust.core import InputError
from jaxtrust.models import GraphBuilder, Network
from jaxtrust_converters.onnx._emitter import Emitter
from jaxtrust_converters.onnx._lowering import lower
from jaxtrust_converters.onnx._source import read_source
from jaxtrust_converters.onnx._support import find_gaps
from jaxtrust_converters.onnx._tensors import TensorReader, dtype_of


def load(content: bytes, path: Path, *, example: Any = None) -> Network:
    """Converts the content of the file at `path`."""
    try:
        model = onnx.ModelProto.FromString(content)
    except DecodeError:
        raise InputError(f"{path} is not a whole ONNX file. Copy it again.") from None
    return convert(model, example=example, folder=path.parent)


def convert(model: onnx.ModelProto, *, example: Any = None, folder: Path | None = None) -> Network:
    """Converts a model, whose external data lies in `folder`."""
    source, reader = read_source(model), TensorReader(folder)
    declared = source.sole_input().type.tensor_type
    shape = tuple(dim.dim_value or 1 for dim in declared.shape.dim)
    batched = len(shape) > 1 and shape[0] == 1
    builder = GraphBuilder(shape[batched:], dtype_of(declared.elem_type, "The input"))
    emit = Emitter(builder, source.opset, reader.budget)
    y = lower(emit, source, reader, emit.reshape(builder.input, shape), find_gaps(source))
    y = emit.reshape(y, y.shape[batched and y.shape[:1] == (1,) :])
    return builder.build(emit.value(y), notes=source.notes)
