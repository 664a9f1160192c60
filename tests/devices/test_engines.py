"""Every engine on the device at hand, against a CPU, PyTorch and a second run of its own."""

import jax
import numpy as np
import optax
import pytest

import jaxtrust as jt
from jaxtrust.auditing import doctor
from jaxtrust.core import one_cpu_device

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pictures():
    """A PyTorch CNN with each kind of convolution, its conversion, and labelled inputs."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, groups=32)),
        *(nn.Conv2d(32, 16, 3, groups=4), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 25, 4)),
    ).eval()
    x = np.random.default_rng(0).random((48, 3, 16, 16), np.float32)
    with torch.no_grad():
        module[-1].bias -= module(torch.from_numpy(x)).mean(0)
        y = module(torch.from_numpy(x)).argmax(1).numpy()
    return module, jt.convert(module, example=x[:2]), x, y


def test_the_doctor_finds_no_fault():
    faults = {check.name: check.fault for check in doctor().checks if check.fault}
    assert {name: fault for name, fault in faults.items() if not name.startswith("extra")} == {}


def test_an_attack_breaks_what_it_does_on_a_cpu_and_pytorch_agrees(pictures):
    import torch

    module, model, x, y = pictures
    result = jt.attacks.evaluate(model, x, y, eps=0.006)
    with one_cpu_device():
        on_a_cpu = jt.attacks.evaluate(model, x, y, eps=0.006)
    assert 0.1 < on_a_cpu.robust_accuracy < 0.9
    assert (result.robust != on_a_cpu.robust).sum() <= 1
    replayed = module(torch.from_numpy(result.adversarial)).argmax(1).numpy()
    assert np.array_equal(replayed == y, result.robust)


def attack(model, x, y):
    return jt.attacks.pgd(model, x, y, eps=0.006, num_steps=9).adversarial


def train(model, x, y):
    recipe = jt.train.Recipe(optimizer=optax.sgd(0.1), epochs=2, batch_size=16)
    return jt.train.fit(model, x, y, recipe=recipe).weights


def sample(*_):
    def laplace(key, answers):
        return answers[0] + jax.random.laplace(key)

    pairs = [(np.zeros(1), np.ones(1))]
    return jt.dp.audit(laplace, epsilon=1, pairs=pairs, num_samples=100_000).epsilon_lower_bound


@pytest.mark.parametrize("work_fn", [attack, train, sample])
def test_one_seed_gives_one_result(pictures, work_fn):
    first, second = (work_fn(*pictures[1:]) for _ in range(2))
    jax.tree.map(np.testing.assert_array_equal, first, second)
