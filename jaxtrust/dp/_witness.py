"""The evidence behind a bound, and how it is counted."""

import dataclasses

import numpy as np
from jaxtyping import Shaped

from jaxtrust.core import InputError, check_seed
from jaxtrust.dp._calling import Mechanism
from jaxtrust.dp._compiled import CompiledSampler
from jaxtrust.dp._events import Event
from jaxtrust.dp._neighbours import Records
from jaxtrust.dp._plain import PlainSampler
from jaxtrust.dp._programs import signature
from jaxtrust.dp._sampling import Sampler, streams
from jaxtrust.dp._subjects import sampler_for, sampling


@dataclasses.dataclass(frozen=True, eq=False)
class Witness:
    """Two neighbouring data sets, and an event that is likelier on the first.

    Attributes:
        pair: The records of both data sets.
        event: The event, in words.
        counts: How often it happened on each.
        num_samples: The number of draws on each, all made after the event was chosen.
        alpha: The share of the audit's error rate that was spent on this event.
        seed: The seed of those draws.
        rule: The event's exact definition. None if it is the output's shape or an exception, which
            no key can change, so that one call on each data set settles it.
    """

    pair: tuple[Shaped[np.ndarray, "..."], Shaped[np.ndarray, "..."]]
    event: str
    counts: tuple[int, int]
    num_samples: int
    alpha: float
    seed: int
    rule: Event | None = dataclasses.field(repr=False)

    def replay(self, mechanism: Mechanism, *, seed: int | None = None) -> tuple[int, int]:
        """Counts the event again, on the same mechanism or a corrected one.

        Args:
            mechanism: As for `audit`.
            seed: For new draws. By default the witness's own are repeated, as far as the
                mechanism takes its noise from the key or the global generators.

        Returns:
            The count on each data set, out of `num_samples`.

        Raises:
            InputError: The mechanism cannot be sampled, or its output has another size.
        """
        seed = self.seed if seed is None else check_seed(seed)
        sampler = sampler_for(mechanism, self.pair)
        if isinstance(sampler, CompiledSampler):
            first, second = (sampler.programs[signature(records)] for records in self.pair)
            if self.rule is None:
                return int(first.form == self.event), int(second.form == self.event)
            if first.failure or second.failure:
                sampler = PlainSampler(mechanism, self.pair)
            elif missing := self.rule.statistic.entries() - {*first.names, *second.names}:
                raise InputError(
                    f"The witness is about {min(missing)}, but with this mechanism {first.form}. "
                    "Audit it afresh."
                )
        if self.rule is None:
            raise InputError(
                "The witness is about traced code, and this mechanism runs as plain Python. Audit "
                "it afresh."
            )
        with sampling(sampler, "Replaying the witness", 2 * self.num_samples):
            return count_event(sampler, self.pair, self.rule, self.num_samples, seed=seed)


def count_event(
    sampler: Sampler, pair: tuple[Records, Records], event: Event, num_samples: int, *, seed: int
) -> tuple[int, int]:
    """Counts `event` on draws that no other stage sees, straight from its definition."""
    sources = streams(enumerate(pair), seed=seed, stage="confirm")
    first, second = sampler.count_event(sources, num_samples, event)
    return first, second
