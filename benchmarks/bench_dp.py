"""A whole audit of a noisy sum, against NumPy drawing and counting as many samples."""

from collections.abc import Callable

from benchmarks._case import Case

_NUM_SAMPLES = 80_000_000
_CHUNK = 2**16
_NUM_BINS = 2048


def _ours() -> Callable[[], str]:
    import jax

    from jaxtrust.dp import audit

    def noisy_sum(key: jax.Array, records: jax.Array) -> jax.Array:
        return records.sum() + jax.random.laplace(key)

    def run() -> str:
        result = audit(noisy_sum, epsilon=1.0, num_samples=_NUM_SAMPLES)
        return f"{result.num_samples:,} draws, epsilon at least {result.epsilon_lower_bound:.3f}"

    return run


def _numpy() -> Callable[[], str]:
    import numpy as np

    def run() -> str:
        # Equal bins are NumPy's fastest way to count: they need no search.
        rng, counts = np.random.default_rng(0), np.zeros(_NUM_BINS, np.int64)
        for start in range(0, _NUM_SAMPLES, _CHUNK):
            draws = rng.laplace(1.0, size=min(_CHUNK, _NUM_SAMPLES - start))
            bins = (64 * draws + _NUM_BINS / 2).clip(0, _NUM_BINS - 1).astype(np.intp)
            counts += np.bincount(bins, minlength=_NUM_BINS)
        return f"{counts.sum():,} draws"

    return run


def cases() -> list[Case]:
    """Lists the comparisons."""
    return [Case("dp: audit of a noisy sum", "NumPy, drawing and counting only", _ours, _numpy)]
