"""An ONNX `TreeEnsembleClassifier` as a `Forest`, with the labels that onnxruntime gives it."""

import dataclasses
import functools
from typing import Any

import numpy as np
import onnx
import onnxruntime

from jaxtrust.core import UnsupportedError, check_size
from jaxtrust.core.data import Column, Schema
from jaxtrust.core.trees import Nodes, Rule, Split, assemble, below, float32_threshold
from jaxtrust.models import Answer, Conventions, Forest, Original, check_forest, explaining_damage

Settings = dict[str, Any]

_OP = "TreeEnsembleClassifier"
_AFTER = ("Cast", "Identity", "Mul", "ZipMap")
_DTYPES: dict[int, type] = {onnx.TensorProto.FLOAT: np.float32, onnx.TensorProto.DOUBLE: np.float64}
_LINKS = {b"NONE": "scores", b"LOGISTIC": "sigmoids", b"SOFTMAX": "softmax"}
_ORDERS = {
    b"LEAF": (False, False),
    b"BRANCH_LEQ": (False, False),
    b"BRANCH_LT": (True, False),
    b"BRANCH_GT": (False, True),
    b"BRANCH_GTE": (True, True),
    b"BRANCH_EQ": (False, False),
    b"BRANCH_NEQ": (False, True),
}
"""Whether each mode puts the threshold itself on the upper side, and whether that side is true."""


def has_trees(model: onnx.ModelProto) -> bool:
    """Whether the graph holds a tree ensemble."""
    return any(str(node.op_type).startswith("TreeEnsemble") for node in model.graph.node)


def convert_trees(model: onnx.ModelProto) -> Forest:
    """Converts a graph that is one ensemble, and ops that only pass its outputs on."""
    with explaining_damage("The ONNX model"):
        node, source = _find(model.graph)
        dtype, size = _DTYPES[source.type.tensor_type.elem_type], _width(source)
        settings = {each.name.removesuffix("_as_tensor"): _read(each) for each in node.attribute}
        forest = _forest(settings, dtype, size)

    content, name, classes = _without_shapes(model), source.name, forest.classes or ()

    @functools.cache
    def session() -> Any:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])

    def ask(x: np.ndarray) -> Answer:
        labels, outputs = session().run(None, {name: x.astype(dtype)})
        if isinstance(outputs, list):
            outputs = [[row[label] for label in classes] for row in outputs]
        return Answer(outputs, labels=labels)

    return check_forest(forest, Original("onnxruntime", ask))


