"""The keras converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="keras")
