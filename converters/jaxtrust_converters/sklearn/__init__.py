"""The sklearn converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="sklearn")
