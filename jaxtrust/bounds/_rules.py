"""The bound rule of each op."""

import functools

import jax
import jax.numpy as jnp

from jaxtrust.bounds._affine import Affine, absolute_batch_norm
from jaxtrust.bounds._relaxations import (
    Relaxed,
    hinge,
    largest,
    reduced_operands,
    s_shaped,
    smallest,
    window_operands,
)
from jaxtrust.core import UnsupportedError
from jaxtrust.models import Graph, Node, ancestors

# XLA's float32 tanh is off by up to 4.4 ulp; the rest is for the runtime that serves the model.
_APPROXIMATED = 32.0

RULES: dict[str, Affine | Relaxed] = {
    **dict.fromkeys(
        ("concat", "dropout", "pad", "reshape", "slice", "transpose"), Affine(moves_only=True)
    ),
    **dict.fromkeys(("add", "broadcast", "mean", "sum", "sum_pool"), Affine()),
    **dict.fromkeys(("conv", "dense", "div"), Affine(factors=(1,))),
    **dict.fromkeys(("matmul", "mul"), Affine(either_factor=True)),
    "batch_norm": Affine(factors=(1,), verbatim=(4,), absolute=absolute_batch_norm),
    "gather": Affine(verbatim=(1,)),
    "neg": Affine(absolute=lambda x: x),
    "sub": Affine(absolute=jnp.add),
    "abs": Relaxed(functools.partial(hinge, slope=-1.0), exact=True),
    "leaky_relu": Relaxed(hinge),
    "relu": Relaxed(functools.partial(hinge, slope=0.0), exact=True),
    "max": Relaxed(largest, reduced_operands, exact=True),
    "max_pool": Relaxed(largest, window_operands, exact=True),
    "maximum": Relaxed(largest, exact=True),
    "minimum": Relaxed(smallest, exact=True),
    "sigmoid": Relaxed(s_shaped(jax.nn.sigmoid, steepest=0.25, width=2), error=_APPROXIMATED),
    "tanh": Relaxed(s_shaped(jnp.tanh, steepest=1, width=1), error=_APPROXIMATED),
}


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
    if isinstance(rule, Affine) and not rule.applies(computed):
        return f"`{node.op}` by a computed value"
    if node.op == "batch_norm" and sum(computed[1:]):
        return "`batch_norm` with computed statistics"
    return None
