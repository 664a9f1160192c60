"""The cost of a gradient inside APGD's loop."""

import functools
from collections.abc import Callable

from benchmarks._case import Case
from benchmarks._images import leading_images, model_path, torch_model

# Images for each model, so that a side takes a few seconds.
_GRADIENT_CASES = {
    "mnist_pgd_cnn": 256,
    "cifar10_pgd_cnn": 256,
    "cifar10_pgd_resnet4b": 128,
    "cifar10_standard_resnet20": 16,
}
_STEPS = 101
_TORCH_BATCHES = (8, 16, 32, 64, 128, 256)


def cases() -> list[Case]:
    """Lists the cases."""
    return [
        Case(
            f"Attack gradients, {name}",
            "PyTorch, gradients alone",
            functools.partial(_our_gradients, name, count),
            functools.partial(_torch_gradients, name, count),
        )
        for name, count in _GRADIENT_CASES.items()
    ]


def _our_gradients(name: str, count: int) -> Callable[[], str]:
    """Times the whole of `apgd`, at a radius so small that no run ends early."""
    import jaxtrust as jt

    model, (x, _) = jt.load(model_path(name)), leading_images(name, count)
    y = model.predict(x)

    def job() -> str:
        result = jt.attacks.apgd(model, x, y, eps=1e-6, loss="ce", num_steps=_STEPS - 1)
        return f"{result.num_gradients:,} gradients"

    return job


def _torch_gradients(name: str, count: int) -> Callable[[], str]:
    """Times bare input gradients, with no attack around them, at PyTorch's best batch size."""
    import timeit

    import torch

    model, (x, y) = torch_model(name), map(torch.from_numpy, leading_images(name, count))

    def sweep(size: int) -> None:
        for batch, labels in zip(x.split(size), y.split(size), strict=True):
            inputs = batch.detach().requires_grad_()
            torch.autograd.grad(torch.nn.functional.cross_entropy(model(inputs), labels), inputs)

    best = min(
        (size for size in _TORCH_BATCHES if size <= count),
        key=lambda size: min(timeit.repeat(lambda: sweep(size), number=1, repeat=5)),
    )

    def job() -> str:
        for _ in range(_STEPS):
            sweep(best)
        return f"{_STEPS * count:,} gradients, {best} at a time"

    return job
