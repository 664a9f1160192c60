"""The public names, signatures and command options, and the file that holds them.

`make snapshot` brings the file up to date, and refuses if that would break anybody's program.
Nothing here depends on how a version of Python, JAX or click spells a type or a value.
"""

import dataclasses
import enum
import functools
import importlib
import importlib.util
import inspect
import json
import sys
import typing
from collections.abc import Mapping
from pathlib import Path

import typer

from jaxtrust import _stored
from jaxtrust.cli import _app, _silva_options
from jaxtrust.core import Result, internal_names
from jaxtrust.models import Forest, Network

SNAPSHOT = Path(__file__).with_name("surface.json")
SPECIAL_METHODS = ("__bool__", "__call__", "__getitem__", "__iter__", "__len__")


def current():
    """Gives a word, or a list of parameters, for each public name. ART's need the extra."""
    packages = ["jaxtrust", *["jaxtrust.art"] * bool(importlib.util.find_spec("art"))]
    return dict(sorted((_library(packages) | _commands()).items()))


def stored(path=SNAPSHOT):
    return json.loads(path.read_text())


def breaks(old, new):
    """Says what in `new` would break a program that was written for `old`."""
    found = []
    for name, before in old.items():
        if name not in new:
            found.append(f"{name} is gone")
        elif isinstance(before, list) and isinstance(new[name], list):
            found += [f"{name}: {each}" for each in _parameter_breaks(before, new[name])]
        elif before != new[name]:
            found.append(f"{name} was {before}, and is {new[name]}")
    return found


def update(new, path=SNAPSHOT):
    if found := breaks(stored(path) if path.exists() else {}, new):
        sys.exit("\n".join(["The snapshot stays as it is, since users would notice this:", *found]))
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in new.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _parameter_breaks(old, new):
    """A parameter is `name` or `name=default`. Those after a `*` go by name alone."""
    before, after = (dict(each.partition("=")[::2] for each in side) for side in (old, new))
    for name, default in before.items():
        if name not in after and name != "*":
            yield f"{name} is gone"
        elif default and after[name] != default:
            yield f"the default of {name} was {default}, and is {after[name] or 'gone'}"
    for name, default in after.items():
        if name not in before and not default and not name.startswith("*"):
            yield f"{name} is new and required"
    first, second = (list(side)[: [*side, "*"].index("*")] for side in (before, after))
    if first != second[: len(first)]:
        yield f"the positional parameters were {first}, and are {second}"


def _library(packages):
    exports = dict(each for name in packages for each in _exports(importlib.import_module(name)))
    functions = {name: each for name, each in exports.items() if inspect.isfunction(each)}
    classes = {each: name for name, each in exports.items() if inspect.isclass(each)}
    returned = {cls for each in functions.values() for cls in _classes_given_by(each)}
    returned |= {*map(_stored.result_class, _stored.CLASSES), Network, Forest}
    entries = {name: _parameters(each) for name, each in functions.items()}
    for name, each in exports.items():
        if inspect.isclass(each):
            is_built = not (each in returned and dataclasses.is_dataclass(each))
            entries[name] = _constructor(each) if is_built else "class"
        elif name not in functions:
            entries[name] = "module" if inspect.ismodule(each) else "constant"
            keys = each if isinstance(each, Mapping) else ()
            entries |= {f"{name}[{key}]": "key" for key in keys}

    # A class that is only ever handed to the user, such as a part of a result, has a bare name.
    waiting, seen = [*classes, *returned], {}
    while waiting:
        cls = waiting.pop()
        name = classes.get(cls, cls.__name__)
        if seen.get(name, cls) is not cls:
            raise ValueError(f"Two public classes are called {name}. Rename one.")
        if name not in seen:
            seen[name] = cls
            for member, entry, given in _members(cls):
                entries[f"{name}.{member}"] = entry
                waiting += given
    return entries


def _exports(module):
    for name in module.__all__:
        value = getattr(module, name)
        yield f"{module.__name__}.{name}", value
        if inspect.ismodule(value):
            yield from _exports(value)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("jaxtrust.")


def _constructor(cls):
    if issubclass(cls, BaseException):
        return f"subclass of {cls.__base__.__name__}"
    return _parameters(cls.__init__)[1:] if _is_ours(cls.__init__) else "class"


def _members(cls):
    """Gives each public member's name and entry, and the classes that it leads to."""
    if issubclass(cls, enum.Enum):
        yield from ((each.name, repr(each.value), ()) for each in cls)
        return
    hints, values = {}, {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        hints |= inspect.get_annotations(base)
        values |= vars(base)
    for name in (hints | values).keys() - internal_names(cls):
        value = values.get(name)
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if inspect.isfunction(value) and name not in hints:
            # ART wraps some methods of its subclasses, which hides their parameters.
            entry = _parameters(value)[1:] if _is_ours(value) else "method"
            yield name, entry, _classes_given_by(value)
        elif isinstance(value, property | functools.cached_property):
            yield name, "attribute", _classes_given_by(getattr(value, "fget", None) or value.func)
        else:
            yield name, "attribute", _classes_in(hints.get(name))
    if issubclass(cls, Result) and not inspect.isabstract(cls):
        yield "kind", repr(cls.kind), ()
        yield from ((f"figures()[{name}]", "key", ()) for name in cls.figure_names)


def _classes_given_by(function):
    return _classes_in(inspect.get_annotations(function).get("return"))


def _classes_in(hint):
    own = [hint] if inspect.isclass(hint) and _is_ours(hint) else []
    return own + [cls for each in typing.get_args(hint) for cls in _classes_in(each)]


def _parameters(function):
    words, prefixes = [], {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**"}
    for each in inspect.signature(function).parameters.values():
        if each.kind >= each.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        default = "" if each.default is each.empty else f"={_spelt(each.default)}"
        words.append(f"{prefixes.get(each.kind.name, '')}{each.name}{default}")
    return words


def _spelt(value):
    if type(value) is tuple:
        return f"({', '.join(map(_spelt, value))})"
    value = str(value) if isinstance(value, Path) else value
    return repr(value) if type(value) in (type(None), bool, int, float, str) else "..."


def _commands():
    root = typer.main.get_command(_app.build_app())
    entries = {"$ jaxtrust": _options(root)}
    entries |= {f"$ jaxtrust {name}": _options(each) for name, each in root.commands.items()}
    entries["$ jaxtrust silva"] += [f"{flag}=..." for flag in _silva_options._READERS]
    return entries


def _options(command):
    """The words that an option takes are part of its name: `--clip <2>`, `--frozen <1>...`."""
    arguments, options = [], []
    for each in command.params:
        default = "" if each.required else f"={_spelt(each.default)}"
        if each.param_type_name == "argument":
            arguments.append(f"{each.name.upper()}{default}")
        else:
            takes = "" if each.is_flag else f" <{each.nargs}>{'...' * each.multiple}"
            options += [f"{flag}{takes}{default}" for flag in (*each.opts, *each.secondary_opts)]
    return [*arguments, "*", *sorted(options)]


if __name__ == "__main__":
    update(current())
