"""The set of inputs that attacks search and proofs cover: one definition for both."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np
from jaxtyping import Bool, Float

from jaxtrust.core._checks import check_choice, check_number
from jaxtrust.core._errors import InputError
from jaxtrust.core.data import image_layout

Clip = tuple[float, float] | Literal["auto"] | None
Points = Float[np.ndarray, " rows *shape"]

_ORDERS = {"linf": np.inf, "l2": 2}


@dataclasses.dataclass(frozen=True)
class Ball:
    """All inputs within `eps` of a point in the norm `norm`, and inside `clip` if it is set."""

    norm: str
    eps: float
    clip: tuple[float, float] | None

    @classmethod
    def checked(
        cls, norm: str, eps: Any, clip: Clip, *, x: Points, own_range: tuple[float, float] | None
    ) -> "Ball":
        """Checks the user's options against the points `x`, and settles `clip="auto"`."""
        if isinstance(clip, str) and clip == "auto":
            in_unit_range = image_layout(x.shape[1:]) and x.min() >= 0 and x.max() <= 1
            clip = own_range or ((0.0, 1.0) if in_unit_range else None)
        limits = None if clip is None else _check_clip(clip, x)
        return cls(check_choice("norm", norm, _ORDERS), check_number("eps", eps), limits)

    def with_eps(self, eps: float) -> "Ball":
        """Gives the same set at another radius."""
        return dataclasses.replace(self, eps=eps)

    def describe(self) -> str:
        """Words the set, to follow "changes of"."""
        size = {
            "linf": f"at most {self.eps:.4g} in each input value (Linf)",
            "l2": f"at most {self.eps:.4g} in total length (L2)",
        }[self.norm]
        if self.clip is None:
            return f"{size}, with no limit on the values"
        return f"{size}, staying within [{self.clip[0]:g}, {self.clip[1]:g}]"

    def settings(self) -> dict[str, Any]:
        """Gives the options that reproduce this set, as JSON values."""
        return {"norm": self.norm, "eps": self.eps, "clip": self.clip and list(self.clip)}

    def inner(
        self, x: Points, unrounded: Points | None = None
    ) -> tuple[Points, Points, Float[np.ndarray, " rows"]]:
        """Gives a box and radii, in `x`'s dtype, within the set around `x` and `unrounded` too."""
        lower, upper = self._box(x, self.eps)
        if unrounded is not None:
            others = self._box(unrounded, self.eps)
            lower, upper = np.maximum(lower, others[0]), np.minimum(upper, others[1])
        lower, upper = _round(lower, x.dtype, np.inf), _round(upper, x.dtype, -np.inf)
        # An attack measures lengths in `x`'s dtype, which can be off by this much.
        radius = np.full(len(x), self.eps * (1 - 1e-5 * (self.norm == "l2")), x.dtype)
        return np.minimum(lower, x), np.maximum(upper, x), radius

    def outer(self, x: Points, dtype: Any) -> tuple[Points, Points, Float[np.ndarray, " rows"]]:
        """Gives a box and radii, in `dtype`, that hold the set however its points are rounded."""
        rounding = self._rounding(x)
        lower, upper = self._box(x, self.eps + rounding)
        # Through `x`'s dtype, since the model may see a limit such as 0.1 rounded either way.
        lower, upper = _round(lower, x.dtype, -np.inf), _round(upper, x.dtype, np.inf)
        radius = _round(self.eps + self._lengths(rounding), dtype, np.inf)
        return lower.astype(dtype), upper.astype(dtype), radius

    def contains(self, x: Points, moved: Points) -> Bool[np.ndarray, " rows"]:
        """Says of each row of `moved` whether it lies in the set around that row of `x`."""
        lower, upper, _ = self.inner(x)
        in_box: Any = ((lower <= moved) & (moved <= upper)).reshape(len(x), -1).all(axis=1)
        if self.norm == "linf":
            return in_box
        return in_box & (self._lengths(moved.astype(np.float64) - x) <= self.eps)

    def _box(self, x: Points, reach: Any) -> tuple[Points, Points]:
        low, high = self.clip or (-np.inf, np.inf)
        exact = x.astype(np.float64)
        return np.maximum(exact - reach, low), np.minimum(exact + reach, high)

    def _rounding(self, x: Points) -> Points:
        """Bounds the error of casting a point to `x`'s dtype and of adding a change to it there."""
        limits = np.finfo(x.dtype)
        return 2 * float(limits.eps) * (np.abs(x, dtype=np.float64) + self.eps) + float(limits.tiny)

    def _lengths(self, offsets: Points) -> Float[np.ndarray, " rows"]:
        return np.linalg.norm(offsets.reshape(len(offsets), -1), _ORDERS[self.norm], axis=1)


def _round(exact: np.ndarray, dtype: Any, towards: float) -> np.ndarray:
    with np.errstate(over="ignore"):
        nearest = exact.astype(dtype)
        behind = nearest < exact if towards > 0 else nearest > exact
        return np.where(behind, np.nextafter(nearest, np.asarray(towards, dtype)), nearest)


def _check_clip(clip: Any, x: Points) -> tuple[float, float]:
    try:
        low, high = (math.nan, math.nan) if isinstance(clip, str) else map(float, clip)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(
            f"`clip` must be two finite numbers (low, high) with low < high, None for no limit, "
            f'or "auto"; got {clip!r}.'
        )
    with np.errstate(over="ignore"):
        outside = np.argwhere((x < x.dtype.type(low)) | (x > x.dtype.type(high)))
    if len(outside):
        raise InputError(
            f"Example {outside[0][0]} holds the value {x[tuple(outside[0])]:g}, outside the range "
            f"[{low:g}, {high:g}] of `clip`. Scale the data, or widen the range."
        )
    return low, high
