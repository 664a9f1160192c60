import dataclasses
import inspect

import pytest

import jaxtrust as jt
from jaxtrust.tasks import TASKS


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("audit", jt.audit),
        ("certify", jt.certify),
        ("attack", jt.attacks.evaluate),
        ("privacy", jt.privacy.membership),
        ("dp", jt.dp.audit),
    ],
)
def test_commands_have_the_defaults_of_their_functions(name, function):
    parameters = inspect.signature(function).parameters
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(TASKS[name])
        if field.name in parameters and field.default not in (None, dataclasses.MISSING)
    }
    assert len(defaults) >= 2
    assert defaults == {key: parameters[key].default for key in defaults}
