"""Data as people have it, turned into the arrays that a model takes."""

from jaxtrust.core.data._arrays import to_numpy
from jaxtrust.core.data._chance import warn_if_near_chance
from jaxtrust.core.data._dataset import Dataset, check_same_columns
from jaxtrust.core.data._memory import as_dataset, example_batch
from jaxtrust.core.data._numpy_files import read_arrays, read_npy
from jaxtrust.core.data._peeking import peek_examples
from jaxtrust.core.data._reading import read_dataset
from jaxtrust.core.data._shapes import image_layout

__all__ = [
    "Dataset",
    "as_dataset",
    "check_same_columns",
    "example_batch",
    "image_layout",
    "peek_examples",
    "read_arrays",
    "read_dataset",
    "read_npy",
    "to_numpy",
    "warn_if_near_chance",
]
