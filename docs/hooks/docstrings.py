"""A Griffe extension that fits our docstrings to the reference."""

import re
from typing import Any

import griffe

_ATTRIBUTES = re.compile(r"^Attributes:\n(?: +.*\n?)+", re.MULTILINE)
_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    """Fences examples, and hands each line of `Attributes` to its member.

    An internal attribute is thus left out together with its member.
    """

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if not cls.docstring or not (section := _ATTRIBUTES.search(cls.docstring.value)):
            return
        cls.docstring.value = cls.docstring.value.replace(section[0], "")
        for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section[0], re.MULTILINE):
            member = cls.all_members.get(name)
            if member is not None and not member.docstring:
                member.docstring = griffe.Docstring(" ".join(text.split()))
