"""The art converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="art")
