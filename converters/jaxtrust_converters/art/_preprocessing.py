"""ART's standardisation, as ops in front of a network."""

import dataclasses
from typing import Any

import numpy as np

from jaxtrust.core import UnsupportedError
from jaxtrust.core.trees import float32_threshold
from jaxtrust.models import Forest, Graph, GraphBuilder, Network

Steps = list[tuple[str, np.ndarray]]


def standardisation(estimator: Any, shape: tuple[int, ...]) -> Steps:
    """Gives the ops that an estimator applies to an example of `shape`, each with its operand."""
    steps: Steps = []
    for each in estimator.preprocessing_operations:
        if not each.apply_predict:
            continue
        if not type(each).__module__.startswith("art.preprocessing.standardisation_mean_std"):
            raise UnsupportedError(f"It applies {type(each).__name__}, which stays in force.")
        for op, operand, neutral in (("sub", each.mean, 0), ("div", each.std, 1)):
            if (operand != neutral).any():
                steps.append((op, _aligned(np.array(operand), shape)))
    return steps


def behind(steps: Steps, network: Network) -> Network:
    """Gives `network` with `steps` applied to its input."""
    if not steps:
        return network
    builder = GraphBuilder(network.input_shape, network.dtype)
    value = builder.input
    for op, operand in steps:
        value = builder.op(op, value, operand)
    front = builder.build(value)
    shift, nodes = len(front.graph.nodes) - 1, list(front.graph.nodes)
    for node in network.graph.nodes[1:]:
        settings = tuple(
            (key, item + len(front.weights) if key == "slot" else item)
            for key, item in node.settings
        )
        nodes.append(node._replace(inputs=tuple(i + shift for i in node.inputs), settings=settings))
    graph = Graph(tuple(nodes), network.graph.logits + shift)
    weights = front.weights + network.weights
    return dataclasses.replace(network, graph=graph, weights=weights, clip=None)


def forest_behind(steps: Steps, forest: Forest, *, casts: bool) -> Forest:
    """Gives `forest` as ART runs it, which `casts` to float32 if it preprocesses at all."""
    trees = forest.trees
    cuts = float32_threshold(trees.cuts) if casts else trees.cuts
    if steps or (np.diff(trees.cut_starts).max() > 1 and (cuts != trees.cuts).any()):
        raise UnsupportedError("It preprocesses the input of its trees, which stays in force.")
    return dataclasses.replace(forest, trees=dataclasses.replace(trees, cuts=cuts))


def _aligned(operand: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """ART reads a vector as one value a channel: the last axis if that fits, else the first."""
    if operand.ndim == 1 and len(operand) not in (1, shape[-1]):
        return operand.reshape(-1, *(1,) * (len(shape) - 1))
    return operand.reshape(((1,) * len(shape) + operand.shape)[-len(shape) :])
