"""`apgd`: checks the user's input, runs the search and builds the result."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxtrust.attacks._losses import LOSSES
from jaxtrust.attacks._result import AttackResult
from jaxtrust.attacks._search import Effort, search
from jaxtrust.attacks._subject import Subject
from jaxtrust.core import Clip, Eps, InputError, check_choice, check_count, check_seed
from jaxtrust.core.data import example_batch
from jaxtrust.models import as_classifier


def apgd(
    model: Any,
    x: Any,
    y: Any = None,
    *,
    norm: str = "linf",
    eps: Eps,
    clip: Clip = "auto",
    loss: str | Sequence[str] = Effort.losses,
    num_steps: int = Effort.num_steps,
    num_restarts: int = Effort.num_restarts,
    num_targets: int = Effort.num_targets,
    seed: int = 0,
) -> AttackResult:
    """Searches near each example for a misclassified input, by Auto-PGD (arXiv:2003.01690).

    The defaults are the APGD-CE and APGD-T stages of AutoAttack. An example that survives is not
    proved robust; `jaxtrust.certify` gives proofs.

    Args:
        model: A `Network`, anything that `jaxtrust.convert` takes, or a JAX function from a batch
            to its logits.
        x: The examples. With `y` left out, a pair `(x, y)`, or a PyTorch Dataset or DataLoader.
        y: Their true labels.
        norm: `"linf"` or `"l2"`.
        eps: The largest change allowed, in the units of the model's input. For a table in Linf, it
            may map column names to radii; the other columns then stay as they are, as categories
            and missing cells always do.
        clip: The range `(low, high)` of valid inputs, or None for no limit. `"auto"` is the
            model's own range if it has one, else (0, 1) for images inside it, else None.
        loss: `"ce"`, `"dlr"` or `"targeted"`, or several, each tried on the survivors of the last.
        num_steps: Of each run.
        num_restarts: How often all runs are made, from new random starts.
        num_targets: How many of the likeliest other classes `"targeted"` aims at, a run each.
        seed: Of the random starts.

    Returns:
        The adversarial inputs, each inside the allowed set and confirmed by a fresh forward pass.

    Raises:
        InputError: An option is out of range, or the data does not fit the model or `clip`.

    >>> x = [[0.6, 0.4], [0.9, 0.1]]
    >>> apgd(lambda batch: 3 * batch, x, [0, 0], eps=0.2).robust.tolist()
    [False, True]
    """
    names = loss if isinstance(loss, list | tuple) else [loss]
    if not names:
        raise InputError(f"`loss` is empty. Name one or more of {', '.join(LOSSES)}.")
    effort = Effort(
        tuple(check_choice("loss", name, LOSSES) for name in names),
        check_count("num_steps", num_steps),
        check_count("num_restarts", num_restarts),
        check_count("num_targets", num_targets),
    )
    seed = check_seed(seed)
    subject = Subject.checked(as_classifier(model, lambda: example_batch(x)), x, y)
    ball = subject.ball(norm, eps, clip)
    outcome = search(subject, ball, effort, among=subject.correct, seed=seed)
    settings = {**ball.settings(), **dataclasses.asdict(effort)}
    settings["loss"] = list(settings.pop("losses"))
    return AttackResult(
        provenance=subject.provenance(settings, seed),
        notes=subject.notes + outcome.warn_if_blind(),
        ball=ball,
        labels=subject.data.y,
        predictions=subject.predictions,
        classes=subject.data.classes,
        adversarial=subject.data.as_given(outcome.points),
        adversarial_predictions=outcome.predictions,
        num_gradients=outcome.num_gradients,
    )
