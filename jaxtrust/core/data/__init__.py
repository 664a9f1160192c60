"""Data as people have it, turned into the arrays that a model takes."""

from jaxtrust.core.data._arrays import to_numpy

__all__ = ["to_numpy"]
