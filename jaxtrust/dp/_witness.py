"""The evidence behind a bound, and how it is counted."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxtrust.core import InputError, check_seed, progress
from jaxtrust.dp._events import Event
from jaxtrust.dp._neighbours import Records
from jaxtrust.dp._programs import Mechanism, trace
from jaxtrust.dp._sampling import Chunk, Sampler, stream, to_host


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

    pair: tuple[Float[np.ndarray, " records"], Float[np.ndarray, " other_records"]]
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
            seed: For new draws. By default the witness's own are repeated.

        Returns:
            The count on each data set, out of `num_samples`.

        Raises:
            InputError: The mechanism cannot be sampled, or its output has another size.
        """
        seed = self.seed if seed is None else check_seed(seed)
        programs = [trace(mechanism, records) for records in self.pair]
        if self.rule is None:
            return int(programs[0].form == self.event), int(programs[1].form == self.event)
        for program in programs:
            if program.num_outputs != len(self.rule.weights):
                raise InputError(
                    f"The witness is about {len(self.rule.weights)} output values, but with this "
                    f"mechanism {program.form}. Audit it afresh."
                )
        with progress("Replaying the witness", 2 * self.num_samples) as advance:
            sampler = Sampler(dict(zip(map(len, self.pair), programs, strict=True)), advance)
            return count_event(sampler, self.pair, self.rule, self.num_samples, seed=seed)


def count_event(
    sampler: Sampler, pair: tuple[Records, Records], event: Event, num_samples: int, *, seed: int
) -> tuple[int, int]:
    """Counts `event` on draws that no other stage sees, straight from its definition."""

    def count_fn(chunk: Chunk, count: int) -> Any:
        return np.count_nonzero(event.holds(to_host(chunk, count)))

    sources = [stream(each, seed=seed, stage="confirm", index=at) for at, each in enumerate(pair)]
    count, other_count = sampler.tally(sources, num_samples, count_fn).tolist()
    return count, other_count
