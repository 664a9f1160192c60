"""The VNN-LIB reader, against a direct evaluation of the same formula."""

import gzip
import itertools
import operator
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrust as jt
from jaxtrust.models import GraphBuilder

NAMES = ["X_0", "X_1", "Y_0", "Y_1"]
DECLARED = "".join(f"(declare-const {name} Real)" for name in NAMES)
BOXED = DECLARED + "".join(f"(assert (>= X_{i} -2))(assert (<= X_{i} 2))" for i in (0, 1))
OPERATORS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Reads a text as a property of the network `(x0 + x1, x0 - x1)`."""
    builder, path = GraphBuilder((2,)), tmp_path_factory.mktemp("vnnlib") / "property.vnnlib"
    model = builder.build(builder.dense(builder.input, [[1.0, 1.0], [1.0, -1.0]]))

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return jt.verify.read_vnnlib(path, model)

    return read


terms = st.sampled_from([*NAMES, "1", "-1", "0.5", "-5e-1", "+1.", "0"])
formulas = st.recursive(
    st.tuples(st.sampled_from(list(OPERATORS)), terms, terms),
    lambda parts: st.builds(
        lambda head, rest: (head, *rest),
        st.sampled_from(["and", "or"]),
        st.lists(parts, min_size=1, max_size=3),
    ),
    max_leaves=8,
)


def written(formula, gap):
    if isinstance(formula, str):
        return formula
    return "(" + gap.join(written(part, gap) for part in formula) + ")"


def is_true(formula, values):
    head, *parts = formula
    if head in OPERATORS:
        return OPERATORS[head](*(values[p] if p in values else Fraction(p) for p in parts))
    return {"and": all, "or": any}[head](is_true(part, values) for part in parts)


def is_unsafe(objective, x, y):
    for box, comparisons in objective._cases:
        lower, upper = objective._boxes[box].inner(np.float64)
        totals = (sum(f * (y[v] if v >= 0 else x[~v]) for v, f in c.terms) for c in comparisons)
        if ((lower <= x) & (x <= upper)).all() and all(
            each.holds(total) for each, total in zip(comparisons, totals, strict=True)
        ):
            return True
    return False


@settings(max_examples=60)
@given(st.lists(formulas, max_size=3), st.sampled_from([" ", "\t", "\r\n", " ; (note\n"]))
def test_the_normal_form_means_what_the_text_means(read, asserted, gap):
    objective = read(BOXED + "".join(written(("assert", each), gap) for each in asserted))
    for point in itertools.product([-1.0, 0.5, 1.0], repeat=4):
        values = dict(zip(NAMES, point, strict=True))
        expected = all(is_true(each, values) for each in asserted)
        assert is_unsafe(objective, point[:2], point[2:]) == expected


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_file_is_read_or_refused_in_one_line(read, data):
    text = BOXED + "(assert (or (and (<= Y_0 (* 2 Y_1))) (>= (- Y_1) 1e-3)))"
    start = data.draw(st.integers(0, len(text)))
    new = data.draw(st.text('()[], ;"\n-*/.e019XY_\x00é', max_size=4))
    try:
        read(text[:start] + new + text[start + data.draw(st.integers(0, 12)) :])
    except jt.InputError as error:
        assert "\n" not in str(error)  # noqa: PT017


@pytest.mark.parametrize(
    "encode_fn",
    [gzip.compress, lambda b: b"\xef\xbb\xbf" + b, lambda b: b.decode().encode("utf-16")],
)
def test_other_encodings_are_read(read, encode_fn):
    assert jt.verify.verify(read(encode_fn(f"{BOXED}(assert (>= Y_0 4.1))".encode()))).safe


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("", "sat"),
        ("(assert (>= X_0 3))", "unsat"),
        ("(assert (> X_0 2))", "unsat"),
        ("(assert (>= X_0 2))", "sat"),
        ("(assert (>= X_0 2.00000000000000000000001))", "unsat"),
        ("(assert (<= X_0 1))(assert (<= X_0 1.5))(assert (>= Y_0 3.1))", "unsat"),
        ("(assert (or (and (<= X_0 0) (>= Y_0 2.1)) (and (>= X_0 1) (<= Y_0 -1.1))))", "unsat"),
        ("(assert (or (and (<= X_0 0) (>= Y_0 2.1)) (and (>= X_0 1) (<= Y_0 -0.9))))", "sat"),
        ("(assert (>= Y_0 1e200))", "unsat"),
        ("(assert (<= 1e-30 0))", "unsat"),
    ],
)
def test_edge_cases_get_the_right_answer(read, text, answer):
    assert jt.verify.verify(read(BOXED + text)).answer == answer


def test_a_witness_lies_in_the_decimal_box(read):
    box = "(assert (>= X_0 0.1))(assert (<= X_0 0.1))(assert (>= X_1 0.7))(assert (<= X_1 0.9))"
    result = jt.verify.verify(read(f"{DECLARED}{box}(assert (<= Y_0 0.8000002))"))
    first, *pairs = result.competition_text().splitlines()
    assert (first, pairs[0]) == ("sat", "((X_0 0.1)")
    assert Fraction(pairs[1][5:-1]) >= Fraction("0.7")
    assert pairs[3].startswith("(Y_1 -0.6")
    assert pairs[3].endswith("))")


NETWORK = "(declare-network f (declare-input A float32 [1,2]) (declare-output B float32 [1, 2]))"
VERSION_2 = f"(vnnlib-version <2.0>){NETWORK}" + "".join(
    f"(assert (<= (* -1.0 A[0,{i}]) 0))(assert (<= A [0, {i}] 1))" for i in (0, 1)
)


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("(assert (> (+ B[0,0] B[0,1]) 2.01))", "unsat"),
        ("(assert (> (- B[0,0] (* 2 B[0,1])) 2.9))", "sat"),
        ("(assert (== A[0,0] 0.5))(assert (!= B[0,0] 1))", "sat"),
        ("(assert (== A[0,0] 0.5))(assert (< B[0,0] 0.4))", "unsat"),
        pytest.param(
            "(assert (<= (+ A[0,0] A[0,1]) 1))(assert (>= B[0,0] 1.01))",
            "unsat",
            marks=pytest.mark.slow,
        ),
        ("(assert (<= (+ A[0,0] A[0,1]) 1))(assert (>= B[0,0] 0.9))", "sat"),
    ],
)
def test_version_2(read, text, answer):
    assert jt.verify.verify(read(VERSION_2 + text)).answer == answer


def test_added_constraints_keep_to_the_files_inputs(read):
    objective = read(f"{BOXED}(assert (<= (+ X_0 X_1) 1))(assert (>= Y_0 9))")
    objective.add_constraints(objective.output_vars[0] < 2)
    assert not is_unsafe(objective, (1.5, 1.5), (3, 0))
    assert is_unsafe(objective, (0.5, 0.5), (3, 0))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOXED + "\n\n  (assert (<= Y_0 oops))", "line 3, column 19: `oops` is neither"),
        (BOXED + "\r\n(assert (<= Y_2 1))", "line 2, column 13: `Y_2`"),
        (BOXED + "\n(assert (<= Y_0 1)", "line 2, column 1: .* never closed"),
        (BOXED + "\n)", "line 2, column 1: .* closes nothing"),
        (BOXED + "(assert (<= Y_0))", "cannot take 1 arguments"),
        (BOXED + "(assert (<= Y_0 nan))", "`nan` is neither"),
        (BOXED + "(assert (<= Y_0 1e999))", "beyond 1e300"),
        (BOXED + "(assert (<= (* Y_0 Y_1) 1))", "must be linear"),
        (BOXED + "(assert " + "(and " * 100_000, "nested over 100 deep"),
        (BOXED + "(assert (or (<= Y_0 1) (<= Y_1 1)))" * 60, "more than 100,000 alternatives"),
        (DECLARED + "(assert (>= X_0 0))(assert (<= X_0 1))", "Input 1 has no lower bound"),
        ("(declare-const X_0 Real)", "declares 1 inputs, and the model has 2"),
        (DECLARED + "(declare-const X_2 Real)", "beyond the model's 2"),
        (VERSION_2 + NETWORK, "single network"),
        (VERSION_2 + "(assert (<= B[1,0] 1))", r"no entry of the shape \[1, 2\]"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_property_is_refused_with_its_place(read, text, message):
    with pytest.raises(jt.InputError, match=message):
        read(text)
