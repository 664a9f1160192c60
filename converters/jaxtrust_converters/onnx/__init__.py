"""The ONNX converter. `onnx` and `onnxruntime` are imported when the first model arrives."""

import sys
from pathlib import Path
from typing import Any

from jaxtrust.models import Converter, Network

__all__ = ["CONVERTER"]


def _claims_file(content: bytes) -> bool:
    # The format has no magic number, but its first field is the IR version: tag 8, then a byte.
    return content[:1] == b"\x08" and content[1:2] < b"\x80"


def _claims_object(obj: Any) -> bool:
    return isinstance(obj, getattr(sys.modules.get("onnx"), "ModelProto", ()))


def _load(content: bytes, path: Path, *, example: Any = None) -> Network:
    from jaxtrust_converters.onnx._convert import load

    return load(content, path, example=example)


def _convert_object(obj: Any, *, example: Any = None) -> Network:
    from jaxtrust_converters.onnx._convert import convert

    return convert(obj, example=example)


CONVERTER = Converter(
    name="ONNX",
    claims_file=_claims_file,
    load=_load,
    claims_object=_claims_object,
    convert=_convert_object,
)
