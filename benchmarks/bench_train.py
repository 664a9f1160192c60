"""Shadow training against a plain PyTorch loop over tensors that are already in memory."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks._case import DATA, Case

_CHECKED_ROWS = 200


class _Job(NamedTuple):
    """Each model trains with Adam at 1e-3 on a random half of the data."""

    load_fn: Callable[[], tuple[np.ndarray, np.ndarray]]
    our_model_fn: Callable[[], Any]
    their_model_fn: Callable[[], Any]
    num_models: int
    epochs: int
    batch_size: int

    def rows(self, size: int) -> np.ndarray:
        rng = np.random.default_rng(0)
        return np.stack([rng.permutation(size)[: size // 2] for _ in range(self.num_models)])


def cases() -> list[Case]:
    jobs = {
        "MLPs on Location30": _Job(_location, _our_mlp, _their_mlp, 8, epochs=30, batch_size=100),
        "CNNs on MNIST": _Job(_mnist, _our_cnn, _their_cnn, 32, epochs=2, batch_size=64),
    }
    return [
        Case(
            f"train {job.num_models} shadow {name}",
            "PyTorch loop",
            functools.partial(_ours, job),
            functools.partial(_theirs, job),
        )
        for name, job in jobs.items()
    ]


def _ours(job: _Job) -> Callable[[], str]:
    from jaxtrust.train import Recipe, train_many

    (x, y), model = job.load_fn(), job.our_model_fn()
    rows, recipe = job.rows(len(x)), Recipe(epochs=job.epochs, batch_size=job.batch_size)

    def check(trained: Any) -> float:
        return (np.asarray(trained(x[:_CHECKED_ROWS])).argmax(1) == y[:_CHECKED_ROWS]).mean()

    return lambda: _answer(train_many(model, x, y, rows, recipe=recipe, seed=0, measure_fn=check))


def _theirs(job: _Job) -> Callable[[], str]:
    import torch

    x, y = map(torch.tensor, job.load_fn())
    rows = torch.tensor(job.rows(len(x)))
    torch.manual_seed(0)

    def train(own: torch.Tensor) -> float:
        model = job.their_model_fn()
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        for _ in range(job.epochs):
            for batch in own[torch.randperm(len(own))].split(job.batch_size):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
        with torch.no_grad():
            return (model(x[:_CHECKED_ROWS]).argmax(1) == y[:_CHECKED_ROWS]).float().mean().item()

    return lambda: _answer([train(own) for own in rows])


def _answer(accuracies: list[float]) -> str:
    return f"mean accuracy {np.mean(accuracies):.2f}"


def _location() -> tuple[np.ndarray, np.ndarray]:
    with np.load(DATA / "tabular" / "location30.npz") as saved:
        rows = saved["order"][:4000]
        return saved["x"][rows].astype(np.float32), saved["y"][rows].astype(np.int64)


def _mnist() -> tuple[np.ndarray, np.ndarray]:
    with np.load(DATA / "images" / "mnist.npz") as saved:
        x = saved["x_train"][:2048].reshape(-1, 1, 28, 28).astype(np.float32) / 255
        return x, saved["y_train"][:2048].astype(np.int64)


def _our_mlp() -> Any:
    from jaxtrust.models import GraphBuilder

    builder = GraphBuilder((446,))
    hidden = builder.op("tanh", builder.dense(builder.input, np.zeros((446, 128)), np.zeros(128)))
    return builder.build(builder.dense(hidden, np.zeros((128, 30)), np.zeros(30)))


def _their_mlp() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(446, 128), nn.Tanh(), nn.Linear(128, 30))


def _our_cnn() -> Any:
    """Channels first on the way in and when flattened, as PyTorch's export would be."""
    from jaxtrust.models import GraphBuilder

    builder = GraphBuilder((1, 28, 28))
    hidden = builder.transpose(builder.reshape(builder.input, (1, 1, 28, 28)), (0, 2, 3, 1))
    for shape in ((5, 5, 1, 8), (4, 4, 8, 16)):
        hidden = builder.conv(hidden, np.zeros(shape), np.zeros(shape[-1]), strides=(2, 2))
        hidden = builder.op("relu", hidden)
    hidden = builder.reshape(builder.transpose(hidden, (0, 3, 1, 2)), (400,))
    return builder.build(builder.dense(hidden, np.zeros((400, 10)), np.zeros(10)))


def _their_cnn() -> Any:
    from torch import nn

    layers = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 4, 2), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(400, 10))
