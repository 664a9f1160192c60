"""Shadow models: copies of the target, each trained on a known part of the audited records."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy import special

from jaxtrust.core import progress, warn
from jaxtrust.core.data import Dataset
from jaxtrust.models import Network, black_box_of
from jaxtrust.privacy._signals import Signals, logits_of, read_signals
from jaxtrust.train import Recipe, train_many

FEWEST_SHADOWS = 2

_SIZE_TOLERANCE = 0.1
# In multiples of the loss of a model that ignores its input.
_EXPLODED = 10
_STUCK = 0.95
_LEARNT = 0.5


class Shadows(NamedTuple):
    """The shadows' signals on the audited records, and which of them each was trained on."""

    signals: Signals
    trained_on: Bool[np.ndarray, "shadows records"]


def guess_recipe(train_size: int) -> Recipe:
    """Gives the default recipe, in smaller batches if it would take too few steps to learn."""
    default = Recipe()
    return dataclasses.replace(
        default, batch_size=min(default.batch_size, max(16, train_size // 20))
    )


def train_shadows(
    model: Network,
    records: Dataset,
    population: Dataset | None,
    *,
    num_shadows: int,
    train_size: int,
    recipe: Recipe | None,
    probabilities: bool,
    rng: np.random.Generator,
) -> tuple[Shadows | None, list[str]]:
    """Gives the shadows that trained well, or None if too few did, and notes on them.

    A black box has no `recipe`: its source trains copies of itself.
    """
    num_spare = 0 if population is None else len(population)
    rows = deal_rows(rng, len(records), num_spare, num_shadows=num_shadows, train_size=train_size)
    x, y = records.x, records.y
    notes = _size_notes(rows.shape[1], train_size)
    if population is not None and rows.max() >= len(records):
        x, y = np.concatenate([x, population.x]), np.concatenate([y, population.y])
    elif num_spare:
        notes.append("`population` was not needed: the two groups fill the shadows' training sets.")

    def signals_of(outputs: np.ndarray) -> Signals:
        return read_signals(logits_of(outputs) if probabilities else outputs, records.y)

    seed, description = int(rng.integers(2**32)), f"Training {num_shadows} shadow models"
    if recipe is None:
        try:
            measured = list(map(signals_of, _refitted(model, x, y, rows, records, description)))
        except Exception as error:  # from the source's own code
            return None, [warn(f"No shadow models: the source could not refit itself ({error!r}).")]
    else:
        if probabilities and recipe.loss_fn is None:
            recipe = dataclasses.replace(recipe, loss_fn=_loss_of_probabilities)

        def measure_fn(shadow: Network) -> Signals:
            return signals_of(shadow.host_scores(records.x))

        options: dict[str, Any] = {"recipe": recipe, "seed": seed, "description": description}
        measured = train_many(model, x, y, rows, measure_fn=measure_fn, **options)
    trained_on = np.stack([np.isin(np.arange(len(records)), line) for line in rows])
    shadows = Shadows(Signals(*map(np.stack, zip(*measured, strict=True))), trained_on)
    kept, warnings = drop_diverged(shadows, records.y, model.num_classes)
    return kept, [*notes, *warnings]


def deal_rows(
    rng: np.random.Generator, num_records: int, num_spare: int, *, num_shadows: int, train_size: int
) -> Int[np.ndarray, "shadows size"]:
    """Gives each shadow's training rows; the spare population's follow the audited records'.

    Each shadow takes the records that have been used least, so all are used equally often, and
    shadows that take half come in complementary pairs.
    """
    taken = _audited_share(num_records, num_spare, num_shadows, train_size)
    spare = min(num_spare, max(train_size - taken, 0))
    uses, lines = np.zeros(num_records), []
    for _ in range(num_shadows):
        chosen = np.argsort(uses + rng.random(num_records))[:taken]
        uses[chosen] += 1
        lines.append(np.append(chosen, num_records + rng.permutation(num_spare)[:spare]))
    return np.stack(lines)


def drop_diverged(
    shadows: Shadows, y: Int[np.ndarray, " records"], num_classes: int
) -> tuple[Shadows | None, list[str]]:
    """Leaves out shadows whose loss blew up, or that learnt nothing while most others did."""
    finite = np.isfinite(shadows.signals.log_odds).all(axis=1)
    losses = np.where(finite[:, None], shadows.signals.loss, np.inf)
    losses = losses.mean(axis=1, where=shadows.trained_on)
    blind_loss = special.entr(np.bincount(y) / len(y)).sum()
    stuck = (losses > _STUCK * blind_loss) & (np.median(losses) < _LEARNT * blind_loss)
    kept = (losses < _EXPLODED * math.log(num_classes)) & ~stuck
    if kept.all():
        return shadows, []
    enough = kept.sum() >= FEWEST_SHADOWS
    outcome = "" if enough else " Too few remain, so the strongest attacks did not run."
    message = (
        f"{(~kept).sum()} of {len(kept)} shadow models diverged in training and were left out."
        f"{outcome} Give a `recipe` with a lower learning rate."
    )
    signals = Signals(*(part[kept] for part in shadows.signals))
    return Shadows(signals, shadows.trained_on[kept]) if enough else None, [warn(message)]


def _refitted(
    model: Network, x: np.ndarray, y: np.ndarray, rows: np.ndarray, records: Dataset, title: str
) -> Iterator[np.ndarray]:
    """Yields the scores for `records` of a copy of a black box, trained on each line of `rows`."""
    box: Any = black_box_of(model)
    with progress(title, len(rows)) as advance:
        for line in rows:
            outputs = box.refit_fn(x[line], y[line])(records.x)
            yield np.pad(outputs, ((0, 0), (model.num_classes - outputs.shape[1], 0)))
            advance(1)


def _audited_share(num_records: int, num_spare: int, num_shadows: int, train_size: int) -> int:
    """Gives the audited records a shadow: half, unless the training size calls for another share.

    Where there are shadows enough, every record stays in at least two and out of at least two.
    """
    half = num_records // 2
    wanted = min(train_size, max(half, train_size - num_spare))
    fewest = min(half, math.ceil(2 * num_records / num_shadows))
    return min(max(wanted, fewest), num_records - fewest)


def _size_notes(size: int, train_size: int) -> list[str]:
    if abs(size - train_size) <= _SIZE_TOLERANCE * train_size:
        return []
    remedy = "more records as `population`" if size < train_size else "more shadows or members"
    return [
        f"Each shadow model was trained on {size:,} records and the model on {train_size:,}, "
        f"which weakens the attacks that use them. Give {remedy}."
    ]


def _loss_of_probabilities(
    outputs: Float[Array, "batch classes"], y: Int[Array, " batch"]
) -> Float[Array, " batch"]:
    # With two classes the first column may be padding, so it is worked out from the second.
    binary = outputs.shape[1] == 2
    p = jnp.stack([1 - outputs[:, 1], outputs[:, 1]], axis=1) if binary else outputs
    return -jnp.log(jnp.maximum(jnp.take_along_axis(p, y[:, None], axis=1)[:, 0], 1e-30))
