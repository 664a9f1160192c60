"""Small networks and exact answers about them, for the engines' tests."""

import itertools

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp

from jaxtrust.models import GraphBuilder


def random_layers(rng, sizes):
    return [
        (np.float32(rng.normal(size=(m, n)) / np.sqrt(m)), np.float32(0.3 * rng.normal(size=n)))
        for m, n in itertools.pairwise(sizes)
    ]


def relu_network(layers, dtype=np.float32, **metadata):
    builder = GraphBuilder((len(layers[0][0]),), dtype)
    value = builder.dense(builder.input, *layers[0])
    for layer in layers[1:]:
        value = builder.dense(builder.op("relu", value), *layer)
    return builder.build(value, **metadata)


def numpy_logits(layers, x):
    value = np.float64(x) @ layers[0][0] + layers[0][1]
    for kernel, bias in layers[1:]:
        value = np.maximum(value, 0) @ kernel + bias
    return value


def exact_minimum(layers, row, lower, upper, big=100.0):
    """The least `row @ logits` over a box, by a mixed-integer program with one switch a ReLU."""
    layers = [(np.float64(kernel), np.float64(bias)) for kernel, bias in layers]
    hidden = [len(bias) for _, bias in layers[:-1]]
    num_real, num_switches = len(lower) + sum(hidden), sum(hidden)
    variables = np.eye(num_real + num_switches)
    previous, start, constraints = variables[: len(lower)], len(lower), []
    for (kernel, bias), size in zip(layers, hidden, strict=False):
        after = variables[start : start + size]
        switch = variables[start + num_switches : start + num_switches + size]
        before = kernel.T @ previous
        constraints += [
            LinearConstraint(after - before, lb=bias),
            LinearConstraint(after - before + big * switch, ub=bias + big),
            LinearConstraint(after - big * switch, ub=0),
        ]
        previous, start = after, start + size
    kernel, bias = layers[-1]
    solution = milp(
        (kernel @ row) @ previous,
        constraints=constraints,
        integrality=np.r_[np.zeros(num_real), np.ones(num_switches)],
        bounds=Bounds(
            np.r_[lower, np.zeros(2 * num_switches)],
            np.r_[upper, np.full(num_switches, big), np.ones(num_switches)],
        ),
        options={"mip_rel_gap": 0},
    )
    assert solution.success, solution.message
    return solution.fun + bias @ row


def exact_margin(layers, x, eps):
    """The least lead of the label of `x` over every other class, within `eps` in Linf."""
    logits = numpy_logits(layers, x)
    label, identity = logits.argmax(), np.eye(len(logits))
    rows = np.delete(identity[label] - identity, label, axis=0)
    return min(exact_minimum(layers, row, np.float64(x) - eps, np.float64(x) + eps) for row in rows)
