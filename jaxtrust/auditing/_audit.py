"""`audit`: checks the input, runs each engine and gathers their answers."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxtrust.attacks import Subject
from jaxtrust.auditing import _inference
from jaxtrust.auditing._plan import Gap
from jaxtrust.auditing._privacy import attack_membership
from jaxtrust.auditing._result import AuditResult
from jaxtrust.auditing._robustness import measure_bracket
from jaxtrust.core import (
    Clip,
    Eps,
    Holding,
    check_count,
    check_number,
    check_seed,
    digest,
    progress,
    provenance,
)
from jaxtrust.core.data import as_dataset, check_same_columns, example_batch
from jaxtrust.models import Forest, Network, as_model
from jaxtrust.train import Recipe, as_recipe, recipe_settings

_OUT_OF_SCOPE = Gap(
    "Other kinds of failure",
    "Rotation, blur, lighting, data from another source, fairness between groups and poisoned "
    "training data are not tested here.",
)


def audit(
    model: Any,
    *,
    train: Any = None,
    test: Any,
    norm: str = "linf",
    eps: Eps | None = None,
    clip: Clip = "auto",
    frozen: Iterable[str | int] | None = None,
    one_hot: Mapping[str, Iterable[str | int]] | None = None,
    free: Iterable[str | int] | Mapping[str | int, Iterable[Any] | None] | None = None,
    sensitive: Any = None,
    num_examples: int = 100,
    recipe: Recipe | None = None,
    budget: float = 90.0,
    seed: int = 0,
) -> AuditResult:
    """Asks of a classifier whether it is accurate, robust and discreet about its training data.

    Args:
        model: A `Network` or a `Forest`, or anything that `jaxtrust.convert` takes.
        train: Records that the model was trained on: `(x, y)`, or a PyTorch Dataset or
            DataLoader. Without them, privacy is not tested.
        test: Records that it never saw, in the same forms.
        norm: `"linf"` or `"l2"`.
        eps: The radius that the verdict is about; the chart reaches four times as far. By default,
            in Linf, 0.1 of the range for grey pictures, 2/255 of it for colour ones, and a tenth
            of a standard deviation for tables: each column's own if the model knows its columns,
            else the median column's. For a table in Linf, it may map column names to radii.
        clip: The range `(low, high)` of valid inputs, or None for no limit. `"auto"` is the
            model's own range if it has one, else (0, 1) for images inside it, else None.
        frozen: Columns of a table that stay as they are.
        one_hot: Named groups of columns that hold a one-hot code, as for `certify`.
        free: The categories of a forest that may change, as for `certify`.
        sensitive: Columns to test by attribute inference, each a name, an index or the list of a
            one-hot code. By default those with names like sex, race or religion.
        num_examples: How many test records are attacked and certified: the first ones, or a
            random sample if the data is grouped by class.
        recipe: How the model was trained, which strengthens the privacy attacks.
        budget: Roughly the most seconds to spend. The result says what did not fit.
        seed: The same seed gives the same result, unless time runs out.

    Returns:
        The findings. `save("report.html")` writes them as one self-contained page.

    Raises:
        InputError: An option is out of range, or the data does not fit the model or `clip`.
        SoundnessError: A proof and an attack disagree, which is a bug in jaxtrust.

    >>> from jaxtrust.models import GraphBuilder
    >>> builder = GraphBuilder((2,))
    >>> model = builder.build(builder.dense(builder.input, np.eye(2)))
    >>> result = audit(model, test=([[0.6, 0.4], [0.9, 0.1]], [0, 0]), eps=0.2)
    >>> result.certified_accuracy, result.robust_accuracy
    (0.5, 0.5)
    """
    num_examples, seed = check_count("num_examples", num_examples), check_seed(seed)
    budget = check_number("budget", budget, positive=True)
    recipe = None if recipe is None else as_recipe(recipe)
    network = as_model(model, lambda: example_batch(test))
    if isinstance(network, Forest):
        network.check_precision(test)
    members = None if train is None else as_dataset(train, None, network, name="train")
    subject = Subject.checked(network, test, None, name="test")
    check_same_columns({"test": subject.data} | ({"train": members} if members else {}))
    if eps is not None and not hasattr(eps, "items"):
        eps = check_number("eps", eps, positive=True)

    hidden = _inference.sensitive_columns(sensitive, subject.data)

    with progress("Auditing", 3) as advance:
        shared: Any = {"budget": budget, "seed": seed}
        bracket, remarks, gaps = measure_bracket(
            subject, norm, eps, clip, Holding(frozen, one_hot, free), num_examples, **shared
        )
        advance(1)
        membership, more = attack_membership(
            network, members, subject.data, recipe=recipe, **shared
        )
        advance(1)
        attributes, unhidden = _inference.infer_attributes(
            network, members, subject.data, hidden, seed
        )
        shares, unshared = _inference.infer_class_share(
            network, members, subject.data, recipe=recipe, **shared
        )
        inversion, uninverted = _inference.invert(network, members or subject.data, clip, budget)
    notes = [*subject.notes, *(members.notes if members else ()), *remarks]
    parts = membership, *attributes, shares, inversion
    notes += [note for part in parts if part for note in part.notes]
    settings: dict[str, Any] = {
        "num_examples": num_examples,
        "recipe": recipe and recipe_settings(recipe),
    }
    settings["sensitive"] = [each.column for each in attributes]
    return AuditResult(
        provenance=provenance(
            model_hash=network.fingerprint(),
            data_hash=digest(*(data.digest() for data in (members, subject.data) if data)),
            settings={**(bracket.ball.settings() if bracket else {}), **settings, "budget": budget},
            seed=seed,
        ),
        notes=tuple(dict.fromkeys(notes)),
        model=_describe(network),
        num_test=len(subject.data),
        num_correct=int(subject.correct.sum()),
        commonest_share=float(np.bincount(subject.data.y).max() / len(subject.data)),
        robustness=bracket,
        membership=membership,
        attributes=attributes,
        class_share=shares,
        inversion=inversion,
        not_checked=(*gaps, *more, *unhidden, *unshared, *uninverted, _OUT_OF_SCOPE),
    )


def _describe(model: Network | Forest) -> str:
    if isinstance(model, Forest):
        trees = f"forest of {model.num_trees:,} trees" if model.num_trees > 1 else "decision tree"
        return f"A {model.num_classes}-class {trees} with {model.num_leaves:,} leaves"
    kind = "model of a table" if model.schema else "network"
    return f"A {model.num_classes}-class {kind} with {model.num_parameters:,} parameters"
