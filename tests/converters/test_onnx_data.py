"""The published networks load with no options, and match onnxruntime on their untouched files."""

import gzip
import json

import numpy as np
import pytest

import jaxtrust as jt
from tests.converters.onnx_models import session_of

BENCHMARKS = (
    *("acasxu", "cifar10_resnet", "collins_rul_cnn", "cora", "dist_shift", "eran", "mnistfc"),
    *("nn4sys", "oval21", "rl_benchmarks", "safenlp", "test", "tllverifybench", "verivital", "vit"),
)
LARGEST = "tllverifybench/onnx/*_NM[46]?_*"
"""From 10 to 67 million weights."""

FOLDED_AWAY = {"cifar10_standard_resnet20": 7 * 16 + 6 * 32 + 6 * 64}
"""The scales of its 19 batch norms were folded into the kernels, so the file lacks them."""


def load_and_compare(path):
    network, content = jt.load(path), path.read_bytes()
    session = session_of(gzip.decompress(content) if path.suffix == ".gz" else content)
    (info,) = session.get_inputs()
    x = np.random.default_rng(7).random((5, *network.input_shape), np.float32)
    rows = x[:, None] if len(info.shape) > 1 else x
    expected = np.stack([session.run(None, {info.name: row})[0].ravel() for row in rows])
    close = {"rtol": 0, "atol": 2e-5 * np.abs(expected).max(), "err_msg": path.name, "strict": True}
    np.testing.assert_allclose(network(x), expected, **close)
    np.testing.assert_allclose(network(x[0]), expected[0], **close)
    assert network.notes == ()
    return network


def test_image_models(shared_data):
    folder = shared_data / "images"
    published = json.loads((folder / "expected.json").read_text())["models"]
    assert {path.stem for path in folder.glob("*.onnx")} == published.keys()
    for name, facts in published.items():
        network = load_and_compare(folder / f"{name}.onnx")
        assert network.num_parameters == facts["parameters"] - FOLDED_AWAY.get(name, 0)
        assert sum(node.op == "transpose" for node in network.graph.nodes) <= 2
        with np.load(folder / f"{name.partition('_')[0]}.npz") as data:
            image = np.float32(data["x_test"][0].transpose(2, 0, 1) / 255)
        np.testing.assert_allclose(network(image), facts["logits_of_test_point_0"], atol=1e-4)


@pytest.mark.parametrize("benchmark", BENCHMARKS)
@pytest.mark.slow
def test_verification_benchmarks(shared_data, benchmark):
    paths = sorted((shared_data / "vnncomp" / benchmark).glob("onnx/*"))
    assert paths
    for path in paths:
        if not path.match(LARGEST):
            load_and_compare(path)


@pytest.mark.slow
def test_the_largest_networks(shared_data):
    paths = sorted(shared_data.glob(f"vnncomp/{LARGEST}"))
    assert paths
    for path in paths:
        load_and_compare(path)


def test_no_benchmark_is_left_out(shared_data):
    assert {path.parent.name for path in shared_data.glob("vnncomp/*/onnx")} == set(BENCHMARKS)
