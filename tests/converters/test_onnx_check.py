"""The check refuses wrong conversions, passes honest ones, and is never skipped in silence."""

import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest

import jaxtrust as jt
from jaxtrust_converters.onnx._rules import RULES
from tests.converters.onnx_models import model_of, node, normal, refusal

F = np.float32
FAULTS = {
    "slightly scaled": lambda emit, x: emit.op("mul", emit.op("relu", x), 1.0002),
    "wrong for negatives": lambda emit, x: emit.op("leaky_relu", x, slope=1e-3),
    "wrong for large values": lambda emit, x: emit.op("minimum", emit.op("relu", x), 100),
    "not a number": lambda emit, x: emit.op("mul", x, np.nan),
    "wrong shape": lambda emit, x: emit.reshape(emit.op("relu", x), (1, 2, 4)),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_a_wrong_rule_is_caught_at_any_scale(monkeypatch, fault, scale):
    monkeypatch.setitem(RULES, "Relu", FAULTS[fault])
    model = model_of([node("Relu", "x", "r"), node("Mul", "r k")], ("n", 8), k=F(scale))
    message = refusal(model, jt.UnsupportedError)
    assert "does not match onnxruntime" in message
    assert ("has shape" if fault == "wrong shape" else "differ by") in message


def test_a_saturated_softmax_does_not_hide_wrong_logits(monkeypatch):
    monkeypatch.setitem(RULES, "Relu", lambda emit, x: x)
    nodes = [node("Relu", "x", "r"), node("Add", "r lead", "z"), node("Softmax", "z")]
    assert "logits" in refusal(model_of(nodes, (1, 3), lead=F([1000, 0, 0])), jt.UnsupportedError)


def test_the_example_is_checked_too(monkeypatch):
    monkeypatch.setitem(RULES, "Abs", lambda emit, x: emit.op("minimum", emit.op("abs", x), 500))
    model = model_of(node("Abs"), ("n", 2))
    assert jt.convert(model).notes == ()
    assert "differ by 100" in refusal(model, example=[[600, 0]])


def test_rounding_that_cancellation_magnifies_is_tolerated():
    w = normal(500, 40)
    kernel = np.concatenate([w, w * F(1 + 1e-4)], axis=1)
    nodes = [node("MatMul", "x w", "h"), node("MatMul", "h signs")]
    model = model_of(nodes, ("n", 500), w=kernel, signs=np.repeat(F([[1], [-1]]), 40, axis=0))
    assert jt.convert(model).notes == ()


def test_inputs_off_the_models_domain_are_tolerated():
    nodes = [node("Log", "x", "l"), node("MaxPool", "l", kernel_shape=[2])]
    assert jt.convert(model_of(nodes, ("n", 2, 8))).notes == ()


def test_inputs_that_the_source_rejects_are_left_out():
    nodes = [node("Cast", "x", "at", to=onnx.TensorProto.INT64), node("Gather", "table at")]
    network = jt.convert(model_of(nodes, ("n", 6), table=normal(5, 2)))
    assert (network.notes, network.num_parameters) == ((), 10)


def test_a_logarithm_of_an_underflowing_softmax_is_tolerated():
    network = jt.convert(model_of([node("Softmax", "x", "p"), node("Log", "p")], ("n", 50)))
    np.testing.assert_array_equal(network.logits(normal(50)), normal(50))


@pytest.mark.parametrize("opset", [onnx.defs.onnx_opset_version(), 99])
def test_versions_newer_than_onnxruntime_are_still_checked(monkeypatch, opset):
    model = model_of(node("Relu"), ("n", 8), opset=opset)
    model.ir_version = 99
    assert jt.convert(model).notes == ()
    monkeypatch.setitem(RULES, "Relu", FAULTS["slightly scaled"])
    assert "does not match" in refusal(model)


UNCHECKABLE = {
    "cannot run": [node("Conv", "x w", auto_pad="SAME_UPPER", dilations=[2])],
    "no output is finite": [node("Sub", "x far", "d"), node("Sqrt", "d")],
}


@pytest.mark.parametrize("reason", UNCHECKABLE)
def test_a_check_that_cannot_be_made_warns_and_leaves_a_note(reason, capfd):
    model = model_of(UNCHECKABLE[reason], ("n", 2, 8), w=normal(1, 2, 3), far=F(1e4))
    with pytest.warns(jt.JaxtrustWarning, match=reason) as caught:
        network = jt.convert(model)
    assert network.notes == (str(caught[0].message),)
    assert capfd.readouterr() == ("", "")


def test_a_model_that_onnxruntime_finds_invalid_is_refused():
    assert "not valid ONNX" in refusal(model_of(node("Add", "x k"), ("n", 2), k=[1, 2]))


def test_a_load_compiles_once_and_other_weights_not_at_all(caplog):
    nodes = [node("Gemm", "x w", "h"), node("Softmax", "h")]
    with jax.log_compiles():
        jt.convert(model_of(nodes, ("n", 13), w=normal(13, 11)))
        jt.convert(model_of(nodes, ("n", 13), w=normal(13, 11, seed=1)))
    assert sum(message.startswith("Compiling") for message in caplog.messages) == 1


def test_the_entry_point_imports_no_onnx():
    code = "import sys, jaxtrust_converters.onnx; print({'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
