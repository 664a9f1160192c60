"""What the end of a graph says about its outputs: logits, probabilities, or neither."""

from collections.abc import Sequence

from jaxtrust.core import UnsupportedError
from jaxtrust.models._graph import Graph, Node

_LAYERS = {"black_box", "conv", "dense", "input", "matmul", "weight"}
_PASS_ONE_VALUE = {"broadcast", "gather", "max", "mean", "slice", "sum"}
_SQUASHING = {"erf", "exp", "log_softmax", "minimum", "sigmoid", "softmax", "tanh"}
_ONE_SIDED = {"abs", "cast", "maximum", "minimum", "pow", "relu", "softplus", "sqrt", "where"}


def keeps_order(node: Node) -> bool:
    """Whether `node` is a reshape, or a transpose that moves only axes of size 1."""
    if node.op != "transpose":
        return node.op == "reshape"
    moved = [axis for axis, size in zip(node.attrs["order"], node.shape, strict=True) if size != 1]
    return moved == sorted(moved)


def find_logits(nodes: Sequence[Node]) -> int:
    """Looks behind a final softmax over all outputs, or behind the sigmoid of a single output."""
    last = len(nodes) - 1
    final = _maker(nodes, last)
    head = _maker(nodes, final.inputs[0]) if final.op == "log" else final
    if head.op in ("softmax", "log_softmax") and head.shape[head.attrs["axis"]] == head.size > 1:
        return head.inputs[0]
    return final.inputs[0] if final.op == "sigmoid" and final.size == 1 else last


def check_has_labels(graph: Graph) -> None:
    """Refuses a single output that is no logit: compared with 0, it would give one label always."""
    if graph.nodes[-1].size != 1 or graph.logits != len(graph.nodes) - 1:
        return
    final = _maker(graph.nodes, graph.logits)
    tail, before = set(), [graph.nodes[index] for index in final.inputs]
    while before:
        node = before.pop()
        if final.op not in _LAYERS and node.op not in _LAYERS and node not in tail:
            tail.add(node)
            before += (graph.nodes[index] for index in node.inputs)
    odd = {node.op for node in tail} & _SQUASHING | {final.op} & (_SQUASHING | _ONE_SIDED) - {
        "tanh"
    }
    if odd:
        raise UnsupportedError(
            f"The model has one output, which comes through `{min(odd)}`, so it is not known at "
            "what value its label changes. End the model at its logit or a plain sigmoid, or give "
            "it one output a class."
        )


def _maker(nodes: Sequence[Node], position: int) -> Node:
    """Gives the node that computes the values at `position`, looking past any that pass them on."""
    node = nodes[position]
    passes_one = node.op in _PASS_ONE_VALUE and node.size == nodes[node.inputs[0]].size == 1
    if keeps_order(node) or node.op == "dropout" or passes_one:
        return _maker(nodes, node.inputs[0])
    return node
