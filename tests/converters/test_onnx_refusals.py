"""Unsupported and damaged models get one clear line, and nothing else ever escapes."""

import gzip
import warnings

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper

import jaxtrust as jt
from jaxtrust_converters.onnx._rules import RULES
from tests.converters.onnx_models import model_of, node, normal, refusal, run

F = np.float32


def classifier():
    nodes = [
        node("Conv", "x k", "c", pads=[1, 0], name="conv"),
        node("MaxPool", "c", "p", kernel_shape=[2]),
        node("Constant", "", "to", value_ints=[0, -1]),
        node("Reshape", "p to", "f"),
        node("Gemm", "f w b", "g", transB=1),
        node("Softmax", "g"),
    ]
    return model_of(nodes, ("n", 1, 3), k=normal(1, 1, 2), w=normal(2, 2), b=normal(2))


def test_everything_unsupported_is_named_at_once_with_its_node():
    branch = helper.make_graph([node("Neg", "x", "n")], "g", [], [onnx.ValueInfoProto(name="n")])
    nodes = [
        node("Dropout", "x _ on", "d", name="drop"),
        node("Hardmax", "d", "a", name="first"),
        node("Hardmax", "a", "b"),
        node("Relu", "b", "c", domain="com.example", name="custom"),
        node("Resize", "c _ s", "r", mode="cubic", name="zoom"),
        node("If", "on", "i", then_branch=branch, else_branch=branch, name="choice"),
        node("MaxPool", "r", "p at", kernel_shape=[1], name="pool"),
        node("Sum", "p at i"),
    ]
    message = refusal(model_of(nodes, (1, 2, 2), on=True, s=F([1, 1, 2])), jt.UnsupportedError)
    for part in (
        "evaluation mode (node 'drop')",
        "Hardmax (node 'first', node #2)",
        "com.example.Relu (node 'custom')",
        "Resize with mode=cubic (node 'zoom')",
        "If (node 'choice')",
        "MaxPool with more than its first output in use (node 'pool')",
    ):
        assert part in message


def test_a_shape_that_depends_on_the_input_is_refused():
    nodes = [node("Cast", "x", "to", to=TensorProto.INT64), node("Reshape", "x to")]
    assert "`shape` computed at run time" in refusal(model_of(nodes, (1,)), jt.UnsupportedError)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_half_precision_is_refused_with_the_fix(dtype):
    as_input = model_of(node("Relu"), (1, 2), dtype=dtype)
    inside = model_of([node("Cast", "x", "h", to=dtype), node("Cast", "h", to=1)], (1, 2))
    for model in (as_input, inside):
        assert "float16, which" in refusal(model, jt.UnsupportedError)
        assert "in float32" in refusal(model)


def test_constants_are_never_rounded_to_fit():
    nodes = [node("Cast", "x", "d", to=TensorProto.DOUBLE), node("Mul", "d k")]
    assert "do not fit" in refusal(model_of(nodes, (1, 2), k=0.1), jt.UnsupportedError)
    large = model_of(node("Less", "x k"), (1, 2), dtype=TensorProto.INT64, k=2**32 + 5)
    assert "do not fit" in refusal(large, jt.UnsupportedError)


