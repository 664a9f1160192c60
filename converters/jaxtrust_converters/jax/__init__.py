"""The jax converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="jax")
