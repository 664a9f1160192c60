"""The torch converter."""

from jaxtrust.models import Converter

CONVERTER = Converter(name="torch")
