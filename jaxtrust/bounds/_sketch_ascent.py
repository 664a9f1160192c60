"""Finds good multipliers for a sketch, by ascent on alpha-CROWN's and beta-CROWN's parameters.

Nothing here needs to be exact, and it runs in float32: `Sketch.bound` judges the result.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtrust.bounds._sketch import Linear, Sides, Sketch

_RATE, _LAST_RATE = 0.3, 0.03
_MOMENTUM, _SMOOTHING = 0.5, 0.9
_MOST_MOVING = 1536

PerHinge = Float[np.ndarray, "batch hinges"]


class Ascended(NamedTuple):
    """The best iterate for each goal.

    Attributes:
        bounds: Sound ones.
        settings: The slope below each free ReLU, and the weight of each assumed side.
        losses: What each free ReLU's relaxation costs the bound, by estimate.
        points: The moving symbols at which the bound is least.
    """

    bounds: Float[np.ndarray, " batch"]
    settings: PerHinge
    losses: PerHinge
    points: Float[np.ndarray, "batch moving"]


class Ascent:
    """Bounds functions over one sketch. A ReLU's gap is its excess over `slopes * z`."""

    def __init__(self, sketch: Sketch, pinned: Float[np.ndarray, " symbols"] | None = None) -> None:
        """The ascent, though not the bound, takes symbols to stay at `pinned` unless that is 0."""
        self.sketch, hinges = sketch, sketch.hinges
        self._pinned = np.zeros(sketch.logits.rows.shape[1]) if pinned is None else pinned
        self._moving = np.setdiff1d(np.flatnonzero(self._pinned == 0), hinges.places)
        self._rows, self._links, self._centre = self._parted(hinges.inputs)
        self._slopes, self._heights = (
            each.astype(np.float32) for each in (hinges.slopes, hinges.heights)
        )

    def from_start(self, goals: Linear, num_steps: int) -> Ascended:
        """Bounds goals over the whole box, from the slopes that give the zonotope's own bound."""
        settings = np.tile(self._slopes, (len(goals.centre), 1))
        return self(goals, np.zeros(settings.shape, np.int8), settings, num_steps)

    def focused(self, goal: Linear, found: Ascended) -> "Ascent":
        """Gives a faster ascent for one goal: it moves only the symbols most likely to turn."""
        rows, links, _ = self._parted(goal)
        weights, _, multipliers = self._backward(links, 0 * found.settings, found.settings)
        total = (rows + multipliers @ self._rows)[0]
        sway = np.sqrt(weights[0] ** 2 @ self._rows**2) + 1e-30
        ranks = np.argsort(-sway * np.exp(-abs(total) / sway))
        pinned = self._pinned.copy()
        pinned[self._moving[ranks[_MOST_MOVING:]]] = np.where(
            total[ranks[_MOST_MOVING:]] > 0, -1, 1
        )
        return Ascent(self.sketch, pinned)

    def symbols(self, point: Float[np.ndarray, " moving"]) -> Float[np.ndarray, " symbols"]:
        """Gives all symbols at one of the `points`."""
        symbols = self._pinned.copy()
        symbols[self._moving] = point
        return symbols

    def __call__(self, goals: Linear, sides: Sides, settings: PerHinge, num_steps: int) -> Ascended:
        """Takes `num_steps` of Adam from `settings`. There is one goal, or one for each side."""
        rows, links, centre = self._parted(goals)
        first, second = np.zeros_like(settings), np.zeros_like(settings)
        best, highest, mean = settings, np.full(len(sides), -np.inf), np.zeros_like(settings)
        ceiling = np.where(sides == 0, np.float32(1), np.float32(np.inf))
        for step in range(num_steps + 1 if num_steps else 0):
            weights, tilts, multipliers = self._backward(links, sides, settings)
            total = rows + multipliers @ self._rows
            signs, lifts = np.sign(total), np.where((sides == 0) & (weights < 0), self._heights, 0)
            bounds = centre + multipliers @ self._centre + (weights * lifts).sum(1)
            bounds -= np.einsum("bs,bs->b", signs, total)
            best = np.where((bounds > highest)[:, None], settings, best)
            highest, z = np.fmax(bounds, highest), self._centre - signs @ self._rows.T
            for layer in self.sketch.layers[:-1]:
                z += (tilts[:, layer] * z[:, layer] + lifts[:, layer]) @ self._links[:, layer].T
            gradient = z * np.where(sides == 0, np.maximum(weights, 0), -sides * abs(weights))
            mean += (z - mean) / min(step + 1, 8)
            first = _MOMENTUM * first + (1 - _MOMENTUM) * gradient
            second = _SMOOTHING * second + (1 - _SMOOTHING) * gradient**2
            rate = _RATE * (_LAST_RATE / _RATE) ** (step / num_steps)
            rate *= (1 - _SMOOTHING ** (step + 1)) ** 0.5 / (1 - _MOMENTUM ** (step + 1))
            settings = np.clip(settings + rate * first / (np.sqrt(second) + 1e-18), 0, ceiling)
        weights, tilts, multipliers = self._backward(links, sides, best)
        # Splitting gains most where the relaxed optimum lies far above the ReLU itself.
        excess = self._heights - np.maximum(mean, 0) + self._slopes * mean
        losses = np.maximum(-weights, 1e-3 * weights) * np.maximum(excess, 0.1 * self._heights)
        bounds = self.sketch.bound(goals, multipliers, sides)
        points = -np.sign(rows + multipliers @ self._rows)
        return Ascended(bounds, best, np.where(sides == 0, losses + 1e-30, 0), points)

    def values(self, goal: Linear, points: Float[np.ndarray, "batch moving"]) -> Any:
        """Gives the goal at points, with exact ReLUs. No split can lift a bound above that."""
        rows, links, centre = self._parted(goal)
        z = self._centre + points @ self._rows.T
        gaps = np.zeros_like(z)
        for layer in self.sketch.layers:
            gaps[:, layer] = np.maximum(z[:, layer], 0) - self._slopes[layer] * z[:, layer]
            z += gaps[:, layer] @ self._links[:, layer].T
        return centre + points @ rows[0] + gaps @ links[0] - goal.rest

    def _parted(self, linear: Linear) -> tuple[Any, ...]:
        """Gives the rows on moving symbols, those on the ReLUs' gaps, and the constants."""
        own = linear.rows[:, self.sketch.hinges.places]
        centre = linear.centre - own.sum(1) + linear.rows @ self._pinned
        parts = linear.rows[:, self._moving], 2 * own / self.sketch.hinges.heights, centre
        return tuple(part.astype(np.float32, order="C") for part in parts)

    def _backward(self, links: Any, sides: Sides, settings: PerHinge) -> tuple[Any, Any, Any]:
        """Gives each gap's weight, the slope of the line that stands for it, and the multiplier."""
        weights = links + np.zeros_like(settings)
        tilts, multipliers = np.zeros_like(settings), np.zeros_like(settings)
        for layer in reversed(self.sketch.layers):
            weight, side, setting = weights[:, layer], sides[:, layer], settings[:, layer]
            free = np.where(weight < 0, self._slopes[layer], setting)
            pulled = (side > 0) - side * np.sign(weight) * setting
            tilts[:, layer] = np.where(side == 0, free, pulled) - self._slopes[layer]
            multipliers[:, layer] = weight * tilts[:, layer]
            weights += multipliers[:, layer] @ self._links[layer]
        return weights, tilts, multipliers
