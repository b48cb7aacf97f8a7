"""Reporting which layer a transformers model has reached."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def reporting_layers(model: Any, prefix: str, progress: Callable[[str], object]) -> Iterator[None]:
    """In this block, call `progress` with `prefix` and words such as "layer 3 of 30" as each layer starts."""
    count = model.config.get_text_config().num_hidden_layers

    def hook(number: int, *_: Any) -> None:
        progress(f"{prefix} layer {number} of {count}")

    with ExitStack() as undo:
        for layers in model.modules():
            if isinstance(layers, torch.nn.ModuleList) and len(layers) == count:
                for number, layer in enumerate(layers, 1):
                    undo.enter_context(layer.register_forward_pre_hook(partial(hook, number)))
        yield
