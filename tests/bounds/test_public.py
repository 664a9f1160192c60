"""`jaxtrust.bounds`, against an exact MILP."""

import numpy as np
import pytest

import jaxtrust as jt
from tests.small_networks import exact_minimum, random_layers, relu_network


@pytest.mark.slow
def test_each_method_holds_and_is_tighter_than_the_last():
    rng = np.random.default_rng(2)
    layers, centres = random_layers(rng, (3, 8, 8, 2)), rng.normal(size=(2, 3))
    model, box, rows = relu_network(layers), (centres - 0.7, centres + 0.7), [[0.1, -1 / 3]]
    ranges = [
        jt.bounds.interval(model, *box, rows=rows),
        jt.bounds.ssip(model, *box, rows=rows),
        jt.bounds.crown(model, *box, rows=rows, num_steps=10),
    ]
    exact = [
        [
            [sign * exact_minimum(layers, sign * np.array(rows[0]), *ends)]
            for ends in zip(*box, strict=True)
        ]
        for sign in (1, -1)
    ]
    for lower, upper in ranges:
        assert (lower <= exact[0]).all()
        assert (upper >= exact[1]).all()
    widths = [(upper - lower).sum() for lower, upper in ranges]
    assert widths[0] > widths[1] > widths[2]
    assert jt.bounds.interval(model, box[0][0], box[1][0])[0].shape == (2,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": [1, 1], "upper": [0, 0]}, "Swap"),
        ({"lower": [0], "upper": [1]}, r"shape \(2,\)"),
        ({"rows": [1, 2]}, "matrix of 2 columns"),
    ],
)
def test_bad_input_is_explained(options, message):
    model = relu_network([(np.eye(2), np.zeros(2))])
    with pytest.raises(jt.InputError, match=message):
        jt.bounds.crown(model, **{"lower": [0, 0], "upper": [1, 1], **options})
