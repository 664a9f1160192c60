"""Notices a `forward` that branches on its input.

`torch.export` refuses such a branch only if it meets it. Code can catch that error, or skip the
branch while it is traced, and the graph would then hold only for inputs like the example.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from jaxtrust_converters.torch._program import named_leaves
from jaxtrust_converters.torch._rules import SHAPE_ONLY


class BranchWatch(torch.overrides.TorchFunctionMode):
    """Follows what is computed from `x`, and sets `branched` if Python asks whether it is true."""

    def __init__(self, x: torch.Tensor) -> None:
        super().__init__()
        self.branched = False
        self._derived = {_memory(x): x}  # kept alive, so that no address is used again

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        read = list(named_leaves([args, kwargs], torch.Tensor).values())
        if name in SHAPE_ONLY:
            read = read[1:] if SHAPE_ONLY[name] == "self" else read[:1]
        if any(_memory(each) in self._derived for each in read):
            self.branched |= name in ("__bool__", "allclose", "equal", "is_nonzero")
            written = args[0] if name == "__setitem__" else result
            for each in named_leaves(written, torch.Tensor).values():
                self._derived[_memory(each)] = each
        return result


def _memory(x: torch.Tensor) -> int:
    is_dense = x.layout == torch.strided and x.numel()
    return x.untyped_storage().data_ptr() if is_dense else id(x)
