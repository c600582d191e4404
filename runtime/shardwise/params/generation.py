"""Keep a unit whole during Hugging Face's `generate`, which may never call the module itself.

That of a PEFT model calls the model inside it, and that of an encoder-decoder calls its encoder.
"""

import contextlib
import functools
from typing import Any

from torch import nn

from shardwise.params.unit import own_units


def cover_generate(module: nn.Module) -> None:
    generate = getattr(module, "generate", None)
    if not (callable(generate) and hasattr(module, "generation_config")):
        return

    @functools.wraps(generate)
    def covered(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for unit in own_units(module):
                stack.enter_context(unit.held())
            return generate(*args, **kwargs)

    vars(module)["generate"] = covered
