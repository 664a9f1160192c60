"""Reads VNN-LIB: the competition's form of 2021 to 2024, and version 2.0 for a single network."""

import functools
import math
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from os import PathLike
from typing import Any

from jaxtrust.core import InputError, read_text, size_limit
from jaxtrust.models import as_network
from jaxtrust.verify._cases import normal_form
from jaxtrust.verify._formulas import Formula, Junction, Linear
from jaxtrust.verify._objective import Objective, target_of
from jaxtrust.verify._syntax import Document, Group, Word, quoted

_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,1100}|\.\d{1,1100})([eE][-+]?0*\d{1,3})?", re.ASCII)
_SCALAR = re.compile(r"([XY])_(0|[1-9]\d{0,9})", re.ASCII)
_INDEXED = re.compile(r"(\w*)\s*\[\s*(\d{1,10}(?:\s*,\s*\d{1,10})*)?\s*\]", re.ASCII)
_LARGEST = 10**300
_IGNORED = {"check-sat", "exit", "get-model", "set-info", "set-logic", "set-option"}
_COMPARISONS: dict[str, Callable[[Linear, Linear], Formula]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
}
_ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def read_vnnlib(
    path: str | PathLike[str],
    model: Any,
    *,
    logits: bool = False,
    max_size: int | str | None = None,
) -> Objective:
    """Gives the objective that no input lies in the unsafe set of a VNN-LIB file.

    Args:
        path: The file, gzipped or not. Its numbers are read as exact decimals.
        model: A `Network`, or anything that `jaxtrust.convert` takes with no example.
        logits: Whether the file's outputs are the values before a final softmax or sigmoid.
        max_size: The most that the file may unpack to, as for `jaxtrust.load`.

    Raises:
        InputError: The file is malformed, with the line and column; does not fit the model; leaves
            an input unbounded; is nested over 100 deep; or has over 100,000 alternatives.
    """
    network = as_network(model)
    sizes = {"X": network.graph.nodes[0].size}
    sizes["Y"] = network.graph.nodes[target_of(network, logits)].size
    with size_limit(max_size):
        unsafe = _Reader(Document(read_text(path), str(path)), sizes).read(str(path))
        try:
            boxes, cases = normal_form(unsafe, sizes["X"])
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
    return Objective._of(network, boxes, cases, logits)


