"""Attacks written in PyTorch, and LPIPS against a PyTorch computation."""

import re
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest

import jaxtrust as jt
from jaxtrust.attacks import threats
from jaxtrust.attacks.threats import _resnet

torch = pytest.importorskip("torch")
functional = torch.nn.functional

RNG = np.random.default_rng(0)
WEIGHTS = np.float32(RNG.normal(size=(6 * 7 * 3, 2)))
X = np.float32(RNG.uniform(0.4, 0.6, (30, 6, 7, 3)))


def model(batch):
    return (batch.reshape(len(batch), -1) - 0.5) @ WEIGHTS


Y = model(X).argmax(axis=1)


class Step(torch.nn.Module):
    def __init__(self, model, bound):
        super().__init__()
        self.model, self.bound = model, bound

    def forward(self, inputs, labels):
        assert inputs.shape[1:] == (3, 6, 7)
        inputs = inputs.to(next(self.model.parameters()).device).requires_grad_()
        functional.cross_entropy(self.model(inputs), labels).backward()
        return (inputs + self.bound * inputs.grad.sign()).clamp(0, 1)


def test_a_module_finds_the_closed_form_on_a_channels_last_jax_model():
    config = {"Mine": {"end": 0.01, "step": 0.001}}
    result = jt.robustness.evaluate_bin(
        model, None, (X, Y), 7, config=config, attacks={"Mine": Step}
    )
    radii = np.abs(np.diff(model(X))[:, 0]) / np.abs(np.diff(WEIGHTS)).sum()
    assert (result.num_survived["Mine"] == np.minimum(radii // 0.001, 10)).all()
    assert "cannot check" in result.summary()


def test_the_manuals_two_attacks_run_from_its_configs(tmp_path):
    text = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    for name, code in re.findall(r"Save this as `(.*?)`:\s+```python\n(.*?)```", text, re.DOTALL):
        (tmp_path / name).write_text(code)
    (tmp_path / "config.yml").write_text("".join(re.findall("```yaml\n(.*?)```", text, re.DOTALL)))
    result = jt.robustness.evaluate_bin(model, None, (X, Y), config=tmp_path / "config.yml")
    radii = np.abs(np.diff(model(X))) / np.abs(np.diff(WEIGHTS)).sum()
    assert (result.num_survived["Step"] == (radii > [[2 / 255, 8 / 255]]).sum(axis=1)).all()
    assert result.accuracies["Shadow"]["0.1"] > result.accuracies["Shadow"]["0.5"]


def test_a_module_that_meets_zero_gradients_warns():
    with pytest.warns(jt.JaxtrustWarning, match="gradient was zero"):
        threats.attack(lambda b: model(jnp.round(b * 999) / 999), X, Y, threat=Step, strength=0.1)


def test_a_module_whose_loss_saturates_on_some_images_warns():
    gaps = 300 * np.abs(np.diff(model(X)))[:, 0]
    assert gaps.min() < 10 < 110 < gaps.max()
    rows = (gaps < 10) | (gaps > 110)
    with pytest.warns(jt.JaxtrustWarning, match="gradient was zero"):
        threats.attack(lambda b: 300 * model(b), X[rows], Y[rows], threat=Step, strength=0.1)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda self, x, y: x + 1, "from 0 to 1"),
        (lambda self, x, y: x * torch.nan, "finite"),
        (lambda self, x, y: x[:, 0], "of shape"),
        (lambda self, x: x, "must be built as"),
    ],
)
def test_a_faulty_module_is_refused(forward, message):
    with pytest.raises(jt.InputError, match=message):
        threats.attack(model, X, Y, threat=type("Bad", (Step,), {"forward": forward}), strength=0.1)


def distance(maps, others):
    def embed(maps):
        parts = (functional.normalize(m, dim=1).flatten(1) / m[0, 0].numel() ** 0.5 for m in maps)
        return torch.cat(list(parts), dim=1)

    return (embed(maps) - embed(others)).norm(dim=1).detach().numpy()


@pytest.mark.slow
def test_the_default_features_are_those_of_the_resnet():
    stored = {key: torch.tensor(value) for key, value in _resnet._download().items()}

    def layer(x, conv, norm, stride):
        kernel = stored[f"{conv}.weight"]
        parts = (
            stored[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")
        )
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return functional.batch_norm(x, *parts)

    def maps(x):
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        found = [layer((torch.tensor(x) - mean) / std, "conv1", "bn1", 2).relu()]
        x = functional.max_pool2d(found[0], 3, 2, 1)
        for name, stride in [("layer1.0", 1), ("layer1.1", 1), ("layer2.0", 2), ("layer2.1", 1)]:
            inner = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
            if stride > 1:
                x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
            x = (layer(inner, f"{name}.conv2", f"{name}.bn2", 1) + x).relu()
            found.append(x)
        return found

    x, other = np.float32(RNG.uniform(size=(2, 3, 3, 21, 32)))
    found = threats.LPIPS().distance(x, other)
    np.testing.assert_allclose(found, distance(maps(x), maps(other)), rtol=1e-4)


def test_a_networks_features_are_its_convolutions_relus(shared_data):
    proto = onnx.load(shared_data / "images/cifar10_pgd_cnn.onnx")
    names = [node.output[0] for node in proto.graph.node if node.op_type == "Relu"][:2]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    pair = np.float32(RNG.uniform(size=(2, 3, 3, 32, 32)))
    maps = (list(map(torch.tensor, session.run(names, {"image": x}))) for x in pair)
    found = threats.LPIPS(shared_data / "images/cifar10_pgd_cnn.onnx").distance(*pair)
    np.testing.assert_allclose(found, distance(*maps), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [threats.LPA(), threats.PPGD()], ids=["LPA", "PPGD"])
def test_lpips_witnesses_reach_the_bound_that_pytorch_measures_and_no_further(optimizer):
    kernel = np.float32(np.random.default_rng(1).normal(size=(3, 8)))
    threat = threats.LPIPS(lambda images: [abs((images - 0.5) @ kernel + 0.1)])
    threat.optimizer = optimizer
    result = threats.attack(model, X, Y, threat=threat, strength=0.02)
    maps = (torch.tensor(threat.network(x)[0]).permute(0, 3, 1, 2) for x in (X, result.adversarial))
    assert 0.017 < distance(*([each] for each in maps)).max() <= 0.02
    assert result.robust_accuracy < 0.8
