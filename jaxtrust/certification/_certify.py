"""`certify`: a quick attack, then bounds, then a full attack on what is left."""

import time
from typing import Any

import numpy as np

from jaxtrust.attacks import QUICK, Effort, Subject, search
from jaxtrust.bounds import METHODS, check_supported
from jaxtrust.certification._proofs import check_agreement, prove, recheck_near_misses
from jaxtrust.certification._result import CertificationResult
from jaxtrust.core import Clip, Eps, check_choice, check_number, check_seed
from jaxtrust.core.data import example_batch
from jaxtrust.models import as_network

_SHARE_FOR_BOUNDS = 0.75
_CUT_SHORT = (
    "The attack on the undecided examples ran out of time; a longer `timeout` may break more."
)


def certify(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    norm: str = "linf",
    eps: Eps,
    clip: Clip = "auto",
    timeout: float = 10.0,
    method: str = "crown",
    seed: int = 0,
) -> CertificationResult:
    """Proves of each example that no allowed change alters the model's label, or finds one.

    `SAFE` holds in exact arithmetic, and in the model's own floating-point type for any order of
    summation. The method is incomplete: an `UNDECIDED` example may be stable or not.

    Args:
        model: A `Network`, or anything that `jaxtrust.convert` takes.
        x: The examples. With `y` left out, a pair `(x, y)`, or a PyTorch Dataset or DataLoader.
        y: Their true labels.
        norm: `"linf"` or `"l2"`.
        eps: The largest change allowed, in the units of the model's input. For a table in Linf, it
            may map column names to radii; the other columns then stay as they are, as categories
            and missing cells always do.
        clip: The range `(low, high)` of valid inputs, or None for no limit. `"auto"` is the
            model's own range if it has one, else (0, 1) for images inside it, else None.
        timeout: Seconds for each example, compilation apart.
        method: `"crown"` for backward symbolic bounds (arXiv:1811.00866), or `"interval"`, which
            is much faster and proves little unless the model was trained for it.
        seed: Of the attacks that look for counterexamples.

    Returns:
        A status for each example, the counterexamples, and the certified accuracy.

    Raises:
        UnsupportedError: The model has ops without a bound rule; all of them are named.
        InputError: An option is out of range, or the data does not fit the model or `clip`.
        SoundnessError: A proof and an attack disagree, which is a bug in jaxtrust.

    >>> from jaxtrust.models import GraphBuilder
    >>> builder = GraphBuilder((2,))
    >>> model = builder.build(builder.dense(builder.input, np.eye(2)))
    >>> result = certify(model, [[0.6, 0.4], [0.9, 0.1]], [0, 0], eps=0.2)
    >>> [status.name for status in result.status]
    ['UNSAFE', 'SAFE']
    """
    method, seed = check_choice("method", method, METHODS), check_seed(seed)
    timeout = check_number("timeout", timeout, positive=True)
    network = as_network(model, lambda: example_batch(x))
    check_supported(network.graph)
    subject = Subject.checked(network, x, y)
    ball, everyone = subject.ball(norm, eps, clip), np.ones(len(subject.data), bool)

    quick = search(subject, ball, QUICK, among=everyone, seed=seed)
    # Broken examples get the cheap part of the bounds too, as a check on both sides.
    timeouts = np.where(quick.broken, 0, timeout * _SHARE_FOR_BOUNDS)
    order = np.argsort(quick.broken, kind="stable")
    proofs = prove(subject, ball, order, method=method, timeout=timeouts)
    check_agreement(ball, proofs.proved, quick.broken)
    still_open = ~quick.broken & ~proofs.proved
    seconds = (timeout * (1 - _SHARE_FOR_BOUNDS) + proofs.seconds_left.clip(0) / 2)[
        still_open
    ].sum()
    deadline = time.monotonic() + seconds
    full = search(subject, ball, Effort(), among=still_open, seed=seed, deadline=deadline)
    broken = quick.broken | full.broken
    proofs = recheck_near_misses(subject, ball, proofs, broken=broken, method=method)

    points = subject.data.x.astype(_float_type(x, network.dtype))
    for outcome in (quick, full):
        points[outcome.broken] = outcome.points[outcome.broken]
    settings = {**ball.settings(), "timeout": timeout, "method": method}
    return CertificationResult(
        provenance=subject.provenance(settings, seed),
        notes=subject.notes + full.warn_if_blind() + (() if full.finished else (_CUT_SHORT,)),
        ball=ball,
        classes=subject.data.classes,
        labels=subject.data.y,
        predictions=subject.predictions,
        margins=proofs.margins,
        counterexamples=subject.data.as_given(points, only=broken),
    )


def _float_type(x: Any, model_dtype: np.dtype) -> np.dtype:
    """Gives the user's dtype where it can hold the model's inputs exactly."""
    is_double = isinstance(x, np.ndarray) and x.dtype == np.float64
    return np.dtype(np.float64) if is_double else model_dtype
