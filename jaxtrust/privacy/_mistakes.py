"""The ways in which saved outputs get misread, each of which could make up a leak or hide one."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxtrust.core import InputError
from jaxtrust.core.data import Dataset
from jaxtrust.privacy._signals import Outputs, are_probabilities

_FEWEST_ROWS = 20


def classes_by_column(names: Iterable[Any] | None, labels: Sequence[Any]) -> tuple[Any, ...] | None:
    """Gives the labels in the order of the columns, if each column is named after one.

    >>> classes_by_column(["p_yes", "p_no"], ["no", "yes"])
    ('yes', 'no')
    """
    words, known = [str(each) for each in names or ()], {str(each): each for each in labels}
    if len(words) != len(known) or len(words) < 2:
        return None
    for form in (words, [re.split(r"[_ .:]", each, maxsplit=1)[-1] for each in words]):
        if set(form) == set(known):
            return tuple(known[each] for each in form)
    return None


def check_not_labels(outputs: np.ndarray, name: str) -> None:
    """Refuses predicted labels that are text. A single number could be a score."""
    if outputs.dtype.kind in "OSUT" and outputs.size == len(outputs):
        try:
            outputs.astype(np.float64)
        except (TypeError, ValueError):
            raise InputError(
                f"`{name}` holds text in place of outputs. Give predicted labels one-hot: a "
                "column for each class, with 1 at the predicted one."
            ) from None


def check_columns(name: str, group: Dataset) -> None:
    """Refuses a column of row numbers or of labels that was saved beside the outputs."""
    x = group.x
    is_whole = (x == x.round()).all(axis=0)
    if len(x) < _FEWEST_ROWS or is_whole.all() or are_probabilities(x):
        return
    for at in np.flatnonzero(is_whole & (np.ptp(x, axis=0) > 0)):
        if len(np.unique(x[:, at])) == len(x) or are_probabilities(x[:, ~is_whole]):
            column = repr(group.feature_names[at]) if group.feature_names else at
            raise InputError(
                f"In `{name}`, column {column} holds whole numbers, as row numbers or labels do, "
                "and would be read as an output. Keep only the outputs and the true label; in "
                "pandas, save with `index=False`."
            )


def check_one_kind(members: Outputs, non_members: Outputs) -> None:
    """Refuses probabilities beside logits, which any attack would tell apart."""
    for ours, theirs, first in ((members, non_members, ""), (non_members, members, "non-")):
        outside = ((theirs < 0) | (theirs > 1.001)).any(axis=1).mean()
        if len(ours) >= _FEWEST_ROWS and are_probabilities(ours) and outside > 0.5:
            raise InputError(
                f"The {first}members' outputs are probabilities and the other group's are not. "
                'Save both in the same way. If both are logits, say so with `outputs_are="logits"`.'
            )