MALFORMED = {
    "Nothing in the model defines 'ghost'": [node("Add", "x ghost")],
    "defines 'y' twice": [node("Relu"), node("Neg")],
    "has a cycle": [node("Add", "x y", "a"), node("Relu", "a")],
    "does not depend on any input": [node("Relu", "w")],
    "does not depend on its input": [node("Shape")],
    "wrong number of inputs": [node("Relu", "x x")],
    "input `B` is missing": [node("Add", "x _")],
    "attribute `axis`": [node("Softmax", axis=1.5)],
    "attribute is missing": [node("Concat", "x x")],
    "opset 17 has no such op": [node("Gelu")],
    "axis 2 is outside": [node("Softmax", axis=2)],
    "cannot take the shape": [node("Reshape", "x five")],
    "index is outside": [node("Gather", "x five", axis=1)],
    "MatMul node #0: `dense` cannot take": [node("MatMul", "x w")],
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_malformed_graphs(cause):
    assert cause in refusal(model_of(MALFORMED[cause], (1, 3), w=normal(2, 2), five=[5]))


def test_an_opset_before_7_is_refused_with_the_fix():
    assert "version_converter" in refusal(model_of(node("Relu"), (1, 2), opset=6))


def test_nodes_may_come_in_any_order():
    model, x = classifier(), normal(4, 1, 3)
    expected = run(model, x)
    model.graph.node.reverse()
    np.testing.assert_allclose(jt.convert(model)(x), expected, atol=1e-6)


def test_names_cannot_break_a_message(tmp_path):
    name = "a\nb\x1b[31m\u2028\u202e@@" + "c" * 10_000
    strange = helper.make_node(name, ["x"], ["y"], name=name, domain=name)
    missing = helper.make_node("Relu", [name], ["y"])
    for each in (strange, missing):
        path = tmp_path / "model.onnx"
        path.write_bytes(model_of(each, (1, 2)).SerializeToString().replace(b"@@", b"\xff\xfe"))
        message = refusal(path)
        assert "a\\nb\\x1b" in message
        assert len(message) < 1000


def test_a_file_cut_at_any_byte_is_refused(tmp_path):
    path, whole = tmp_path / "model.onnx", classifier().SerializeToString()
    for content in (whole, gzip.compress(whole)):
        for length in range(len(content)):
            path.write_bytes(content[:length])
            assert refusal(path)
        path.write_bytes(content)
        assert jt.load(path).output_shape == (2,)


def loads_or_is_refused(model):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jt.JaxtrustWarning)
        try:
            outcome = repr(jt.convert(model))
        except jt.InputError as error:
            outcome = str(error)
    assert outcome.isprintable()
    assert len(outcome) < 2000


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXTRUST_MAX_SIZE", "8M")
        yield tmp_path_factory.mktemp("fuzz") / "model.onnx"


@settings(max_examples=300)
@given(edits=st.lists(st.tuples(st.integers(1, 400), st.integers(0, 255)), min_size=1, max_size=3))
def test_damaged_bytes(scratch, edits):
    content = bytearray(classifier().SerializeToString())
    for place, byte in edits:
        content[place % len(content)] = byte
    scratch.write_bytes(content)
    loads_or_is_refused(scratch)


NUMBERS = st.integers(-2, 4) | st.sampled_from([2**31, 2**40, 2**63 - 1, -(2**63)])
SHAPES = st.lists(st.integers(0, 3), max_size=4)
ARRAYS = (
    st.lists(NUMBERS, max_size=8).map(lambda items: np.array(items, np.int64))
    | NUMBERS.map(np.int64)
    | SHAPES.map(lambda shape: normal(*shape) if shape else F(2))
    | st.sampled_from([np.bool_(True), F([np.nan]), F([1, 1, np.inf, 1e30])])
)
ATTRIBUTES = {
    "INT": NUMBERS,
    "INTS": st.lists(NUMBERS, max_size=4),
    "FLOAT": st.floats(width=32),
    "STRING": st.sampled_from(["SAME_UPPER", "VALID", "reflect", "wrap", "nearest", "\n"]),
    "TENSOR": ARRAYS.map(lambda array: onnx.numpy_helper.from_array(np.asarray(array))),
}


@st.composite
def single_nodes(draw):
    """Nodes that fit their op's schema in form, but whose values are arbitrary."""
    op, opset = draw(st.sampled_from(sorted(RULES))), draw(st.sampled_from([9, 13, 18, 24]))
    schema = onnx.defs.get_schema(op, opset := opset if onnx.defs.has(op, opset) else 24)
    count = draw(st.integers(schema.min_input, min(schema.max_input, 5)))
    names = [draw(st.sampled_from(["x", f"c{place}"])) for place in range(count)]
    stored = {name: draw(ARRAYS) for name in names if name != "x"}
    layer = helper.make_node(op, names, ["out"])
    for name, attribute in sorted(schema.attributes.items()):
        if attribute.type.name in ATTRIBUTES and (attribute.required or draw(st.booleans())):
            value = draw(ATTRIBUTES[attribute.type.name])
            layer.attribute.append(helper.make_attribute(name, value, None, attribute.type.value))
    nodes = [layer, node("Cast", "out", "f", to=1), node("ReduceSum", "f", "s"), node("Add", "s x")]
    return model_of(nodes, [size + 1 for size in draw(SHAPES)], opset=opset, **stored)


@settings(max_examples=200)
@given(model=single_nodes())
def test_arbitrary_nodes(scratch, model):
    loads_or_is_refused(model)
