"""Imports the code that an option names."""

import sys
from pathlib import Path
from typing import Any

from jaxtrust.core import import_reference


def import_function(reference: str) -> Any:
    """Gives it, and leaves its folder on the path as `python` does, for imports that come later."""
    where = reference.rpartition(":")[0]
    sys.path.insert(0, str(Path(where).resolve().parent if where.endswith(".py") else Path.cwd()))
    return import_reference(reference)