def _without_shapes(model: onnx.ModelProto) -> bytes:
    """Gives the model for batches of any size."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    for each in (*copy.graph.input, *copy.graph.output):
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.ClearField("shape")
    return copy.SerializeToString()


def _find(graph: onnx.GraphProto) -> tuple[onnx.NodeProto, onnx.ValueInfoProto]:
    stored = {each.name: each for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored]
    main = [node for node in graph.node if node.op_type not in _AFTER]
    factors = [set(node.input) & set(stored) for node in graph.node if node.op_type == "Mul"]
    is_plain = (
        [node.op_type for node in main] == [_OP]
        and list(main[0].input) == [each.name for each in inputs]
        and inputs[0].type.tensor_type.elem_type in _DTYPES
        and not any(each.data_location == onnx.TensorProto.EXTERNAL for each in stored.values())
        and all(n and (onnx.numpy_helper.to_array(stored[n.pop()]) == 1).all() for n in factors)
    )
    if not is_plain:
        raise UnsupportedError(
            f"Trees in ONNX must be one {_OP} that reads a float or double input directly, and "
            f"this graph holds {', '.join(sorted({node.op_type for node in graph.node}))}. Convert "
            "the model from its own library, where pipelines are supported."
        )
    return main[0], inputs[0]


def _width(source: onnx.ValueInfoProto) -> int:
    sizes = [each.dim_value for each in source.type.tensor_type.shape.dim]
    if not sizes or sizes[-1] < 1:
        raise UnsupportedError(
            "The input does not state its number of features. Export it with one."
        )
    check_size(200 * sizes[-1], "The model's columns")
    return sizes[-1]


def _read(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if not isinstance(value, onnx.TensorProto):
        return value
    if value.data_location == onnx.TensorProto.EXTERNAL:
        raise UnsupportedError("The trees lie in another file. Save the model as a single one.")
    return onnx.numpy_helper.to_array(value).ravel().tolist()


def _forest(settings: Settings, dtype: type, size: int) -> Forest:
    texts = settings.get("classlabels_strings")
    classes = tuple(map(bytes.decode, texts) if texts else settings["classlabels_int64s"])
    keys = list(zip(settings["nodes_treeids"], settings["nodes_nodeids"], strict=True))
    places = {key: at for at, key in enumerate(keys)}
    leaves = zip(settings["class_treeids"], settings["class_nodeids"], strict=True)
    check_size(8 * len(keys) * len(classes), "The model's leaves")
    weights, is_given = (
        np.zeros((len(keys), len(classes))),
        np.zeros((len(keys), len(classes)), bool),
    )
    cells = [places[leaf] for leaf in leaves], settings["class_ids"]
    np.add.at(weights, cells, settings["class_weights"])
    is_given[cells] = True
    nodes = _nodes(settings, places, weights, dtype)
    link, values, base = _scores(settings, nodes, is_given)
    nodes = dataclasses.replace(nodes, values=values)
    trees = assemble(nodes, num_features=size, base=base, rule=Rule())
    if len(trees.roots) > 1 or any(settings.get("base_values", ())):
        # onnxruntime's order of addition depends on the batch and on its threads.
        trees = dataclasses.replace(trees, rule=Rule(doubt=trees.rounding(dtype), ordered=False))
    columns = (Column(name, takes_missing=True) for name in Schema.of_quantities(size).names)
    schema = Schema(tuple(columns), named=False)
    return Forest(trees, link, classes=classes, schema=schema, conventions=Conventions())


def _scores(settings: Settings, nodes: Nodes, is_given: np.ndarray) -> tuple[str, Any, Any]:
    """Gives the link, and leaves and a base whose largest sum is the label."""
    weights, base = nodes.values, np.array(settings.get("base_values", ()), np.float64)
    link = _LINKS.get(settings.get("post_transform", b"NONE"))
    is_positive = min(settings["class_weights"]) >= 0
    if link and weights.shape[1] > 2:
        # A class that no leaf names cannot win, even with the highest score.
        trees, lacking = np.array(settings["nodes_treeids"]), ~is_given & (nodes.lefts < 0)[:, None]
        is_named = all(len(set(trees[column])) < len(nodes.roots) for column in lacking.T)
        if len(base) or is_named or min(settings["class_weights"]) > 0:
            are_shares = link == "scores" and is_positive and not len(base)
            return "shares" if are_shares else link, weights, base if len(base) else 0 * weights[0]
    elif weights.shape[1] == 2 and set(settings["class_ids"]) == {0} and len(base) < 2:
        margins, start = weights[:, :1], base.sum()
        if is_positive and link == "scores":
            return "shares", np.hstack([-margins, margins]), [1 - start, start]
        if not is_positive and link == "sigmoids":
            return "softmax", np.hstack([0 * margins, margins]), [0, start]
    raise UnsupportedError(
        "With these weights and this transform, onnxruntime's label need not be the class with the "
        "highest score. Convert the model from its own library."
    )


def _nodes(
    settings: Settings, places: dict[tuple[int, int], int], values: np.ndarray, dtype: type
) -> Nodes:
    modes, trees = settings["nodes_modes"], settings["nodes_treeids"]
    is_strict, is_swapped = np.array([_ORDERS[mode] for mode in modes]).T
    true, false = (
        np.array([-1 if mode == b"LEAF" else places[tree, child] for mode, tree, child in children])
        for key in ("nodes_truenodeids", "nodes_falsenodeids")
        for children in [zip(modes, trees, settings[key], strict=True)]
    )
    highs = np.array(settings["nodes_values"], np.float64)
    lows = below(highs)
    if dtype == np.float32:
        lows, highs = float32_threshold(highs, strict=True), float32_threshold(highs)
    tracks = np.array(settings.get("nodes_missing_value_tracks_true") or [0] * len(modes), bool)
    tracks |= np.array([mode == b"BRANCH_NEQ" for mode in modes])
    return Nodes(
        lefts=np.where(is_swapped, false, true),
        rights=np.where(is_swapped, true, false),
        features=np.array(settings["nodes_featureids"], np.int64),
        thresholds=np.where(is_strict, lows, highs),
        missing_left=tracks != is_swapped,
        values=values,
        splits={
            at: Split.of_ranges([(lows[at], highs[at])], left=True)
            for at, mode in enumerate(modes)
            if mode in (b"BRANCH_EQ", b"BRANCH_NEQ")
        },
        roots=np.sort(np.unique(trees, return_index=True)[1]).tolist(),
    )
