"""Bounds on what a network can output over a box of inputs."""

from jaxtrust.bounds._arrays import namespace as namespace
from jaxtrust.bounds._arrays import repeat as repeat
from jaxtrust.bounds._arrays import spread as spread
from jaxtrust.bounds._arrays import top_indices as top_indices
from jaxtrust.bounds._ascent import Goal as Goal
from jaxtrust.bounds._ascent import Tuning as Tuning
from jaxtrust.bounds._backward import Bound as Bound
from jaxtrust.bounds._backward import Region as Region
from jaxtrust.bounds._batch import METHODS as METHODS
from jaxtrust.bounds._batch import Bounder as Bounder
from jaxtrust.bounds._batch import crown_multiply_adds as crown_multiply_adds
from jaxtrust.bounds._chain import Chain as Chain
from jaxtrust.bounds._chain import as_chain as as_chain
from jaxtrust.bounds._chain import times as times
from jaxtrust.bounds._chain_bounds import ChainBounds as ChainBounds
from jaxtrust.bounds._choosing import bounder_for as bounder_for
from jaxtrust.bounds._context import Context as Context
from jaxtrust.bounds._facts import onto_sources as onto_sources
from jaxtrust.bounds._facts import slack_at as slack_at
from jaxtrust.bounds._public import crown, interval, ssip
from jaxtrust.bounds._relaxations import Box as Box
from jaxtrust.bounds._rounding import Rounding as Rounding
from jaxtrust.bounds._rules import check_supported as check_supported
from jaxtrust.bounds._sketch import Linear as Linear
from jaxtrust.bounds._sketch_ascent import Ascended as Ascended
from jaxtrust.bounds._sketch_ascent import Ascent as Ascent
from jaxtrust.bounds._stages import nonlinear_nodes as nonlinear_nodes
from jaxtrust.bounds._stages import splittable as splittable
from jaxtrust.bounds._stages import tunable as tunable
from jaxtrust.bounds._sweeping import Sweep as Sweep
from jaxtrust.bounds._sweeping import sweep as sweep
from jaxtrust.bounds._tuning import bound_goal as bound_goal
from jaxtrust.bounds._tuning import tune as tune
from jaxtrust.bounds._tuning import tuning_compiler_options as tuning_compiler_options
from jaxtrust.bounds._unrollable import is_tiny as is_tiny
from jaxtrust.bounds._unrollable import suits_unrolling as suits_unrolling
from jaxtrust.bounds._zonotopes import sketch_of as sketch_of
from jaxtrust.bounds._zonotopes import suits_zonotopes as suits_zonotopes

__all__ = ["crown", "interval", "ssip"]


def __dir__() -> list[str]:
    return __all__
