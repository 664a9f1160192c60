"""Chooses how a mechanism is sampled."""

import contextlib
from collections.abc import Iterator, Sequence

from jaxtrust.core import progress
from jaxtrust.dp._calling import Mechanism
from jaxtrust.dp._fused import compiled_sampler
from jaxtrust.dp._neighbours import Records
from jaxtrust.dp._plain import PlainSampler
from jaxtrust.dp._programs import NotVectorisable, trace_all
from jaxtrust.dp._sampling import Sampler


def sampler_for(mechanism: Mechanism, datasets: Sequence[Records]) -> Sampler:
    """Vectorises the mechanism if that is faithful, and calls it as plain Python otherwise."""
    try:
        return compiled_sampler(trace_all(mechanism, datasets))
    except NotVectorisable:
        return PlainSampler(mechanism, datasets)


@contextlib.contextmanager
def sampling(sampler: Sampler, description: str, num_samples: int) -> Iterator[None]:
    """Shows progress, and keeps any processes, for so many draws."""
    with contextlib.ExitStack() as stack:
        sampler.advance = stack.enter_context(progress(description, num_samples))
        if isinstance(sampler, PlainSampler):
            stack.enter_context(sampler.running(num_samples))
        yield


def name_of(mechanism: Mechanism) -> str:
    """Names a mechanism for the record."""
    return getattr(mechanism, "__qualname__", type(mechanism).__qualname__)
