"""The bound rule of each op."""

import functools

import jax.numpy as jnp

from jaxtrust.bounds._affine import Affine, absolute_batch_norm
from jaxtrust.bounds._curves import gelu_error, root, root_error, sampled
from jaxtrust.bounds._exponentials import (
    exp_error,
    exponential,
    log_softmax,
    log_softmax_error,
    row_operands,
    softmax,
    softmax_error,
)
from jaxtrust.bounds._products import matrix_operands, product, quotient, square
from jaxtrust.bounds._relaxations import (
    APPROXIMATED,
    Relaxed,
    hinge,
    largest,
    reduced_operands,
    s_shaped,
    smallest,
    window_operands,
)
from jaxtrust.bounds._substitution import cell_operands, substituted
from jaxtrust.core import UnsupportedError
from jaxtrust.models import IDENTITIES, OPS, Graph, Node, ancestors

RULES: dict[str, Affine | Relaxed] = {
    **dict.fromkeys(
        ("concat", *IDENTITIES, "pad", "reshape", "slice", "transpose"), Affine(moves_only=True)
    ),
    **dict.fromkeys(("add", "broadcast", "mean", "sum", "sum_pool"), Affine()),
    **dict.fromkeys(("conv", "dense", "div"), Affine(factors=(1,))),
    **dict.fromkeys(("matmul", "mul"), Affine(either_factor=True)),
    "batch_norm": Affine(factors=(1,), verbatim=(4,), absolute=absolute_batch_norm),
    "gather": Affine(verbatim=(1,)),
    "neg": Affine(absolute=lambda x: x),
    "sub": Affine(absolute=jnp.add),
    "abs": Relaxed(functools.partial(hinge, slope=-1.0), exact=True, tunable=True),
    "erf": Relaxed(sampled(OPS["erf"].evaluate, curvature=1.0), error=2 * APPROXIMATED),
    "exp": Relaxed(exponential, error=exp_error),
    "gelu": Relaxed(sampled(OPS["gelu"].evaluate, curvature=0.81), error=gelu_error),
    "leaky_relu": Relaxed(hinge, tunable=True),
    "log_softmax": Relaxed(log_softmax, row_operands, error=log_softmax_error),
    "relu": Relaxed(functools.partial(hinge, slope=0.0), exact=True, tunable=True),
    "max": Relaxed(largest, reduced_operands, exact=True),
    "max_pool": Relaxed(largest, window_operands, exact=True),
    "maximum": Relaxed(largest, exact=True),
    "minimum": Relaxed(smallest, exact=True),
    "sigmoid": Relaxed(s_shaped(middle=0.5, height=0.5, width=2), error=APPROXIMATED),
    "softmax": Relaxed(softmax, row_operands, error=softmax_error),
    "sqrt": Relaxed(root, error=root_error),
    "substitute": Relaxed(substituted, cell_operands, exact=True),
    "tanh": Relaxed(s_shaped(middle=0, height=1, width=1), error=APPROXIMATED),
}

BILINEAR = {
    "div": Relaxed(quotient),
    "matmul": Relaxed(product, matrix_operands, tunable=True),
    "mul": Relaxed(product, tunable=True),
}
"""The rules of ops that are affine only while one of their inputs is stored."""

_SQUARE = Relaxed(square)


def rule_for(graph: Graph, node: Node) -> Affine | Relaxed:
    """Gives the rule of a computed node of a supported graph."""
    rule = RULES[node.op]
    if isinstance(rule, Affine) and not rule.applies([graph.computed[i] for i in node.inputs]):
        return _SQUARE if node.op == "mul" and len(set(node.inputs)) == 1 else BILINEAR[node.op]
    return rule


def check_supported(graph: Graph) -> None:
    """Refuses a graph with ops that have no bound rule, and names all of them."""
    nodes = (graph.nodes[i] for i in ancestors(graph.nodes, graph.logits)[1:] if graph.computed[i])
    missing = sorted({name for node in nodes if (name := _lacks_rule(graph, node))})
    if missing:
        raise UnsupportedError(
            f"There is no bound rule for {', '.join(missing)}, so this model cannot be certified. "
            "Attacks still apply to it."
        )


def _lacks_rule(graph: Graph, node: Node) -> str | None:
    rule, computed = RULES.get(node.op), [graph.computed[index] for index in node.inputs]
    if rule is None or node.dtype != graph.nodes[0].dtype:
        return f"`{node.op}`"
    if isinstance(rule, Affine) and not rule.applies(computed) and node.op not in BILINEAR:
        return f"`{node.op}` by a computed value"
    if node.op == "batch_norm" and sum(computed[1:]):
        return "`batch_norm` with computed statistics"
    if node.op == "substitute" and sum(computed[1:]):
        return "`substitute` with computed keys or values"
    return None
