"""Each job as typed options and a function from files to a result. Internal.

A task's fields are its command's options. Importing this package loads no engine.
"""

from jaxtrust.tasks._gates import Gate
from jaxtrust.tasks._jobs import TASKS
from jaxtrust.tasks._task import Option, Task

__all__ = ["TASKS", "Gate", "Option", "Task"]
