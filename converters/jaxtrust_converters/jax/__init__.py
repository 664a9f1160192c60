"""The converters for Flax modules and plain JAX functions. Both read the traced jaxpr."""

from typing import Any

from jaxtrust.models import Converter, is_instance, lazy

__all__ = ["CONVERTER", "FLAX"]


def _is_flax(obj: Any) -> bool:
    first = obj[0] if isinstance(obj, tuple) and len(obj) == 2 else obj
    return (
        is_instance(first, "flax.linen", "Module")
        or is_instance(obj, "flax.nnx", "Module")
        or is_instance(obj, "flax.training.train_state", "TrainState")
    )


FLAX = Converter(
    name="Flax", claims_object=_is_flax, convert=lazy("jaxtrust_converters.jax._flax", "convert")
)
CONVERTER = Converter(
    name="a JAX function",
    claims_object=callable,
    convert=lazy("jaxtrust_converters.jax._convert", "convert"),
    fallback=True,
)
