"""The classic test against NumPy's bare draws, and the audit against DP-Sniper where installed."""

import functools
import importlib
import os
import tempfile
import time
from collections.abc import Callable

from benchmarks._case import Case, SelfTimed

_NUM_DATASETS, _SUBSETS, _DRAWS = 500, 8, 20_000
# The draws with which the audit is expected to reach DP-Sniper's bound.
_TO_MATCH = {"Laplace": 20_000_000, "NoisyMax3": 400_000_000}


def cases() -> list[Case]:
    """Lists the comparisons."""
    return [
        Case("dp: classic test, 80 million draws", "NumPy, drawing only", _classic, _numpy),
        *(
            Case(
                f"dp: bound on {name}",
                "DP-Sniper",
                *(functools.partial(side, name) for side in (_audit, _sniper)),
            )
            for name in _TO_MATCH
        ),
    ]


def _classic(num_datasets: int = _NUM_DATASETS, draws: int = _DRAWS) -> Callable[[], str]:
    from jaxtrust import dp

    tester = dp.StochasticTester(
        dp.mechanisms.count(0.1),
        dp.HaltonSequence(3, True, 1.0, -0.5),
        epsilon=0.1,
        num_datasets=num_datasets,
        num_samples_per_histogram=draws,
    )

    def run() -> str:
        result = tester.run()
        return f"{result.num_failures} of {result.num_compared:,} comparisons failed"

    return run


def _numpy() -> Callable[[], str]:
    import numpy as np

    def run() -> str:
        rng, histograms = np.random.default_rng(0), range(_NUM_DATASETS * _SUBSETS)
        return f"{sum(rng.laplace(scale=10, size=_DRAWS).size for _ in histograms):,} draws"

    return run


def _audit(name: str) -> Callable[[], str]:
    from benchmarks._dp_power import bound

    return lambda: f"epsilon at least {bound(name, _TO_MATCH[name]).epsilon_lower_bound:.4f}"


def _import_sniper(_worker: int) -> None:
    """Keeps the imports of its workers off its clock."""
    importlib.import_module("dpsniper.search.ddsearch")
    time.sleep(1)  # so that no worker takes two of these


def _sniper(name: str) -> Callable[[], SelfTimed]:
    """Its logistic score, with the sizes and the optimiser of its paper, on every core."""
    importlib.import_module("dpsniper")
    os.environ["OMP_NUM_THREADS"] = "1"  # it has a process a core, whose threads would compete
    from dpsniper.attack.dpsniper import DPSniper
    from dpsniper.classifiers.classifier_factory import LogisticRegressionFactory
    from dpsniper.classifiers.torch_optimizer_factory import SGDOptimizerFactory
    from dpsniper.input.input_domain import InputBaseType, InputDomain
    from dpsniper.input.pattern_generator import PatternGenerator
    from dpsniper.mechanisms.laplace import LaplaceMechanism
    from dpsniper.mechanisms.report_noisy_max import ReportNoisyMax3
    from dpsniper.search.ddconfig import DDConfig
    from dpsniper.search.ddsearch import DDSearch
    from dpsniper.utils.initialization import initialize_dpsniper
    from dpsniper.utils.my_multiprocessing import the_parallel_executor

    from jaxtrust.core import num_cores

    mechanism, size = {"Laplace": (LaplaceMechanism(), 1), "NoisyMax3": (ReportNoisyMax3(), 5)}[
        name
    ]
    inputs = PatternGenerator(InputDomain(size, InputBaseType.FLOAT, [-10, 10]), size > 1)
    config = DDConfig(n_processes=num_cores())
    scores = LogisticRegressionFactory(in_dimensions=1, optimizer_factory=SGDOptimizerFactory())

    def run() -> SelfTimed:
        with (
            tempfile.TemporaryDirectory() as out,
            initialize_dpsniper(config, out, torch_threads=1),
        ):
            the_parallel_executor.execute(_import_sniper, range(num_cores()))
            start = time.perf_counter()
            witness = DDSearch(mechanism, DPSniper(mechanism, scores, config), inputs, config).run()
            witness.compute_eps_high_precision(mechanism, config)
            seconds = time.perf_counter() - start
        return SelfTimed(f"epsilon at least {witness.lower_bound:.4f}", seconds)

    return run
