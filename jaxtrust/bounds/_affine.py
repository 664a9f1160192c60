"""Ops that are affine in their computed inputs. One description gives all of their bounds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxtrust.models import OPS, Node


class Affine(NamedTuple):
    """How an op's stored inputs enter `W x + b`.

    Attributes:
        factors: The inputs that make up `W`. They must not be computed.
        verbatim: Other inputs that must not be computed, and whose sign matters, such as indices.
        either_factor: The op is a product, so whichever of two inputs is stored makes up `W`.
        absolute: Evaluates `|W| x + |b|`, given the absolute value of each stored input. By
            default the op itself does.
        moves_only: The op only puts entries in other places, once each, and so never rounds.
    """

    factors: tuple[int, ...] = ()
    verbatim: tuple[int, ...] = ()
    either_factor: bool = False
    absolute: Callable[..., Array] | None = None
    moves_only: bool = False

    def applies(self, computed: Sequence[bool]) -> bool:
        """Whether the op is affine when these of its inputs are computed."""
        if self.either_factor:
            return sum(computed) == 1
        return not any(computed[place] for place in self.factors + self.verbatim)


@dataclasses.dataclass(frozen=True, eq=False)
class AffineMap:
    """One node as a function of its computed inputs. `stored` is None where an input is one."""

    rule: Affine
    node: Node
    stored: Sequence[Array | None]

    def __call__(self, *inputs: Array) -> Array:
        """Gives `W x + b`."""
        op = OPS[self.node.op]
        return self._evaluate(op.for_gradients or op.evaluate, self.stored, inputs)

    def linear(self, *inputs: Array) -> Array:
        """Gives `W x`."""
        stored = [
            array if array is None or self._is_kept(place) else jnp.zeros_like(array)
            for place, array in enumerate(self.stored)
        ]
        return self._evaluate(OPS[self.node.op].evaluate, stored, inputs)

    def absolute(self, *inputs: Array, with_offset: bool) -> Array:
        """Gives `|W| x`, plus `|b|` if asked."""

        def prepare(place: int, array: Array | None) -> Array | None:
            if array is None or place in self.rule.verbatim:
                return array
            return jnp.abs(array) if self._is_kept(place) or with_offset else jnp.zeros_like(array)

        stored = [prepare(place, array) for place, array in enumerate(self.stored)]
        return self._evaluate(self.rule.absolute or OPS[self.node.op].evaluate, stored, inputs)

    def _is_kept(self, place: int) -> bool:
        """Whether a stored input is part of `W`, and not of `b`."""
        return self.rule.either_factor or place in self.rule.factors + self.rule.verbatim

    def _evaluate(
        self, fn: Callable[..., Array], stored: Sequence[Array | None], inputs: Sequence[Array]
    ) -> Array:
        given = iter(inputs)
        return fn(*(next(given) if array is None else array for array in stored), **self.node.attrs)


def absolute_batch_norm(
    x: Array, scale: Array, bias: Array, mean: Array, variance: Array, **settings: Any
) -> Array:
    """Batch norm subtracts its mean, which must count as an addition here."""
    return OPS["batch_norm"].evaluate(x, scale, bias, -mean, variance, **settings)
