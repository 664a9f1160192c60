"""ART's composite attack, which chains four of our threat models with a turn and Linf noise."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from art.estimators.classification.classifier import ClassifierMixin
from art.estimators.estimator import BaseEstimator, LossGradientsMixin
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxtrust.art._evading import Evasion
from jaxtrust.attacks import threats
from jaxtrust.core import InputError, check_choice

Image = Float[Array, "height width channels"]
Scene = tuple[Image, Int[Array, " stages"]]
Range = tuple[float, float]

# In the order of ART's numbers for them. The last has a value for each pixel.
_WIDEST = {
    "hue_epsilon": (-math.pi, math.pi),
    "sat_epsilon": (0, math.inf),
    "rot_epsilon": (-360, 360),
    "bri_epsilon": (-1, 1),
    "con_epsilon": (0, math.inf),
    "pgd_epsilon": (-1, 1),
}
_NOISE = len(_WIDEST) - 1


class CompositeAdversarialAttackPyTorch(Evasion):
    """Hue, saturation, rotation, brightness, contrast and Linf noise, in a chain, on any model.

    The arguments are ART's, and a `seed`. All stages are optimised together. `"scheduled"` tries
    `max_iter` random orders in place of learning one, and `early_stop` has no effect.
    """

    _estimator_requirements = (BaseEstimator, LossGradientsMixin, ClassifierMixin)
    _counts: ClassVar = {"max_iter": 1, "max_inner_iter": 1}

    norm = math.inf

    def __init__(
        self,
        classifier: Any,
        enabled_attack: tuple[int, ...] = (0, 1, 2, 3, 4, 5),
        hue_epsilon: Range = (-math.pi, math.pi),
        sat_epsilon: Range = (0.7, 1.3),
        rot_epsilon: Range = (-10.0, 10.0),
        bri_epsilon: Range = (-0.2, 0.2),
        con_epsilon: Range = (0.7, 1.3),
        pgd_epsilon: Range = (-8 / 255, 8 / 255),
        early_stop: bool = True,
        max_iter: int = 5,
        max_inner_iter: int = 10,
        attack_order: str = "scheduled",
        batch_size: int = 1,
        verbose: bool = True,
        *,
        seed: int = 0,
    ) -> None:
        self._keep(locals())

    def _attack(self, model: Any, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> Any:
        ranges = [getattr(self, name) for name in _WIDEST]
        chain = _Chain(self.enabled_attack, ranges, is_shuffled=self.attack_order != "fixed")
        chain.optimiser = threats.SignAscent(num_steps=2 * self.max_inner_iter, num_restarts=2)
        clip: Any = "auto" if options["clip"] is None else tuple(options["clip"])
        num_rounds = self.max_iter if self.attack_order == "scheduled" else 1
        found, rows = x.copy(), np.arange(len(x))
        for seed in np.random.SeedSequence(self.seed).generate_state(num_rounds).tolist():
            result = threats.attack(
                model, x[rows], y[rows], threat=chain, strength=1, clip=clip, seed=seed
            )
            found[rows] = result.adversarial.reshape(x[rows].shape)
            if not len(rows := rows[result.robust]):
                break
        return found

    def _check_params(self) -> None:
        super()._check_params()
        orders = ("fixed", "random", "scheduled")
        self.attack_order: str = check_choice("attack_order", self.attack_order, orders)
        stages = self.enabled_attack if isinstance(self.enabled_attack, tuple | list) else ()
        if not stages or sorted(stages) != [at for at in range(len(_WIDEST)) if at in stages]:
            raise InputError(
                "`enabled_attack` must be a tuple of distinct numbers from 0 to 5, such as (0, 3); "
                f"got {self.enabled_attack!r}."
            )
        for name, (least, most) in _WIDEST.items():
            ends = np.asarray(getattr(self, name))
            is_pair = ends.shape == (2,) and ends.dtype.kind in "fiu" and np.isfinite(ends).all()
            if not (is_pair and least <= ends[0] <= ends[1] <= most):
                raise InputError(
                    f"`{name}` must be (low, high) within ({least:g}, {most:g}), got "
                    f"{getattr(self, name)!r}."
                )


class _Chain(threats.ThreatModel):
    """The parameters are the five amounts and then the noise. The strength is not used."""

    def __init__(self, stages: tuple[int, ...], ranges: list[Range], *, is_shuffled: bool) -> None:
        self.stages, self.is_shuffled = tuple(map(int, stages)), is_shuffled
        self.ranges = [(float(low), float(high)) for low, high in ranges]

    def prepare(self, key: PRNGKeyArray, image: Image) -> Scene:
        order = jnp.arange(len(self.stages))
        return image, jax.random.permutation(key, order) if self.is_shuffled else order

    def limits(self, scene: Scene, strength: Array) -> tuple[np.ndarray, np.ndarray]:
        counts = [1] * _NOISE + [scene[0].size * (_NOISE in self.stages)]
        lower, upper = np.repeat(self.ranges, counts, axis=0).T
        return lower, upper

    def alter(self, amounts: Float[Array, " amounts"], scene: Scene, strength: Array) -> Image:
        def dial(name: str, amount: Array) -> Any:
            return lambda image: threats.THREATS[name].alter(amount, image, strength)

        stage_fns = (
            dial("Hue", amounts[0]),
            dial("Saturation", amounts[1] - 1),
            lambda image: _turned(image, amounts[2]),
            dial("Brightness", amounts[3]),
            dial("Contrast", amounts[4] - 1),
            lambda image: image + amounts[_NOISE:].reshape(image.shape),
        )

        def apply(image: Image, at: Array) -> tuple[Image, None]:
            changed = jax.lax.switch(at, [stage_fns[each] for each in self.stages], image)
            return jnp.clip(changed, 0, 1), None

        return jax.lax.scan(apply, *scene)[0]


def _turned(image: Image, degrees: Array) -> Image:
    """Turns anticlockwise about the centre, bilinearly, with zeros outside."""
    middle = (np.array(image.shape[:2], np.float32)[:, None, None] - 1) / 2
    rows, columns = np.indices(image.shape[:2], np.float32) - middle
    cos, sin = jnp.cos(jnp.deg2rad(degrees)), jnp.sin(jnp.deg2rad(degrees))
    places = jnp.stack([cos * rows + sin * columns, cos * columns - sin * rows]) + middle
    return threats.sample(image, places)
