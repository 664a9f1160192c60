"""A mechanism traced for one number of records, and the checks that it can be sampled."""

import dataclasses
import math
import secrets
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from jaxtrust.core import InputError, digest
from jaxtrust.dp._neighbours import Records

Mechanism = Callable[[PRNGKeyArray, Array], Any]

KEY_IMPL = "threefry2x32"

_MOST_OUTPUTS = 256
_TRACER_ERRORS = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


@dataclasses.dataclass(frozen=True)
class Program:
    """What a mechanism does with so many records. Equal programs share their compilation.

    They are compared by the traced code, not by the function: a mechanism whose globals or
    attributes have changed must not be tested as it once was.

    Attributes:
        fingerprint: The SHA-256 of the traced code.
        form: The output's structure and shapes, or the exception raised, as a predicate in words.
        mechanism: The user's function.
        dtypes: Those of the output's arrays.
        num_outputs: The number of values in the output.
        failure: The exception, if the mechanism always raises one.
    """

    fingerprint: str
    form: str
    mechanism: Mechanism = dataclasses.field(compare=False)
    dtypes: tuple[np.dtype, ...] = ()
    num_outputs: int = 0
    failure: Exception | None = dataclasses.field(default=None, compare=False)


def trace(mechanism: Mechanism, records: Records) -> Program:
    """Gives the program for data sets as long as `records`.

    Raises:
        InputError: The mechanism runs but cannot be traced, or has randomness besides its key.
    """
    try:
        traced, again = _trace(mechanism, records), _trace(mechanism, records)
    except _TRACER_ERRORS as error:
        raise untraceable(error) from error
    except Exception as error:
        return _failing(mechanism, records, error)
    code = traced.lower().as_text()
    if again.lower().as_text() != code:
        raise hidden_randomness()
    # A Python callback's own code is not in the text, so such a program equals no other.
    fingerprint = digest(code, secrets.token_hex() if "callback" in code else "")
    leaves, structure = jax.tree.flatten(traced.out_info)
    shapes = jax.tree.unflatten(structure, [leaf.shape for leaf in leaves])
    dtypes = tuple(leaf.dtype for leaf in leaves)
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    return Program(fingerprint, f"the output has shape {shapes}", mechanism, dtypes, size)


def check_outputs(program: Program) -> None:
    """Refuses a program whose outputs cannot be counted."""
    if program.failure:
        raise InputError(
            f"The mechanism failed on every data set ({describe_error(program.failure)}). It is "
            "called as `mechanism(key, records)`, with a JAX key and a 1-D array of floats."
        ) from program.failure
    kinds = (jnp.floating, jnp.integer, jnp.bool_)
    real = all(any(jnp.issubdtype(dtype, kind) for kind in kinds) for dtype in program.dtypes)
    if not real or not 0 < program.num_outputs <= _MOST_OUTPUTS:
        found = ", ".join(sorted(set(map(str, program.dtypes)))) or "nothing"
        raise InputError(
            f"The mechanism must return 1 to {_MOST_OUTPUTS} real numbers, got "
            f"{program.num_outputs:,} ({found}). Return a part or a summary of its output: a "
            "violation there is a violation of the whole."
        )


def untraceable(error: Exception) -> InputError:
    """Explains that JAX cannot vectorise the mechanism."""
    return InputError(
        f"The mechanism cannot be traced by JAX ({describe_error(error)}). Write it with "
        "`jax.numpy` and `jax.random`, and use `jnp.where` in place of `if` and boolean indexing."
    )


def hidden_randomness() -> InputError:
    """Explains that noise from elsewhere would be frozen by tracing."""
    return InputError(
        "The mechanism changes between calls with the same key, as it does with `np.random` or a "
        "counter, so its draws cannot be sampled. Take all noise from `key`, with `jax.random`."
    )


def describe_error(error: Exception) -> str:
    """Words an exception on one line."""
    return f"{type(error).__name__}: {next(iter(str(error).splitlines()), '')[:200]}"


def _key() -> PRNGKeyArray:
    return jax.random.wrap_key_data(jax.device_put(np.zeros(2, np.uint32)), impl=KEY_IMPL)


def _trace(mechanism: Mechanism, records: Records) -> Any:
    def probe(key: PRNGKeyArray, records: Array) -> Any:  # new each time, to get past JAX's cache
        return mechanism(key, records)

    return jax.jit(probe).trace(_key(), records)


def _failing(mechanism: Mechanism, records: Records, traced_error: Exception) -> Program:
    """Tells a mechanism that raises from one that only tracing upsets, by a plain call."""
    try:
        mechanism(_key(), jnp.asarray(records))
    except Exception as error:
        if type(error) is type(traced_error):
            return Program("", "the call raises an exception", mechanism, failure=error)
    raise untraceable(traced_error) from traced_error
