"""`audit`: the checks on its options, and the way from a mechanism to a result."""

import math
from typing import Any

import jax
import numpy as np

from jaxtrust.core import InputError, check_count, check_number, check_seed, progress, provenance
from jaxtrust.dp._neighbours import Neighbours, add_or_remove, check_bounds
from jaxtrust.dp._programs import (
    Mechanism,
    Program,
    check_outputs,
    check_repeatable,
    describe_error,
    trace,
)
from jaxtrust.dp._result import DPResult
from jaxtrust.dp._sampling import Sampler
from jaxtrust.dp._stages import Finding, Search
from jaxtrust.dp._witness import Witness

_FEWEST_SAMPLES = 10_000
# A stream numbers its draws in 32 bits, and the longest gets an eighth of them.
_MOST_SAMPLES = 30_000_000_000


def audit(
    mechanism: Mechanism,
    *,
    epsilon: float,
    delta: float = 0.0,
    bounds: tuple[float, float] = (0.0, 1.0),
    alpha: float = 0.05,
    num_samples: int = 20_000_000,
    nan_records: bool = False,
    seed: int = 0,
) -> DPResult:
    """Searches for evidence that a mechanism breaks its claim of (epsilon, delta)-privacy.

    Data sets hold 0 to 4 records, and neighbours add or remove one. The search picks a pair and an
    event, and fresh draws then give a Clopper-Pearson bound, so its width adds no false alarms.
    Finding no violation proves nothing: one may lie in larger data sets or rarer events.

    Args:
        mechanism: `mechanism(key, records)`, a JAX function of a random key and a 1-D float array.
            It returns up to 256 numbers, as a scalar, an array or a pytree.
        epsilon: The claimed epsilon.
        delta: The claimed delta.
        bounds: The lowest and highest value of a record.
        alpha: The most often that a mechanism which keeps its claim may be accused.
        num_samples: The number of draws in all stages together.
        nan_records: Whether to try records that are NaN too.
        seed: The seed of all draws.

    Returns:
        The verdict, a lower bound on the true epsilon, and a witness that can be replayed.

    Raises:
        InputError: An option is out of range, or the mechanism cannot be traced, always fails, or
            has randomness besides its key.

    >>> def too_little_noise(key, records):
    ...     return records.sum() + 0.5 * jax.random.laplace(key)
    >>> result = audit(too_little_noise, epsilon=1.0, num_samples=1_000_000)
    >>> result.violated, 1.8 < result.epsilon_lower_bound <= 2
    (True, True)
    """
    if not callable(mechanism):
        raise InputError(f"`mechanism` must be a function of (key, records), got {mechanism!r}.")
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
    claim: dict[str, Any] = {
        "epsilon": check_number("epsilon", epsilon),
        "delta": _check_chance("delta", delta, positive=False),
        "alpha": _check_chance("alpha", alpha, positive=True),
    }
    bounds, num_samples, seed = (
        check_bounds(bounds, dtype),
        _check_size(num_samples),
        check_seed(seed),
    )
    neighbours = add_or_remove(bounds, dtype, nan_records=nan_records)
    with progress("Sampling the mechanism", num_samples) as advance:
        examples = {len(records): records for records in neighbours.datasets}
        programs = {length: trace(mechanism, records) for length, records in examples.items()}
        finding = _compare_forms(programs, neighbours, seed)
        if finding is None:
            check_outputs(programs[1])
            sampler = Sampler(programs, advance)
            finding = Search(sampler, neighbours, num_samples=num_samples, seed=seed, **claim).run()
            if finding.epsilon_lower_bound > claim["epsilon"]:
                check_repeatable(mechanism, finding.witness.pair)
    settings = {
        "mechanism": getattr(mechanism, "__qualname__", type(mechanism).__qualname__),
        **claim,
        "bounds": list(bounds),
        "num_samples": num_samples,
        "nan_records": bool(nan_records),
    }
    origin = provenance(model_hash=None, data_hash=None, settings=settings, seed=seed)
    return DPResult(provenance=origin, **claim, **finding._asdict())


def _check_chance(name: str, value: Any, *, positive: bool) -> float:
    if check_number(name, value, positive=positive) >= 1:
        raise InputError(f"`{name}` is a probability and must be below 1, got {value!r}.")
    return float(value)


def _check_size(num_samples: Any) -> int:
    if check_count("num_samples", num_samples, minimum=_FEWEST_SAMPLES) > _MOST_SAMPLES:
        raise InputError(f"`num_samples` must be at most {_MOST_SAMPLES:,}, got {num_samples:,}.")
    return int(num_samples)


def _compare_forms(
    programs: dict[int, Program], neighbours: Neighbours, seed: int
) -> Finding | None:
    """Finds neighbours that the output's shape, or an exception, tells apart without any draws."""
    for places in neighbours.pairs:
        longer, shorter = (neighbours.datasets[place] for place in places)
        pair = (shorter, longer) if programs[len(shorter)].failure else (longer, shorter)
        first, second = (programs[len(records)] for records in pair)
        if first.form != second.form:
            note = "The output's shape depends on the number of records. Give it one fixed shape."
            if first.failure:
                note = (
                    f"The exception is {describe_error(first.failure)}. Give a noisy answer for "
                    "any number of records, none included."
                )
            return Finding(
                math.inf, Witness(pair, first.form, (1, 0), 1, 0.0, seed, None), 0, (note,)
            )
    return None
