import json
import warnings

import numpy as np
import pytest

import jaxtrust as jt
from jaxtrust.robustness import ATA, LEADERBOARD_SET, CR_ind_avg, CR_ind_worst, leaderboard, score


@pytest.fixture(scope="module")
def published(shared_data):
    folder = shared_data / "multirobustbench"
    return {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}


def test_the_shipped_figures_are_the_published_ones(published):
    assert published["ata"] == ATA
    assert published["attacks"]["leaderboard_set"] == LEADERBOARD_SET
    assert ATA["JPEGL1Attack"][1] == ATA["JPEGL1Attack"]["1.0"]


def test_all_scores_and_ranks_of_all_defences_are_the_sites(published):
    board = leaderboard()
    assert len(published["scores"]) == len(board.scores) == 21
    for name, expected in published["scores"].items():
        defence = published["defences"][name]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            own = score(defence["accuracies"], seen=defence["seen"])
            pairs = [
                fn(LEADERBOARD_SET, defence["accuracies"]) for fn in (CR_ind_avg, CR_ind_worst)
            ]
        assert bool(caught) != expected["complete"]
        for scores in (own, board.scores[name]):
            for key in list(expected)[1:7]:
                assert getattr(scores, key) == pytest.approx(expected[key], abs=0.00501), key
        for key, (whole, each) in zip(("cr_ind_avg", "cr_ind_worst"), pairs, strict=True):
            assert whole == getattr(own, key)
            assert each == pytest.approx(expected[f"{key}_per_attack"])
            assert getattr(own.seen, key) == pytest.approx(expected[f"{key}_seen"])
            assert getattr(own.unseen, key) == pytest.approx(expected[f"{key}_unseen"])
        assert board.ranking().index(name) + 1 == expected["rank_avg"]
        assert board.ranking(worst_case=True).index(name) + 1 == expected["rank_worst"]


BEST = {"NoAttack": 90, "A": {1: 88, 2: 40}}


def test_unseen_scores_are_neither_capped_nor_divided_by_zero():
    scores = score({"NoAttack": 81, "A": {"1": 66, "2.0": 60}}, ["A"], ata=BEST, seen={"A": 1})
    assert set(vars(scores.unseen).values()) == {150}
    assert scores.uar == {"A": pytest.approx(100 * 126 / 128)}
    assert scores.stability_constant == 7.5
    assert scores.stability_pair == (("NoAttack", 0), ("A", 1))
    assert score(BEST, "A", ata=BEST, seen={"A": 2}).stability_constant is None


def test_whatever_is_missing_is_reported():
    with pytest.warns(jt.JaxtrustWarning, match="lack 1 of the 2 strengths of A"):
        score({"NoAttack": 81, "A": {1: 66}}, ["A"], ata=BEST)
    with pytest.warns(jt.JaxtrustWarning, match="1 strength.s. of A that have no ATA"):
        score({"NoAttack": 81, "A": {1: 66, 2: 9, 3: 0}}, ["A"], ata=BEST)
    with pytest.raises(jt.InputError, match="nothing to score"):
        score({"NoAttack": 81})
    with pytest.raises(jt.InputError, match="no ATA for 'A'"):
        score(BEST, ["A"])
    with pytest.raises(jt.InputError, match="divide by it"):
        score(BEST, ["A"], ata={"NoAttack": 90, "A": {1: 0}})


def test_the_intervals_cover_the_true_scores():
    """An exact 95% interval misses over 20 of 200 with probability 0.001."""
    rng, best = np.random.default_rng(0), {"NoAttack": 90, "A": {1: 60, 2: 20, 3: 19}}
    truth = np.array([0.8, 0.5, 0.1, 0.1])

    def table(shares):
        return {"NoAttack": 100 * shares[0], "A": dict(enumerate(100 * shares[1:], start=1))}

    exact, misses = score(table(truth), "A", ata=best), []
    for _ in range(200):
        shares = (rng.random((60, 1)) < truth).mean(axis=0)
        intervals = score(table(shares), "A", ata=best, num_examples=60).intervals
        misses.append([not a <= getattr(exact, key) <= b for key, (a, b) in intervals.items()])
    assert np.sum(misses, axis=0).max() <= 20
    narrow = score(table(truth), "A", ata=best, num_examples=10_000).intervals
    assert all(upper - lower < 8 for lower, upper in narrow.values())
