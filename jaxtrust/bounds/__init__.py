"""Interval and backward symbolic bounds on what a network can output. Internal for now."""

from jaxtrust.bounds._batch import METHODS, Bounder, crown_multiply_adds
from jaxtrust.bounds._propagation import Region
from jaxtrust.bounds._relaxations import Box
from jaxtrust.bounds._rules import check_supported

__all__ = ["METHODS", "Bounder", "Box", "Region", "check_supported", "crown_multiply_adds"]
