"""A mechanism traced for one number of records, and the checks that it can be sampled."""

import dataclasses
import math
import random
import re
import secrets
import time
from collections.abc import Callable, Sequence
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
_ADDRESS = re.compile(r"0x[0-9a-f]+")
_MOST_RETRACES = 200
_SECONDS_TO_RETRACE = 0.25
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
    generators = _global_generators()
    try:
        traced, again = _trace(mechanism, records), _trace(mechanism, records)
    except _TRACER_ERRORS as error:
        raise untraceable(error) from error
    except Exception as error:
        return _failing(mechanism, records, error)
    code = traced.lower().as_text()
    if again.lower().as_text() != code or _global_generators() != generators:
        raise hidden_randomness()
    # A Python callback's own code is not in the text, so such a program equals no other.
    fingerprint = digest(code, secrets.token_hex() if "callback" in code else "")
    leaves, structure = jax.tree.flatten(traced.out_info)
    # The user's own containers are not rebuilt: their text could hold an address in memory.
    shapes = " and ".join(str(leaf.shape) for leaf in leaves)
    if not jax.tree_util.treedef_is_leaf(structure) or not leaves:
        shapes += f" in {_outline(structure)}"
    dtypes = tuple(leaf.dtype for leaf in leaves)
    size = sum(math.prod(leaf.shape) for leaf in leaves)
    return Program(fingerprint, f"the output has shape {shapes}", mechanism, dtypes, size)


def check_repeatable(mechanism: Mechanism, datasets: Sequence[Records]) -> None:
    """Traces many more times before an accusation, which noise frozen by tracing would cause.

    A coin from the user's own generator can fall the same way in the two traces of `trace`.
    """

    def snapshot(records: Records) -> str:
        code = _trace(mechanism, records).jaxpr
        return digest(_ADDRESS.sub("", str(code)), *(_as_numbers(each) for each in code.consts))

    first = [snapshot(records) for records in datasets]
    deadline = time.monotonic() + _SECONDS_TO_RETRACE
    for _ in range(_MOST_RETRACES):
        if [snapshot(records) for records in datasets] != first:
            raise hidden_randomness()
        if time.monotonic() > deadline:
            return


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


def _global_generators() -> tuple[Any, ...]:
    """Gives the states of Python's and NumPy's own generators, which any draw moves on."""
    state = np.random.get_state(legacy=False)  # noqa: NPY002
    return random.getstate(), jax.tree.map(lambda part: np.asarray(part).tobytes(), state)


def _as_numbers(constant: Any) -> np.ndarray:
    is_key = jnp.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant)


def _outline(structure: Any) -> str:
    return _ADDRESS.sub("...", str(structure)).removeprefix("PyTreeDef(").removesuffix(")")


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
