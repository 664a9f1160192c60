"""Data as people have it, turned into the arrays that a model takes."""

from jaxtrust.core.data._arrays import to_numpy
from jaxtrust.core.data._chance import warn_if_near_chance
from jaxtrust.core.data._dataset import Dataset, check_same_columns
from jaxtrust.core.data._frames import encode_table
from jaxtrust.core.data._memory import as_dataset, example_batch
from jaxtrust.core.data._numpy_files import read_arrays, read_npy
from jaxtrust.core.data._peeking import peek_examples
from jaxtrust.core.data._raw import quote, quote_all
from jaxtrust.core.data._reading import read_dataset
from jaxtrust.core.data._schema import UNKNOWN, Column, Label, Schema, missing_stand_in
from jaxtrust.core.data._shapes import image_layout
from jaxtrust.core.data._silva import Samples, read_boxes, read_silva_data

__all__ = [
    "UNKNOWN",
    "Column",
    "Dataset",
    "Label",
    "Samples",
    "Schema",
    "as_dataset",
    "check_same_columns",
    "encode_table",
    "example_batch",
    "image_layout",
    "missing_stand_in",
    "peek_examples",
    "quote",
    "quote_all",
    "read_arrays",
    "read_boxes",
    "read_dataset",
    "read_npy",
    "read_silva_data",
    "to_numpy",
    "warn_if_near_chance",
]
