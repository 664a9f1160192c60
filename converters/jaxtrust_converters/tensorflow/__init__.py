"""The tensorflow converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="tensorflow")
