"""CROWN bounds on every label margin of 100 images, against auto_LiRPA where it is installed."""

import functools
import math
import timeit
from collections.abc import Callable

import numpy as np

from benchmarks._case import Case
from benchmarks._images import leading_images, model_path, torch_model
from benchmarks._recipes import peer_device

_COUNT = 100
_CASES = [
    ("mnist_pgd_cnn", 0.1, 4),
    ("cifar10_pgd_cnn", 2 / 255, 1),
    ("cifar10_pgd_resnet4b", 2 / 255, 1),
]
"""The model, the radius, and the peer's fastest batch size on a CPU, among those tried."""


def cases() -> list[Case]:
    """Lists the cases."""
    return [
        Case(
            f"CROWN bounds, {name}",
            "auto_LiRPA",
            functools.partial(_ours, name, eps),
            functools.partial(_theirs, name, eps, batch_size),
        )
        for name, eps, batch_size in _CASES
    ]


def _words(margins: np.ndarray) -> str:
    return f"{(margins > 0).sum()} of {_COUNT} stable, mean margin {margins.mean():.3f}"


def _ours(name: str, eps: float) -> Callable[[], str]:
    import jaxtrust as jt
    from jaxtrust.attacks import Subject
    from jaxtrust.certification import prove

    subject = Subject.checked(jt.load(model_path(name)), *leading_images(name, _COUNT))
    ball = subject.ball("linf", eps, (0, 1))
    return lambda: _words(prove(subject, ball, np.arange(_COUNT)).margins)


def _theirs(name: str, eps: float, batch_size: int) -> Callable[[], str]:
    import auto_LiRPA
    import torch

    # Its users normalise the box themselves, and its patches fail on a subtraction in a ResNet.
    normalise, model = torch_model(name)
    x = torch.tensor(leading_images(name, _COUNT)[0], device=peer_device())
    bounded = auto_LiRPA.BoundedModule(model, x[:batch_size], device=x.device)
    identity = torch.eye(10, device=x.device)

    def margins(batch: torch.Tensor) -> torch.Tensor:
        labels = model(normalise(batch)).argmax(1, keepdim=True)
        rows = identity[labels] - identity[(labels + torch.arange(1, 10, device=x.device)) % 10]
        lower, upper = (normalise((batch + step).clamp(0, 1)) for step in (-eps, eps))
        box = auto_LiRPA.PerturbationLpNorm(x_L=lower, x_U=upper)
        inputs = (auto_LiRPA.BoundedTensor(normalise(batch), box),)
        return bounded.compute_bounds(inputs, C=rows, method="CROWN", bound_upper=False)[0].amin(1)

    def bound_all(size: int) -> str:
        with torch.no_grad():
            return _words(torch.cat([margins(batch) for batch in x.split(size)]).cpu().numpy())

    def seconds(size: int) -> float:
        try:
            return min(timeit.repeat(lambda: bound_all(size), number=1, repeat=2))
        except torch.OutOfMemoryError:
            return math.inf

    return functools.partial(
        bound_all, min((10, 25, 100), key=seconds) if x.is_cuda else batch_size
    )
