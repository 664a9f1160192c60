import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrust as jt
from jaxtrust.attacks import _optimiser, apgd
from jaxtrust.attacks._threats import THREATS, Region
from tests.small_networks import exact_margin, numpy_logits, random_layers, relu_network

ORDERS = {"linf": np.inf, "l2": 2}


def problem(seed=0, sizes=(6, 12, 5), count=40):
    rng = np.random.default_rng(seed)
    layers, x = random_layers(rng, sizes), rng.random((count, sizes[0]), np.float32)
    layers[0] = (4 * layers[0][0], layers[0][1] - 2 * layers[0][0].sum(axis=0))
    return layers, x, numpy_logits(layers, x).argmax(axis=1)


@pytest.mark.parametrize("norm", ORDERS)
@given(seed=st.integers(0, 2**16), eps=st.sampled_from([0, 1e-7, 0.05, 0.3, 5]))
def test_witnesses_are_allowed_and_misclassified(norm, seed, eps):
    layers, x, y = problem(seed)
    y[:3] = (y[:3] + 1) % 5
    result = apgd(relu_network(layers), x, y, norm=norm, eps=eps, clip=(0, 1), num_steps=20)
    moved = np.float64(result.adversarial) - x
    assert (np.linalg.norm(moved, ORDERS[norm], axis=1) <= eps).all()
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    assert not moved[:3].any()
    assert not moved[result.robust].any()
    assert np.array_equal(
        numpy_logits(layers, result.adversarial).argmax(axis=1) == y, result.robust
    )


@pytest.mark.parametrize(("norm", "dual"), [("linf", 1), ("l2", 2)])
@pytest.mark.parametrize("num_classes", [2, 3, 7])
def test_a_linear_model_breaks_exactly_at_its_boundary(norm, dual, num_classes):
    layers, x, y = problem(sizes=(6, num_classes), count=60)
    kernel, logits = layers[0][0], numpy_logits(layers, x)
    normals = np.linalg.norm(kernel.T[y][:, None] - kernel.T[None], dual, axis=2)
    gaps = logits.max(axis=1, keepdims=True) - logits
    distance = np.where(normals > 0, gaps / np.maximum(normals, 1e-30), np.inf).min(axis=1)
    eps = float(np.median(distance))
    result = apgd(relu_network(layers), x, y, norm=norm, eps=eps)
    assert np.array_equal(result.robust, distance > eps)


def test_it_finds_what_an_exact_solver_finds(kernel_form):
    layers, x, y = problem(count=20)
    breakable = np.array([exact_margin(layers, point, 0.08) < 0 for point in x])
    assert 3 < breakable.sum() < 17
    assert np.array_equal(apgd(relu_network(layers), x, y, eps=0.08).robust, ~breakable)


@pytest.mark.parametrize("loss", ["ce", "dlr", "targeted"])
def test_scaled_logits_do_not_pass_as_robustness(loss):
    layers, x, y = problem()
    scaled = [layers[0], (1e4 * layers[1][0], 1e4 * layers[1][1])]
    plain, loud = (apgd(relu_network(each), x, y, eps=0.1, loss=loss) for each in (layers, scaled))
    assert loud.robust_accuracy <= plain.robust_accuracy + 0.1 < 0.6


def test_the_step_size_is_reviewed_at_the_published_steps():
    x, steps = jnp.zeros(1), jnp.int32(100)
    region = Region(x, x - 1, x + 1, jnp.float32(1))
    step_fn = jax.jit(lambda *args: _optimiser.step(*args, region, steps, THREATS["linf"]))
    state, halved = _optimiser.init(x, region, steps), []
    for count in range(101):
        before, state = state, step_fn(state, _optimiser.Iterate(state.x, jnp.float32(0), x))
        halved += [count] * bool(state.step_size < before.step_size)
    assert halved == [22, 41, 57, 70, 80, 87, 93, 99]


def test_the_result_depends_on_the_seed_and_not_on_the_batching(monkeypatch):
    layers, x, y = problem()
    model = relu_network(layers)
    first, other = (apgd(model, x, y, norm="l2", eps=0.3, seed=seed).adversarial for seed in (1, 2))
    monkeypatch.setenv("JAXTRUST_KERNELS", "accelerator")
    wide = apgd(model, x, y, norm="l2", eps=0.3, seed=1).adversarial
    np.testing.assert_allclose(wide, first, atol=1e-5)
    assert np.abs(first - other).max() > 1e-3


