"""The Python face of an op, which is what `torch.compile` traces in place of the compiled call."""

import operator
import sys
from typing import Any


def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "torch" in sys.modules:
        import torch

        if torch.compiler.is_dynamo_compiling():
            # Dynamo runs an import for real, and this one defines the custom op.
            from dlbridge.interop.torch import compiling

            return compiling.call(self, args, kwargs)
    return operator.call(self, *args, **kwargs)
