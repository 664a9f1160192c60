import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrust as jt
from jaxtrust.cli._gates import Gate

FIGURES = ("auc", "robust_accuracy", "leak_found")
COMPARISONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


@settings(max_examples=200)
@given(
    sign=st.sampled_from(sorted(COMPARISONS)),
    threshold=st.floats(-2, 2),
    value=st.floats(-2, 2),
    blank=st.sampled_from(["", " "]),
)
def test_a_gate_fails_exactly_when_python_agrees(sign, threshold, value, blank):
    gate = Gate.parse(blank.join(["", "auc", sign, repr(threshold), ""]), FIGURES)
    expected = getattr(operator, COMPARISONS[sign])(value, threshold)
    assert (gate.failure({"auc": value}) is not None) == expected


@settings(max_examples=200)
@given(st.lists(st.sampled_from([*FIGURES, *COMPARISONS, *"=%. e-19\n", "nan", "or"]), max_size=5))
def test_any_text_is_a_gate_or_a_clean_refusal(parts):
    try:
        gate = Gate.parse("".join(parts), FIGURES)
    except jt.InputError:
        return
    assert gate.failure({gate.figure: None}) == f"{gate.figure} was not measured"


@pytest.mark.parametrize("text", ["leak_found", "leak_found==true", "leak_found != False"])
def test_a_flag_can_be_a_gate(text):
    gate = Gate.parse(text, FIGURES)
    assert gate.failure({"leak_found": True})
    assert not gate.failure({"leak_found": False})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("robust_acuracy<0.9", "Did you mean 'robust_accuracy'"),
        ("auc<nan", "one comparison"),
        ("auc<0.5 or auc>0.6", "one comparison"),
        ("robust_accuracy>90", "a share from 0 to 1"),
    ],
)
def test_gates_that_could_never_fire_are_refused(text, message):
    with pytest.raises(jt.InputError, match=message):
        Gate.parse(text, FIGURES)
