"""Threat models that change colours by one number for the whole image."""

import jax.numpy as jnp

from jaxtrust.attacks.threats._arrays import has_colour, with_colours
from jaxtrust.attacks.threats._model import Image, Limits, ThreatModel
from jaxtrust.attacks.threats._optimizers import GridSearch, Scalar


class _Dial(ThreatModel):
    optimizer = GridSearch()

    def limits(self, image: Image, strength: Scalar) -> Limits:
        return -strength, strength


class _ColourDial(_Dial):
    def _caveat(self, shape: tuple[int, ...]) -> str | None:
        if has_colour(shape):
            return None
        return f"{type(self).__name__} cannot change grey images, so surviving it says nothing."


class Brightness(_Dial):
    """Adds at most `strength`. It never darkens."""

    def limits(self, image: Image, strength: Scalar) -> Limits:
        return 0.0, strength

    def alter(self, amount: Scalar, image: Image, strength: Scalar) -> Image:
        return image + amount


class Contrast(_Dial):
    """Multiplies by a factor within `strength` of 1."""

    def alter(self, amount: Scalar, image: Image, strength: Scalar) -> Image:
        return image * (1 + amount)


class Saturation(_ColourDial):
    """Multiplies HSV saturation by a factor within `strength` of 1."""

    def alter(self, amount: Scalar, image: Image, strength: Scalar) -> Image:
        if not has_colour(image.shape):
            return image
        colours = image[..., :3]
        value = colours.max(axis=-1, keepdims=True)
        chroma = value - colours.min(axis=-1, keepdims=True)
        factor = jnp.clip(1 + amount, 0, value / jnp.maximum(chroma, 1e-12))
        return with_colours(image, value - factor * (value - colours))


class Hue(_ColourDial):
    """Turns HSV hue by at most `strength` radians."""

    def alter(self, angle: Scalar, image: Image, strength: Scalar) -> Image:
        if not has_colour(image.shape):
            return image
        red, green, blue = (image[..., channel] for channel in range(3))
        value = image[..., :3].max(axis=-1)
        chroma = value - image[..., :3].min(axis=-1)
        sixths = jnp.where(
            value == red,
            green - blue,
            jnp.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma),
        ) / jnp.maximum(chroma, 1e-12)
        phases = [(sixths + angle * 3 / jnp.pi + offset) % 6 for offset in (5, 3, 1)]
        planes = [value - chroma * jnp.clip(jnp.minimum(each, 4 - each), 0, 1) for each in phases]
        return with_colours(image, jnp.stack(planes, axis=-1))
