"""Files that ask for too much, or reach outside their folder, tried under a memory cap."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import jaxtrust as jt
from tests.converters.onnx_models import model_of, node, normal, refusal

F, HUGE = np.float32, 2**20
WEIGHTS = F([1, 2, 3])
LOADER = """
import json, re, resource, sys
from pathlib import Path
import jaxtrust as jt

folder = Path(sys.argv[1])
jt.load(folder / "valid.onnx")  # JAX and onnxruntime reserve their address space
used = int(re.search(r"VmSize:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
outcomes = {}
for path in folder.glob("*.onnx"):
    try:
        outcomes[path.stem] = repr(jt.load(path, max_size="64M" if "total" in path.stem else None))
    except jt.InputError as error:
        outcomes[path.stem] = str(error)
print(json.dumps(outcomes))
"""


def adding(nodes, **stored):
    """A model that adds the sum of `c` to its input."""
    total = [node("Cast", "c", "f", to=1), node("ReduceSum", "f", "s"), node("Add", "x s")]
    return model_of([*nodes, *total], (1, 3), **stored)


def external(location, dims=(3,), **entries):
    model = model_of(node("Mul", "x w"), (1, 3))
    tensor = model.graph.initializer.add(name="w", dims=dims, data_type=TensorProto.FLOAT)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return model


def absent(dims):
    model = adding([])
    model.graph.initializer.add(name="c", dims=dims, data_type=TensorProto.FLOAT)
    return model


def sparse():
    model, parts = adding([]), [(F([1]), "c"), (np.array([0]), "at")]
    tensors = (numpy_helper.from_array(*part) for part in parts)
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*tensors, (HUGE, HUGE)))
    return model


def chain(first, op, length, shape, **stored):
    steps = [node(op, f"t{index}", f"t{index + 1}") for index in range(length)]
    return adding([first, *steps, node("Identity", f"t{length}", "c")], to=shape, **stored)


def empty_nodes():
    """A graph of 2**26 bytes, which would be parsed into several GiB."""
    return b"\x08\x08\x3a\x80\x80\x80\x20" + b"\x0a\x00" * 2**25


def oversized():
    square, one = [HUGE, HUGE], F([[1]])
    wide = {"row": np.ones((1, 2**16), F), "column": np.ones((2**16, 1), F)}
    return {
        "input": model_of(node("Relu"), (1, HUGE, HUGE)),
        "fixed batch": model_of(node("Relu"), (2**40, 2)),
        "declared tensor": absent(square),
        "sparse tensor": sparse(),
        "external tensor": external("weights.bin", square),
        "constant of shape": adding([node("ConstantOfShape", "to", "c")], to=square),
        "overflowing shape": adding([node("ConstantOfShape", "to", "c")], to=[2**62, 2**62, 4]),
        "expand": adding([node("Expand", "a to", "c")], a=one, to=square),
        "expand input": adding([node("Expand", "x to", "c")], to=[HUGE, HUGE, 3]),
        "tile": adding([node("Tile", "a to", "c")], a=one, to=square),
        "range": adding([node("Range", "a b d", "c")], a=0, b=2**40, d=1),
        "pad": adding([node("Pad", "a to", "c")], a=one, to=[0, 0, *square]),
        "pad edge": adding([node("Pad", "x to", "c", mode="edge")], to=[0, 0, 0, 2**40]),
        "broadcast": adding([node("Add", "row column", "c")], **wide),
        "product": adding([node("MatMul", "column row", "c")], **wide),
        "gather": adding([node("Gather", "row at", "c")], at=np.zeros(2**16, np.int32), **wide),
        "concat": adding([node("Concat", "row " * 2**13, "c", axis=0)], **wide),
        "resize": adding([node("Resize", "x _ k", "c")], k=F([1, 1e12])),
        "conv padding": model_of(
            node("Conv", "x k", pads=[HUGE] * 4, strides=square), (1, 1, 2, 2), k=one[None, None]
        ),
        "total of constants": chain(node("ConstantOfShape", "to", "t0"), "Neg", 100, [2**22]),
        "total of values": chain(node("Expand", "x to", "t0"), "Neg", 100, [2**20, 3]),
    }


def broken(folder):
    outside = folder.parent / "secret.bin"
    return {
        "cycle": (model_of([node("Add", "x y", "a"), node("Relu", "a")], (1, 3)), "has a cycle"),
        "no data": (absent([2**27]), "does not hold the values"),
        "negative size": (absent([-1, -1]), "impossible shape"),
        "absolute path": (external(outside), "inside the model's folder"),
        "absolute path inside": (external(folder / "weights.bin"), "inside the model's folder"),
        "parent": (external("../secret.bin"), "inside the model's folder"),
        "link": (external("link.bin"), "inside the model's folder"),
        "linked folder": (external("up/secret.bin"), "inside the model's folder"),
        "link to itself": (external("loop.bin"), "'loop.bin'"),
        "null byte": (external("a\0b"), "no valid path"),
        "pipe": (external("pipe"), "not a regular file"),
        "no location": (external(""), "not a regular file"),
        "missing": (external("gone.bin"), "cannot be read"),
        "late offset": (external("weights.bin", offset=4), "offset and length"),
        "negative offset": (external("weights.bin", offset=-4), "offset and length"),
        "word as offset": (external("weights.bin", offset="x"), "offset and length"),
        "long length": (external("weights.bin", length=2**50), "offset and length"),
    }


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits") / "models"
    folder.mkdir()
    for path in (folder / "weights.bin", folder.parent / "secret.bin"):
        path.write_bytes(WEIGHTS.tobytes())
    for link, target in {"link.bin": "../secret.bin", "up": "..", "loop.bin": "loop.bin"}.items():
        (folder / link).symlink_to(target)
    os.mkfifo(folder / "pipe")
    return folder


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is set through /proc")
@pytest.mark.slow
def test_each_is_refused_in_one_line_under_a_memory_cap(folder):
    cases = {name: (model, "over the size limit") for name, model in oversized().items()}
    cases |= broken(folder) | {"valid": (external("weights.bin"), "Network((3,) -> (3,)")}
    files = {name: (model.SerializeToString(), cause) for name, (model, cause) in cases.items()}
    files |= {
        "gzip bomb": (gzip.compress(b"\x08" * 2**24) * 200, "over the size limit"),
        "empty nodes": (gzip.compress(empty_nodes()), "once parsed, needs"),
        "truncated": (files["valid"][0][:40], "cut short"),
        "huge field": (b"\x08\x08\x3a\xff\xff\xff\xff\x07", "cut short"),
        "zip": (b"PK\x03\x04", "a zip archive"),
        "text": (b"a,b\n1,2\n", "not a model"),
    }
    for name, (content, _) in files.items():
        (folder / f"{name}.onnx").write_bytes(content)
    command = [sys.executable, "-W", "error", "-c", LOADER, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    outcomes = json.loads(done.stdout)
    assert {n: outcomes[n] for n, (_, cause) in files.items() if cause not in outcomes[n]} == {}
    assert all(outcome.isprintable() for outcome in outcomes.values())


def test_external_data_inside_the_folder_loads(tmp_path):
    (tmp_path / "data").mkdir()
    stored = {"w": normal(3, 3), "b": normal(3)}
    constant = node("Constant", "", "k", value=numpy_helper.from_array(WEIGHTS, "k"))
    model = model_of([node("Gemm", "x w b", "g"), constant, node("Mul", "g k")], (1, 3), **stored)
    options = {"location": "data/weights.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **options)
    assert (tmp_path / "data" / "weights.bin").stat().st_size >= 60
    expected = (WEIGHTS @ stored["w"] + stored["b"]) * WEIGHTS
    np.testing.assert_allclose(jt.load(tmp_path / "model.onnx")(WEIGHTS), expected, rtol=1e-5)


def test_a_model_in_memory_reads_no_file(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert "not loaded" in refusal(external("weights.bin"))


def test_the_limit_can_be_set(tmp_path):
    onnx.save(adding([node("ConstantOfShape", "to", "c")], to=[1000]), tmp_path / "model.onnx")
    with pytest.raises(jt.InputError, match="over the size limit of 2 KiB"):
        jt.load(tmp_path / "model.onnx", max_size="2k")
    assert jt.load(tmp_path / "model.onnx", max_size="1M").input_shape == (3,)


def test_a_model_and_its_data_may_be_links_into_one_folder(tmp_path):
    proto = model_of([node("Mul", "x w")], (1, 3), w=WEIGHTS)
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(proto, snapshot / "m.onnx", **options)
    for number, name in enumerate(("m.onnx", "m.data")):
        (snapshot / name).symlink_to((snapshot / name).rename(blobs / str(number)))
    assert jt.load(snapshot / "m.onnx")(np.ones(3, F)).tolist() == WEIGHTS.tolist()
    (snapshot / "m.data").unlink()
    (snapshot / "m.data").symlink_to((blobs / "1").rename(tmp_path / "elsewhere"))
    with pytest.raises(jt.InputError, match="inside the model's folder"):
        jt.load(snapshot / "m.onnx")
