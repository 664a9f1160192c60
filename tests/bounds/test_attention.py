"""Bounds through softmax and attention, against onnxruntime and exact arithmetic."""

import functools
import itertools

import jax
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from scipy import optimize, special

import jaxtrust as jt
from jaxtrust.bounds import Ascent, Box, sketch_of, suits_zonotopes
from jaxtrust.bounds._rules import RULES
from jaxtrust.core import Status
from jaxtrust.verify import Objective, verify
from jaxtrust.verify._problem import problem_of
from jaxtrust.verify._sketch_search import search_sketches

SEEDS = st.integers(0, 2**16)
SHAPE = (1, 3, 3)


def onnx_model(nodes, weights, shape, output_shape):
    graph = helper.make_graph(
        nodes,
        "test",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape[1:]])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", *output_shape])],
        [numpy_helper.from_array(np.float32(value), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)


def runtime_of(proto):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    return lambda x: np.float64(session.run(None, {"x": np.float32(x)})[0])


def transformer(seed, *, activation="Relu", mask=0.0, sharpness=1.0, norm=False):
    """Gives two blocks of attention and a feed-forward layer: the network, and its runtime."""
    rng, nodes, weights = (
        np.random.default_rng(seed),
        [],
        {"mask": np.triu(np.full((3, 3), mask), 1)},
    )

    def op(name, *inputs, **attributes):
        nodes.append(helper.make_node(name, inputs, [f"v{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def dense(x, scale=1.0):
        weights[name := f"w{len(weights)}"] = scale * rng.normal(size=(3, 3)) / 2
        return op("MatMul", x, name)

    x = "x"
    weights |= {"gain": np.ones(3)} if norm else {}
    for _ in range(2):
        scores = op("MatMul", dense(x, sharpness), op("Transpose", dense(x), perm=[0, 2, 1]))
        x = op("Add", x, op("MatMul", op("Softmax", op("Add", scores, "mask")), dense(x)))
        hidden = dense(op("LayerNormalization", x, "gain", epsilon=0.1) if norm else x)
        x = op("Add", x, dense(op(activation, hidden)))
    nodes.append(helper.make_node("Flatten", [x], ["y"]))
    proto = onnx_model(nodes, weights, SHAPE, [9])
    return jt.convert(proto), runtime_of(proto)


def samples_of(rng, lower, upper, count=2000):
    """Half of all entries are at an end of their range."""
    shares = np.clip(rng.uniform(-0.5, 1.5, (count, *lower.shape)), 0, 1)
    return np.clip(np.float32(lower + shares * (upper - np.float64(lower))), lower, upper)


@functools.cache
def rule_and_runtime(op):
    name = {"softmax": "Softmax", "log_softmax": "LogSoftmax"}[op]
    proto = onnx_model([helper.make_node(name, ["x"], ["y"])], {}, (1, 4), [4])

    @jax.jit
    def enclose(box):
        operands = jax.tree.map(lambda end: end[:, None].repeat(4, 1), box)
        enclosure = RULES[op].enclose(operands, axis=0)
        return enclosure, RULES[op].error(operands, enclosure.box, 2.0**-24)

    return enclose, runtime_of(proto)


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("op", ["softmax", "log_softmax"])
@settings(max_examples=150)
@given(
    seed=SEEDS,
    level=st.sampled_from([0.0, 80.0, -1e4]),
    spread=st.sampled_from([0.0, 1.0, 10.0, 100.0, 1e4]),
    radius=st.sampled_from([0.0, 1e-4, 0.1, 1.0, 30.0, 1e3]),
)
def test_planes_hold_the_exact_and_the_computed_value(op, seed, level, spread, radius):
    rng, (enclose, runtime_fn) = np.random.default_rng(seed), rule_and_runtime(op)
    centre, radii = level + spread * rng.normal(size=4), radius * rng.random(4) ** 3
    box = Box(np.float32(centre - radii), np.float32(centre + radii))
    (range_, below, above, *_), error = jax.tree.map(np.float64, enclose(box))
    x = np.float64(samples_of(rng, *box, 200))
    exact = getattr(special, op)(x, axis=1)
    assert (abs(runtime_fn(x) - exact) <= error).all()
    # The rounding of each plane's own sum is left to the caller, and so is underflow.
    slack = 2.0**-21 * (abs(x) @ abs(below.slopes) + abs(exact)) + 1e-36
    assert (np.maximum(range_.lower, x @ below.slopes + below.intercept) <= exact + slack).all()
    assert (np.minimum(range_.upper, x @ above.slopes + above.intercept) >= exact - slack).all()
    if radius == 0.1 and spread <= 1 and not level:
        assert (above.intercept - below.intercept < 4 * radius**2).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "options", "exact_fn"),
    [
        ("erf", {}, special.erf),
        ("gelu", {"approximate": False}, lambda x: x * special.ndtr(x)),
        (
            "gelu",
            {"approximate": True},
            lambda x: x * special.expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        ),
        ("exp", {}, np.exp),
        ("sqrt", {}, np.sqrt),
    ],
)
def test_curves_stay_between_their_lines_on_ranges_of_every_size(op, options, exact_fn):
    rng = np.random.default_rng(0)
    centres, radii = 10 ** rng.uniform(-5, 1.6 if op == "exp" else 4, (2, 3000))
    ends = centres * rng.choice([-1, 1], 3000) + [-radii, radii]
    box = Box(*np.float32(np.sort(abs(ends), 0) if op == "sqrt" else ends)[:, None])
    rule, x = RULES[op], np.linspace(*np.float64(box)[:, 0], 500)
    enclosure = jax.jit(functools.partial(rule.enclose, **options))(box)
    range_, below, above, *_ = jax.tree.map(np.float64, enclosure)
    y, slack = exact_fn(x), 2.0**-20 * (abs(below.slopes) * box.magnitude + range_.magnitude)
    slack += 2.0**-20 * box.magnitude * (op == "gelu")
    assert (np.maximum(range_.lower, below.slopes * x + below.intercept) <= y + slack).all()
    assert (np.minimum(range_.upper, above.slopes * x + above.intercept) >= y - slack).all()
    gaps = np.ptp(y - below.slopes * x, axis=0)
    assert (above.intercept - below.intercept <= 1.1 * gaps + 8 * slack + 0.08).all()


def test_a_square_converts_to_a_product_which_has_a_rule():
    proto = onnx_model([helper.make_node("Pow", ["x", "two"], ["y"])], {"two": 2}, (1, 4), [4])
    ops = {node.op for node in jt.convert(proto).graph.nodes}
    assert ops & {"mul", "pow"} == {"mul"}


@functools.cache
def variant(name):
    options = {
        "plain": {},
        "masked": {"mask": -1e9},
        "sharp": {"sharpness": 30.0},
        "gelu": {"activation": "Gelu", "norm": True},
        "leaky": {"activation": "LeakyRelu"},
    }
    return transformer(1, **options[name])


@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize(
    "name",
    [
        "plain",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("masked", "sharp", "gelu", "leaky")),
    ],
)
@settings(max_examples=20)
@given(seed=SEEDS, radius=st.sampled_from([0.0, 1e-6, 1e-3, 0.03, 0.2, 1.0, 50.0]))
def test_bounds_hold_onnxruntimes_outputs_and_are_tight_on_small_boxes(name, seed, radius):
    (model, runtime_fn), rng = variant(name), np.random.default_rng(seed)
    centre, rows = rng.normal(size=SHAPE[1:]), np.vstack([np.eye(9), rng.normal(size=(4, 9))])
    radii = radius * (rng.random(centre.shape) < rng.choice([0.2, 1]))
    box = np.float32(centre - radii), np.float32(centre + radii)
    assert suits_zonotopes(model.graph)
    lower, upper = jt.bounds.crown(model, *box, rows=np.float32(rows))
    values = runtime_fn(samples_of(rng, *box)) @ np.float32(rows).T
    assert (lower <= values).all()
    assert (values <= upper).all()
    assert np.isfinite([lower, upper]).all() or (name in ("gelu", "sharp") and radius > 0.03)
    if radius <= 1e-3 and name != "sharp":
        assert (upper - lower).sum() < 1.5 * np.ptp(values, axis=0).sum() + 0.1


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@pytest.mark.parametrize("op", ["matmul", "softmax"])
@settings(max_examples=60)
@given(seed=SEEDS, radius=st.sampled_from([0.01, 0.3, 2.0, 40.0]), num_free=st.integers(1, 6))
def test_one_op_strays_from_its_linear_part_by_no_more_than_its_form_allows(
    op, seed, radius, num_free
):
    rng, builder = np.random.default_rng(seed), jt.models.GraphBuilder((6,))
    kernels = np.float32(rng.normal(size=(2, 6, 16)))
    a, b = (builder.reshape(builder.dense(builder.input, each), (4, 4)) for each in kernels)
    value = builder.op(op, a, b) if op == "matmul" else builder.op(op, a, axis=0)
    centre, radii = rng.normal(size=6), radius * np.where(np.arange(6) < num_free, 1, 1e-6)
    box = Box(centre - radii, centre + radii)
    rows, level, rest, _ = sketch_of(builder.build(value), box, lambda: False).logits
    symbols = np.clip(rng.uniform(-3, 3, (1000, 6)), -1, 1)
    a, b = ((centre + radii * symbols) @ kernels).reshape(2, -1, 4, 4)
    exact = (a @ b if op == "matmul" else special.softmax(a, axis=1)).reshape(-1, 16)
    strays = abs(exact - level - symbols @ rows[:, :6].T)
    allowed = abs(rows[:, 6:]).sum(1) + rest
    assert (strays <= allowed).all()
    assert op != "matmul" or (allowed <= 10 * strays.max(0) + 0.01).mean() > 0.5


@pytest.mark.usefixtures("unoptimised")
def test_overflow_proves_nothing():
    lower, upper = jt.bounds.crown(variant("plain")[0], np.zeros((3, 3)), np.full((3, 3), 1e20))
    assert np.isneginf(lower).all()
    assert np.isposinf(upper).all()


@pytest.mark.slow
@pytest.mark.usefixtures("unoptimised")
@settings(max_examples=8)
@given(seed=SEEDS)
def test_a_sketchs_bounds_approach_its_linear_programs_from_below(seed):
    rng = np.random.default_rng(seed)
    centre = 0.05 * rng.normal(size=(3, 3))
    sketch = sketch_of(variant("plain")[0], Box(centre - 0.02, centre + 0.02), lambda: False)
    z, places, _, _, slopes, heights = sketch.hinges
    goal, own = sketch.functions(rng.normal(size=(1, 9))), np.zeros_like(z.rows)
    own[np.arange(len(places)), places] = heights / 2
    # Each ReLU's output is at least 0 and at least its input, and equals one of them once split.
    rows = np.stack([own + tilt[:, None] * z.rows for tilt in (slopes, slopes - 1)])
    levels = np.stack([heights / 2 + tilt * z.centre for tilt in (slopes, slopes - 1)])
    for chosen in itertools.product([-1, 0, 1], repeat=min(2, len(places))):
        sides = np.int8([[*chosen, *[0] * (len(places) - len(chosen))]])
        is_equal = np.concatenate([sides < 0, sides > 0])
        program = optimize.linprog(
            goal.rows[0],
            np.vstack([*-rows, rows[is_equal]]),
            np.hstack([*levels, -levels[is_equal]]),
            bounds=(-1, 1),
        )
        least = program.fun + goal.centre[0] if program.success else np.inf
        found = Ascent(sketch)(goal, sides, np.zeros(sides.shape, np.float32), 40).bounds[0]
        assert sketch.bound(goal, rng.normal(size=sides.shape), sides)[0] <= least
        assert found <= least
        assert found > least - 0.01 or any(chosen)


def objective_near_the_minimum(margin):
    """Gives `y > its least sampled value - margin`, beside a case that is easy to prove."""
    (model, runtime_fn), rng = variant("plain"), np.random.default_rng(0)
    box = np.full((2, 3, 3), [[[-0.02]], [[0.02]]], np.float32)
    corners = np.float32(list(itertools.product([-0.02, 0.02], repeat=9))).reshape(-1, 3, 3)
    least = runtime_fn(np.concatenate([corners, samples_of(rng, *box)]))[:, 0].min()
    objective = Objective(model, np.moveaxis(box, 0, -1))
    out = objective.output_vars
    objective.add_constraints([out[1] < 99, out[0] > least - margin])
    return objective


@pytest.mark.usefixtures("unoptimised")
def test_branching_proves_what_the_root_cannot_and_no_more():
    result = verify(objective_near_the_minimum(0.003))
    assert result.safe
    assert result.max_depth > 0
    problem = problem_of(objective_near_the_minimum(-1e-5))
    left = search_sketches(problem._replace(confirm_fn=lambda *_: None), np.inf, lambda: False)
    assert (left.bounds > 0).tolist() == [True, False]
    assert left.of(problem).limits.tolist() == problem.limits[1:].tolist()
    assert verify(objective_near_the_minimum(-1e-3)).status == Status.UNSAFE
