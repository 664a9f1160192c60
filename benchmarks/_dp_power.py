"""What the audit can show: `python -m benchmarks._dp_power bounds [DRAWS] [NAME ...] | rates`."""

import math
import sys
import time
from collections.abc import Callable

import jax
import numpy as np

from benchmarks._dp_subjects import SUBJECTS
from jaxtrust import dp

# DP-Sniper's bounds hold with 90% confidence.
_ALPHA = 0.1
_SCALAR_DRAWS, _VECTOR_DRAWS = 100_000_000, 30_000_000
_CLASSIC_DRAWS = 4_000_000


def bound(name: str, num_samples: int | None = None) -> dp.DPResult:
    """Audits one of DP-Sniper's mechanisms, with more draws if its output is a single value."""
    subject = SUBJECTS[name]
    output = jax.eval_shape(subject.mechanism, jax.random.key(0), np.ones(subject.num_queries))
    is_scalar = sum(leaf.size for leaf in jax.tree.leaves(output)) == 1
    return dp.audit(
        subject.mechanism,
        epsilon=0.1,
        neighbours=subject.neighbours,
        num_queries=subject.num_queries,
        alpha=_ALPHA,
        num_samples=num_samples or (_SCALAR_DRAWS if is_scalar else _VECTOR_DRAWS),
    )


def bounds(words: list[str]) -> None:
    """Prints each bound beside DP-Sniper's published one."""
    draws = next((int(word) for word in words if word.isdigit()), None)
    for name in [word for word in words if not word.isdigit()] or SUBJECTS:
        start = time.process_time()
        found, published = bound(name, draws).epsilon_lower_bound, SUBJECTS[name].published
        seconds = time.process_time() - start
        print(
            f"| {name} | {found:.4f} | {published:.4f} | {found / published:.0%} | {seconds:.0f} |"
        )


def rates(_words: list[str]) -> None:
    """Prints how often a small overspend is refuted, and how often a tight claim is."""

    def refuted(epsilon: float, overspend: float, runs: int, draws: int) -> None:
        def noisy_sum(key: jax.Array, records: jax.Array) -> jax.Array:
            return records.sum() + 0.5 / (overspend * epsilon) * jax.random.laplace(key)

        results = (
            dp.audit(noisy_sum, epsilon=epsilon, bounds=(-0.5, 0.5), num_samples=draws, seed=seed)
            for seed in range(runs)
        )
        count = sum(result.violated for result in results)
        print(f"{overspend} times {epsilon:.3g}, {draws:,} draws: {count} of {runs} refuted")

    refuted(math.log(3), 1.05, 20, _CLASSIC_DRAWS)
    refuted(0.1, 1.2, 20, _CLASSIC_DRAWS)
    refuted(math.log(3), 1, 200, _CLASSIC_DRAWS // 10)


_COMMANDS: dict[str, Callable[[list[str]], None]] = {"bounds": bounds, "rates": rates}

if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in _COMMANDS:
        sys.exit(__doc__)
    _COMMANDS[sys.argv[1]](sys.argv[2:])
