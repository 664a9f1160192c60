"""Affine forms: each value is a linear function of shared symbols that range over [-1, 1].

The values of a tensor then make up a zonotope, as in DeepZ (Singh et al., NeurIPS 2018). The
coefficients stay on the device in blocks of one size, so that an op is compiled once for each
shape, however many symbols there are. All arithmetic is in float64.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rounding import Rounding

BLOCK = 128

_LEAST_SHARE = 2.0**-12
"""An error under this share of its entry's reach is not worth a symbol."""

Terms = dict[int, Float[Array, " block *shape"]]


class Form(NamedTuple):
    """A value, which lies within `rest` of `centre + sum(terms * symbols)`.

    Attributes:
        centre: Its value where all symbols are 0.
        terms: The coefficients, by the number of their block. Absent blocks are zero.
        reach: Bounds the sum of their absolute values.
        rest: What has no symbol: rounding, and small errors.
        box: Holds the value.
    """

    centre: Any
    terms: Terms
    reach: Any
    rest: Any
    box: Box

    @property
    def radius(self) -> Any:
        """Bounds the value's distance from the centre."""
        return np.maximum(self.box.upper - self.centre, self.centre - self.box.lower)

    @property
    def magnitude(self) -> Any:
        """Bounds the sum of the sizes of all its parts, and so the value too."""
        return abs(self.centre) + self.reach + self.rest

    def columns(self, entries: Int[np.ndarray, " count"], num_blocks: int) -> np.ndarray:
        """Gives the coefficients of some entries, as a row for each."""
        rows = np.zeros((len(entries), num_blocks, BLOCK))
        for number, block in self.terms.items():
            rows[:, number] = np.asarray(block).reshape(BLOCK, -1)[:, entries].T
        return rows.reshape(len(entries), num_blocks * BLOCK)


class Symbols:
    """Hands out the symbols of one pass, and builds forms from them.

    Attributes:
        num_blocks: How many are in use.
    """

    def __init__(self, rounding: Rounding) -> None:
        self.rounding, self.num_blocks = rounding, 0

    def fresh(self, sizes: np.ndarray) -> Terms:
        """Gives a symbol to each entry whose size is not zero, in their order."""
        entries, terms = np.flatnonzero(sizes), {}
        for start in range(0, len(entries), BLOCK):
            chosen, block = entries[start : start + BLOCK], np.zeros((BLOCK, sizes.size))
            block[np.arange(len(chosen)), chosen] = sizes.ravel()[chosen]
            terms[self.num_blocks] = jax.device_put(block.reshape(BLOCK, *sizes.shape))
            self.num_blocks += 1
        return terms

    def form(self, centre: Any, terms: Terms, reach: Any, rest: Any, box: Box) -> Form:
        """Gives the form, with room for the rounding of `reach` and `rest` and its box cut down."""
        error = self.rounding.of_bounds(BLOCK + len(terms))
        reach, rest = reach * (1 + error), rest * (1 + error)
        own: Any = Box.around(centre, reach + rest + error * abs(centre))
        return Form(centre, terms, reach, rest, box.within(own))

    def named(self, form: Form) -> Form:
        """Gives symbols to what is large in `rest`, so that it can cancel later."""
        moved = np.where(form.rest > _LEAST_SHARE * form.reach, form.rest, 0)
        moved = np.where(moved > self.rounding.floor**0.5, moved, 0)
        terms = form.terms | self.fresh(moved)
        return self.form(form.centre, terms, form.reach + moved, form.rest - moved, form.box)


def mapped(
    linear_fn: Callable[..., Array], parts: Sequence[Terms], shapes: Sequence[Any], *given: Any
) -> tuple[Terms, Any]:
    """Applies a `blockwise` function to the terms of its inputs. Gives the new terms and reach."""
    given, terms, reaches = jax.device_put(given), {}, []
    for number in sorted({number for part in parts for number in part}):
        pairs = zip(parts, shapes, strict=True)
        blocks = [part[number] if number in part else _zeros(shape) for part, shape in pairs]
        terms[number], reach = linear_fn(blocks, *given)
        reaches.append(reach)
    return terms, sum(map(np.asarray, reaches))


def blockwise(*static: str) -> Callable[[Callable[..., Array]], Callable[..., Any]]:
    """Turns `fn(one term of each input, *given, **static)` into a compiled step for `mapped`."""

    def decorate(fn: Callable[..., Array]) -> Callable[..., Any]:
        def step(blocks: Sequence[Array], *given: Any, **settings: Any) -> tuple[Array, Array]:
            block = jax.vmap(lambda terms: fn(terms, *given, **settings))(blocks)
            return block, jnp.abs(block).sum(0)

        step.__name__ = step.__qualname__ = fn.__name__
        return jax.jit(step, static_argnames=static)

    return decorate


@functools.lru_cache(maxsize=8)
def _zeros(shape: tuple[int, ...]) -> Array:
    return jax.device_put(np.zeros((BLOCK, *shape)))
