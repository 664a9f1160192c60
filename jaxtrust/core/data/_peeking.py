"""A look at a data set before there is a model, for converters that need an example."""

from pathlib import Path

import numpy as np

from jaxtrust.core._files import read_bytes
from jaxtrust.core.data._cifar import read_cifar_file, read_cifar_folder
from jaxtrust.core.data._folders import first_picture
from jaxtrust.core.data._numpy_files import NPY_START, ZIP_STARTS, read_npy, read_npz
from jaxtrust.core.data._splits import SPLITS
from jaxtrust.core.data._text import open_text

_WIDEST_TABLE = 2**18


def peek_examples(path: Path, *, labelled: bool) -> np.ndarray:
    """Gives a small batch in the source's own layout. For a table, it has only the right width."""
    if path.is_dir():
        batches = read_cifar_folder(path, split="test")
        return batches.x[:2] if batches else first_picture(path)[None]
    content = read_bytes(path)
    if content.startswith(ZIP_STARTS):
        return np.atleast_2d(read_npz(content, str(path), split="test").x)[:2]
    if content.startswith(NPY_START):
        return np.atleast_2d(read_npy(content, str(path)))[:2]
    if batches := read_cifar_file(content, str(path), split="test"):
        return batches.x[:2]
    records = open_text(content, str(path), num_cells=_WIDEST_TABLE).sample()
    cells = max((record.cells for record in reversed(records)), key=len)
    width = sum(cell.strip().lower() not in SPLITS for cell in cells) - labelled
    return np.zeros((2, max(width, 1)), np.float32)
