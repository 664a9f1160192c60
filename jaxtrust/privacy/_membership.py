"""`membership`: checks the input, runs the attacks and builds the result."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrust.core import InputError, check_count, check_seed, digest, provenance
from jaxtrust.core.data import (
    Dataset,
    as_dataset,
    check_same_columns,
    example_batch,
    warn_if_near_chance,
)
from jaxtrust.models import Classifier, Network, as_classifier, as_model, black_box_of
from jaxtrust.privacy import _caveats
from jaxtrust.privacy._attack import choose_best, combined_p_value, measure
from jaxtrust.privacy._result import MembershipResult
from jaxtrust.privacy._scores import risk_scores, score_all
from jaxtrust.privacy._shadows import FEWEST_SHADOWS, guess_recipe, train_shadows
from jaxtrust.privacy._signals import Signals, gives_probabilities, logits_of, read_signals
from jaxtrust.train import Recipe, as_recipe, recipe_settings, recorded_recipe


def membership(
    model: Any,
    *,
    members: Any,
    non_members: Any,
    population: Any = None,
    shadows: int = 16,
    recipe: Recipe | None = None,
    seed: int = 0,
) -> MembershipResult:
    """Measures how well an attacker can tell which records a model was trained on.

    A leak that is found is real, up to the stated error rate, if the two groups come from one
    source. Finding none proves nothing: a stronger attack may exist.

    Args:
        model: A `Network` or anything that `jaxtrust.convert` takes. With `shadows=0`, any JAX
            function from a batch to its logits or probabilities.
        members: Records that the model was trained on: `(x, y)`, or a PyTorch Dataset or
            DataLoader.
        non_members: Records that it never saw, from the same source and preprocessed alike.
        population: More records from that source. They fill up the shadows' training sets when
            half of the two groups is less than the model was trained on.
        shadows: How many copies of the model to train for the `"lira"` and `"rmia"` attacks. With
            0, only `"rule"` and `"loss"` run.
        recipe: How the model was trained. Without one, the settings that its source recorded
            are used, or else a guess; the notes say which.
        seed: The same seed gives the same result.

    Returns:
        Each attack's scores and metrics, the best of them, and whether a leak was found.

    Raises:
        InputError: The data does not fit the model, or its outputs are not numbers.

    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> x, y = rng.normal(size=(400, 300)), rng.integers(2, size=400)
    >>> x[:, 0] += 12 * y - 6
    >>> weights = np.linalg.pinv(x[:200]) @ (8 * y[:200] - 4)  # fits its 200 members exactly
    >>> result = membership(
    ...     lambda batch: batch @ weights,
    ...     members=(x[:200], y[:200]),
    ...     non_members=(x[200:], y[200:]),
    ...     shadows=0,
    ... )
    >>> result.leak_found, result.best.name
    (True, 'loss')
    """
    num_shadows, seed = _check_shadows(shadows), check_seed(seed)
    recipe = None if recipe is None else as_recipe(recipe)
    # Shadows are copies of the model's layers, so for them even a bare function is converted.
    intake_fn = as_model if num_shadows else as_classifier
    classifier = intake_fn(model, lambda: example_batch(members))
    groups = _read_groups(classifier, members, non_members, population)
    check_same_columns(groups)
    records, num_members = _joined(groups["members"], groups["non_members"]), len(groups["members"])
    train_size = _train_size(recipe, num_members)
    notes = [*classifier.notes, *(note for group in groups.values() for note in group.notes)]
    notes += _caveats.on_groups(groups["members"], groups["non_members"])
    target, probabilities, remarks = _observe(classifier, records, num_members)
    notes += remarks
    refits = black_box_of(classifier) is not None and recipe is None
    if num_shadows and not refits and getattr(classifier, "num_parameters", 0) == 0:
        num_shadows = 0
        notes.append("The model shows no trainable weights, so no shadow models were trained.")

    shadow_rng, fold_rng = np.random.default_rng(seed).spawn(2)
    trained, groups_differ = None, None
    if num_shadows and isinstance(classifier, Network):
        if recipe is None and not refits:
            guess = guess_recipe(train_size)
            recipe, note = recorded_recipe(classifier, train_size) or (
                guess,
                _caveats.on_guess(guess),
            )
            notes.append(note)
        spare, copies = _caveats.without_audited(groups.get("population"), records)
        trained, remarks = train_shadows(
            classifier,
            records,
            spare,
            num_shadows=num_shadows,
            train_size=train_size,
            recipe=recipe,
            probabilities=probabilities,
            rng=shadow_rng,
        )
        notes += copies + remarks
        if trained is not None:
            differences = _caveats.on_difficulty(trained, num_members)
            groups_differ = bool(differences)
            notes += differences + _caveats.on_fit(target, trained, num_members)
            notes += [] if refits else _caveats.on_export(classifier)

    scores = score_all(target, trained)
    attacks = {name: measure(name, each, num_members) for name, each in scores.items()}
    used = recipe_settings(recipe) if num_shadows and recipe else None
    return MembershipResult(
        attacks=attacks,
        best=choose_best(attacks, fold_rng),
        p_value=combined_p_value(attacks),
        risk_scores=risk_scores(target.loss, num_members),
        train_accuracy=float(target.correct[:num_members].mean()),
        test_accuracy=float(target.correct[num_members:].mean()),
        num_shadows=0 if trained is None else len(trained.trained_on),
        groups_differ=groups_differ,
        notes=tuple(dict.fromkeys(notes)),
        provenance=provenance(
            model_hash=classifier.fingerprint(),
            data_hash=digest(*(group.digest() for group in groups.values())),
            settings={"shadows": num_shadows, "recipe": used},
            seed=seed,
        ),
    )


def _check_shadows(shadows: Any) -> int:
    count = check_count("shadows", shadows, minimum=0)
    if 0 < count < FEWEST_SHADOWS:
        raise InputError(
            f"`shadows` must be 0, or at least {FEWEST_SHADOWS} so that each record is in one and "
            f"out of another; got {count}."
        )
    return count


def _read_groups(
    model: Classifier, members: Any, non_members: Any, population: Any
) -> dict[str, Dataset]:
    groups = {}
    for name, data in {"members": members, "non_members": non_members}.items():
        groups[name] = as_dataset(data, None, model, name=name)
        if len(groups[name]) < 2:
            raise InputError(f"`{name}` holds a single record. Give 1,000 or more if you can.")
    if population is not None:
        groups["population"] = as_dataset(population, None, model, name="population")
    if len({group.classes for group in groups.values()} - {None}) > 1:
        raise InputError(
            "The groups name their classes differently, so their labels cannot be compared. Give "
            "labels as class indices from 0."
        )
    return groups


def _joined(first: Dataset, second: Dataset) -> Dataset:
    x, y = np.concatenate([first.x, second.x]), np.concatenate([first.y, second.y])
    return dataclasses.replace(first, x=x, y=y, unrounded=None, frame=None)


def _train_size(recipe: Recipe | None, num_members: int) -> int:
    size = recipe.train_size if recipe and recipe.train_size else num_members
    if size < num_members:
        raise InputError(
            f"The recipe says that the model was trained on {size:,} records, but `members` holds "
            f"{num_members:,}. Correct `train_size`, or leave it out."
        )
    return size


def _observe(
    model: Classifier, records: Dataset, num_members: int
) -> tuple[Signals, bool, list[str]]:
    """Gives the target's signals, whether it outputs probabilities, and notes."""
    outputs = model.host_scores(records.x)
    probabilities = gives_probabilities(model, outputs)
    logits = logits_of(outputs) if probabilities else outputs
    signals = read_signals(logits, records.y)
    if len(broken := np.flatnonzero(~np.isfinite(signals.log_odds))):
        first = int(broken[0])
        name, row = (
            ("members", first) if first < num_members else ("non_members", first - num_members)
        )
        raise InputError(
            f"The model's outputs are NaN or infinite for {len(broken):,} records, first for "
            f"`{name}` at index {row}. Check its weights and the data's preprocessing."
        )
    # On members alone: a model that only memorised is at chance on the rest, and that is a leak.
    members, predictions = records.take(slice(num_members)), logits[:num_members].argmax(axis=1)
    notes = [*warn_if_near_chance(members, predictions, model.num_classes)]
    if probabilities:
        notes.append(
            "The model's outputs look like probabilities and were read as such. Rounding hides "
            "differences between the surest records, so its logits may give away more."
        )
    return signals, probabilities, notes + _caveats.on_order(signals, num_members)