def test_new_radii_weights_sizes_and_losses_do_not_retrace(traces):
    layers, x, y = problem(sizes=(6, 11, 5))
    apgd(relu_network(layers), x, y, eps=0.1)
    assert "advance" in traces
    layers, x, y = problem(seed=1, sizes=(6, 11, 5), count=7)
    model = relu_network(layers)
    traces.clear()
    apgd(model, x, y, eps=0.2, clip=(0, 1), loss="dlr", num_steps=3, seed=5)
    assert not traces


def test_a_bare_function_is_attacked_like_its_network_and_compiled_once():
    layers, x, y = problem()
    model, calls = relu_network(layers), []

    def function(batch):
        calls.append(batch.shape)
        return model(batch)

    result = apgd(function, x, y, eps=0.1)
    assert np.array_equal(result.robust, apgd(model, x, y, eps=0.1).robust)
    calls.clear()
    apgd(function, x, y, eps=0.2)
    assert set(calls) == {(2, *x.shape[1:])}  # only the look at whether its weights have changed


def test_a_single_logit_and_a_single_example():
    model = relu_network([(np.float32([[1], [-1]]), np.float32([0]))])
    assert apgd(model, [[0.7, 0.3]], [1], eps=0.19).robust_accuracy == 1
    assert apgd(model, [[0.7, 0.3]], [1], eps=0.21).robust_accuracy == 0


def test_one_large_feature_does_not_shrink_the_l2_ball():
    result = apgd(lambda x: 5 * x[:, :2], np.float32([[0.6, 0.4, 1e6]]), [0], norm="l2", eps=0.15)
    assert result.robust_accuracy == 0


def test_a_float64_model_is_attacked_in_float64():
    model = relu_network([(np.eye(2), np.zeros(2))], np.float64)
    result = apgd(model, np.array([[1 + 1e-10, 1], [1 + 1e-8, 1]]), [0, 0], eps=1e-9)
    assert result.robust.tolist() == [False, True]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 5 * jnp.round(x), "gradient was zero"),
        (lambda x: 5 * x + jnp.sqrt(0 * x), "or NaN"),
        (lambda x: jax.nn.softmax(x), "look like probabilities"),
    ],
)
def test_useless_gradients_are_reported(function, message):
    with pytest.warns(jt.JaxtrustWarning, match=message):
        result = apgd(function, np.float32([[0.9, 0.1]] * 3), [0, 0, 0], eps=0.1)
    assert message in result.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": "l3"}, "linf, l2"),
        ({"eps": -1}, "`eps`"),
        ({"eps": float("nan")}, "`eps`"),
        ({"clip": (1, 0)}, "low < high"),
        ({"clip": (0, 0.5)}, "outside the range"),
        ({"loss": "targetted"}, "Did you mean 'targeted'"),
        ({"loss": []}, "empty"),
        ({"num_steps": 0}, "`num_steps`"),
        ({"seed": -1}, "`seed`"),
    ],
)
def test_bad_options_are_named(options, message):
    layers, x, y = problem()
    with pytest.raises(jt.InputError, match=message):
        apgd(relu_network(layers), x, y, **{"eps": 0.1, **options})


def test_nan_outputs_are_refused():
    with pytest.raises(jt.InputError, match="NaN or infinite on example 1"):
        apgd(jnp.log, np.float32([[1, 2], [-1, 2]]), [1, 1], eps=0.1)


def test_the_result_is_stored_whole(tmp_path):
    layers, x, y = problem()
    result = apgd(relu_network(layers), x, y, eps=0.1, clip=(0, 1))
    loaded = jt.load_result(result.save(tmp_path / "attack.json"))
    assert loaded.to_dict() == result.to_dict()
    assert np.array_equal(loaded.adversarial, result.adversarial)
    assert "not a proof" in loaded.summary()


@pytest.mark.parametrize(
    ("name", "norm"), [("mnist_certified_cnn", "Linf"), ("cifar10_pgd_cnn", "L2")]
)
@pytest.mark.slow
def test_it_is_as_strong_as_the_reference_on_real_models(shared_data, name, norm):
    import onnxruntime

    folder = shared_data / "images"
    cases = json.loads((folder / "expected.json").read_text())["lp_attacks"]
    (case,) = (each for each in cases if (each["model"], each["norm"]) == (name, norm))
    with np.load(folder / f"{name.split('_')[0]}.npz") as data:
        x, y = data["x_test"][:100], data["y_test"][:100]
    result = apgd(jt.load(folder / f"{name}.onnx"), x, y, norm=norm, eps=case["epsilon"])
    assert np.flatnonzero(result.robust).tolist() == case["robust_indices"]
    session = onnxruntime.InferenceSession(folder / f"{name}.onnx")
    replayed = session.run(None, {"image": result.adversarial})[0].argmax(axis=1)
    assert np.array_equal(replayed == y, result.robust)