class _Reader:
    """Turns commands into a formula, keeping track of what has been declared."""

    def __init__(self, document: Document, sizes: dict[str, int]) -> None:
        self._error, self._commands, self._sizes = document.error, document.commands, sizes
        self._values: dict[str, Linear] = {}
        self._tensors: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._counts = {"X": 0, "Y": 0}

    def read(self, name: str) -> Junction:
        """Gives the conjunction of the assertions."""
        handlers = {
            "declare-const": self._declare_scalar,
            "declare-fun": self._declare_scalar,
            "declare-network": self._declare_network,
            "vnnlib-version": self._check_version,
        }
        asserted = []
        for command in self._commands:
            head, group = self._head(command, "a command such as `(assert ...)`")
            if head == "assert":
                if len(group) != 2:
                    raise self._error(group, "`assert` takes one condition")
                asserted.append(self._formula(group[1]))
            elif head in handlers:
                handlers[head](group)
            elif head not in _IGNORED:
                raise self._error(group[0], f"{quoted(group[0])} is no command of VNN-LIB")
        for kind, word in {"X": "inputs", "Y": "outputs"}.items():
            if self._counts[kind] != self._sizes[kind]:
                raise InputError(
                    f"{name} declares {self._counts[kind]:,} {word}, and the model has "
                    f"{self._sizes[kind]:,}. Is it the property of another model?"
                )
        return Junction.of(True, asserted)

    def _head(self, item: Group | Word, wanted: str) -> tuple[str, Group]:
        if isinstance(item, Word) or not item or isinstance(item[0], Group):
            raise self._error(item, f"expected {wanted}, found {quoted(item)}")
        return item[0].text, item

    def _words(self, group: Group) -> str:
        return " ".join(item.text if isinstance(item, Word) else "" for item in group[1:])

    def _check_version(self, group: Group) -> None:
        if not re.fullmatch(r"<?2(\.\d+)*>?", self._words(group)):
            raise self._error(group, "only version `<2.0>` of VNN-LIB is known")

    def _declare_scalar(self, group: Group) -> None:
        name, *kind = self._words(group).split() or [""]
        if not (match := _SCALAR.fullmatch(name)) or kind != ["Real"]:
            raise self._error(group, "expected `(declare-const X_0 Real)`, or the same for a `Y_0`")
        letter, index = match[1], int(match[2])
        if name in self._values or self._tensors:
            raise self._error(group, f"`{name}` is declared twice; remove one")
        if index >= self._sizes[letter]:
            raise self._error(
                group,
                f"`{name}` is beyond the model's {self._sizes[letter]:,}. Is this the property of "
                "another model?",
            )
        self._counts[letter] += 1
        self._values[name] = _variable(letter, index)

    def _declare_network(self, group: Group) -> None:
        if any(self._counts.values()):
            raise self._error(group, "only properties of a single network are supported")
        for item in group[2:]:
            head, part = self._head(item, "`(declare-input ...)` or `(declare-output ...)`")
            letter = {"declare-input": "X", "declare-output": "Y"}.get(head)
            if letter is None or self._counts[letter]:
                problem = "only one `declare-input` and one `declare-output` are supported"
                raise self._error(part, problem)
            match = re.fullmatch(r'(\w+) (\w+) ?(\[.*\])( ?".*")?', self._words(part), re.ASCII)
            shape = match and _INDEXED.fullmatch(match[3])
            if not match or not shape or match[1] in self._tensors:
                raise self._error(part, f"expected a new name, as in `({head} X float32 [1,5])`")
            self._tensors[match[1]] = letter, _integers(shape[2])
            self._counts[letter] = math.prod(_integers(shape[2]))

    def _formula(self, item: Group | Word) -> Formula:
        head, group = self._head(item, "a condition such as `(<= X_0 1)`")
        if head in ("and", "or") and len(group) > 1:
            return Junction.of(head == "and", map(self._formula, group[1:]))
        if head == "not" and len(group) == 2:
            return ~self._formula(group[1])
        if head in _COMPARISONS and len(group) == 3:
            return _COMPARISONS[head](self._term(group[1]), self._term(group[2]))
        if head in (*_COMPARISONS, "and", "or", "not"):
            raise self._error(group, f"`{head}` cannot take {len(group) - 1} arguments")
        raise self._error(
            group[0], f"expected `and`, `or` or a comparison, found {quoted(group[0])}"
        )

    def _term(self, item: Group | Word) -> Linear:
        if isinstance(item, Word):
            if item.text not in self._values:
                self._values[item.text] = self._atom(item)
            return self._values[item.text]
        head, group = self._head(item, "a number, a variable or arithmetic")
        if head not in _ARITHMETIC or len(group) < 2:
            raise self._error(group, "expected `+`, `-`, `*` or `/` with its arguments")
        parts = [self._term(part) for part in group[1:]]

        def combine(a: Linear, b: Linear) -> Linear:
            both = _ARITHMETIC[head](a, b)
            for number in (both.constant, *(both.factors[key] for key in b.factors or a.factors)):
                if abs(number) > _LARGEST or number.denominator.bit_length() > 10_000:
                    raise InputError("The numbers here grow too large. Work them out beforehand.")
            return both

        try:
            return (
                -parts[0] if head == "-" and len(parts) == 1 else functools.reduce(combine, parts)
            )
        except InputError as error:
            raise self._error(group, str(error)) from None

    def _atom(self, word: Word) -> Linear:
        if _NUMBER.fullmatch(word.text):
            if abs(number := Fraction(word.text)) > _LARGEST:
                raise self._error(word, "this number is beyond 1e300")
            return Linear({}, number)
        match = _INDEXED.fullmatch(word.text)
        name, index = (match[1], _integers(match[2])) if match else (word.text, ())
        if name not in self._tensors:
            raise self._error(word, f"{quoted(word)} is neither a number nor a declared variable")
        letter, shape = self._tensors[name]
        index = () if not shape and index == (0,) else index
        if len(index) != len(shape) or any(map(operator.ge, index, shape)):
            raise self._error(word, f"{quoted(word)} is no entry of the shape {list(shape)}")
        return _variable(letter, sum(at * math.prod(shape[n + 1 :]) for n, at in enumerate(index)))


def _variable(letter: str, index: int) -> Linear:
    return Linear({index if letter == "Y" else ~index: Fraction(1)})


def _integers(text: str | None) -> tuple[int, ...]:
    return tuple(map(int, text.split(","))) if text else ()
