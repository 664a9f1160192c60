"""Rows whose label a library's own rounding decides are never safe."""

import re

import catboost
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler

import jaxtrust as jt

X = np.linspace(-1.5, 1.5, 90)[:, None]
Y = np.digitize(X[:, 0], [-0.5, 0.5])
ROW = np.array([[-1.0]])


@pytest.fixture(scope="module")
def one_against_all():
    """Gives a maker of three stumps, one a class, that split at 0 and have the given leaves."""
    source = lightgbm.LGBMClassifier(
        objective="multiclassova", n_estimators=1, num_leaves=2, verbose=-1, n_jobs=1
    )
    text = re.sub(r"tree_sizes=.*\n", "", source.fit(X, Y).booster_.model_to_string())
    text = re.sub(r"\nthreshold=.*", "\nthreshold=0", text)

    def make(left, right, sigmoid=1):
        lines = (f"leaf_value={one} {other}" for one, other in zip(left, right, strict=True))
        edited = re.sub(r"leaf_value=.*", lambda _: next(lines), text)
        return lightgbm.Booster(model_str=edited.replace("sigmoid:1", f"sigmoid:{sigmoid}"))

    return make


@pytest.mark.parametrize(
    ("left", "right", "sigmoid"),
    [
        ((1, 50, 0), (40, 50, 0), 1),
        ((1, 5, 0), (4, 5, 0), 10),
        ((1, 20, 0), (20, 20 + 1e-8, 0), 1),
        ((1, 50, 0), (-900, -800, -900), 1),
    ],
)
def test_saturated_probabilities_tie(one_against_all, left, right, sigmoid, tmp_path):
    source, ends = one_against_all(left, right, sigmoid), [[-1.0], [1.0]]
    model = jt.load(jt.convert(source).save(tmp_path / "saved"))
    assert source.predict(ends).argmax(axis=1).tolist() == model.predict(ends).tolist() == [1, 0]
    result = jt.certify(model, ROW, [1], eps=2, find_labels=True, find_radii=True)
    assert result.status.tolist() == [jt.Status.UNDERFLOW]
    assert {0, 1} <= {*result.reachable_labels[0]}
    assert 0.99 < result.certified_radii[0] <= 1 + 1e-9
    for method in ("interval", "crown"):
        statuses = [jt.certify(model, ROW, [1], eps=e, method=method).status[0] for e in (0.5, 2)]
        assert [each == jt.Status.SAFE for each in statuses] == [True, False]


def test_no_lead_that_saturation_hides_is_safe(one_against_all):
    rng, outcomes = np.random.default_rng(0), set()
    for rival in rng.uniform(10, 40, 40).tolist():
        best = rival + 2.0**-52 * np.exp(rival) * 10 ** rng.uniform(-2, 2)
        source = one_against_all((0, 9, 0), (rival, best, 0))
        is_safe = jt.certify(source, ROW, [1], eps=2).status[0] == jt.Status.SAFE
        outcomes.add((is_safe, source.predict([[1.0]]).argmax() == 1))
    assert outcomes == {(True, True), (False, True), (False, False)}


@pytest.mark.filterwarnings("ignore:.*booster=dart. is deprecated")
def test_a_dart_margin_too_small_to_move_the_probability():
    options = {"rate_drop": 0.9, "n_estimators": 3, "learning_rate": 1e-8, "base_score": 0.5}
    source = xgboost.XGBClassifier(booster="dart", n_jobs=1, **options).fit(X, Y == 0)
    model = jt.convert(source)
    assert model.logits(ROW)[0, 1] > 0
    assert source.predict(ROW) == 0
    assert jt.certify(model, ROW, [1], eps=0.1).status.tolist() == [jt.Status.UNDERFLOW]


def test_a_tie_in_one_order_of_addition_is_none_in_catboosts(tmp_path):
    quiet = {"verbose": 0, "allow_writing_files": False, "thread_count": 1}
    source = catboost.CatBoostClassifier(iterations=2, depth=1, **quiet).fit(X, Y.clip(0, 1))
    source.set_leaf_values(np.repeat([0.3255456161007044, 2.0180258901284303], 2))
    source.set_scale_and_bias(1, [-2.3435715062291345])
    source.save_model(tmp_path / "model.json", format="json")
    model = jt.load(tmp_path / "model.json")
    assert source.predict(ROW) == 1
    assert jt.certify(model, ROW, [0], eps=0.1).status.tolist() == [jt.Status.UNDERFLOW]


def test_a_saved_forest_refuses_float32_rows_behind_a_scaler(tmp_path):
    x, y = np.arange(18, 70, dtype="f4").repeat(8)[:, None], np.arange(52).repeat(8) // 3 % 2
    booster = xgboost.XGBClassifier(n_estimators=20, n_jobs=1)
    source = make_pipeline(MinMaxScaler(), booster).fit(x, y)
    assert (source.predict(x) != source.predict(x.astype("f8"))).any()
    model = jt.load(jt.convert(source).save(tmp_path / "saved"))
    for rows in ((x, y), (pd.DataFrame(x), y), ((x, y), None)):
        with pytest.raises(jt.InputError, match="astype"):
            jt.certify(model, *rows, eps=0)
    with pytest.raises(jt.InputError, match="astype"):
        jt.audit(model, test=(pd.DataFrame(x), y))
    result = jt.certify(model, x.astype("f8"), y, eps=0)
    np.testing.assert_array_equal(result.predictions, source.predict(x.astype("f8")))
    result = jt.certify(booster.fit(x, y), x, y, eps=0)
    np.testing.assert_array_equal(result.predictions, booster.predict(x))
