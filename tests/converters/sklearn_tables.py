"""A small table with text, gaps and very different units, and pipelines fitted on it."""

import warnings

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

NUMBERS, TEXT = ["age", "pay"], ["job", "town"]


def people(count=300, seed=0, gaps=True):
    """Gives a table, and a score from which labels can be cut."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 80, count),
            "job": rng.choice(["cook", "judge", "nurse", "spy"], count, p=[0.4, 0.3, 0.26, 0.04]),
            "pay": rng.normal(40_000, 9_000, count).round(2),
            "town": rng.choice(["Zürich", "<b>Ely</b>", "St. Ives, Cornwall"], count),
            "floor": rng.choice([0, 10, 20], count),
            "owner": rng.random(count) < 0.5,
        },
        index=np.arange(count)[::-1] + 1000,
    )
    score = (frame.age - 49) / 18 + (frame.pay - 40_000) / 9_000 + 1.5 * (frame.job == "judge")
    score += frame.floor / 20 - (frame.town == "Zürich") + 0.3 * rng.normal(size=count)
    for name in ("pay", "job") if gaps else ():
        frame.loc[rng.random(count) < 0.12, name] = np.nan
    return frame, score.to_numpy()


def labels(score, names=("no", "yes")):
    cuts = {2: [0.6], 3: [0, 1.3]}[len(names)]
    return np.array(names)[np.searchsorted(cuts, score)]


def encoder(**one_hot):
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    text = make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(**one_hot))
    return ColumnTransformer(
        [("numbers", numbers, NUMBERS), ("text", text, TEXT), ("floor", OneHotEncoder(), ["floor"])]
    )


def quietly(fn, *arguments):
    """Calls scikit-learn, which warns of short training and of unknown categories."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return fn(*arguments)


def fitted(*steps, x=None, y=None):
    frame, score = people()
    pipeline = make_pipeline(*steps)
    return quietly(pipeline.fit, frame if x is None else x, labels(score) if y is None else y)
