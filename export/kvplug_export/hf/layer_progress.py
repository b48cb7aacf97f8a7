"""Following which layer a transformers model has reached."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def on_each_layer(model: Any, callback: Callable[[int], object]) -> Iterator[None]:
    """In this block, call `callback` with the index of each layer as it starts."""

    def hook(index: int, *_: Any) -> None:
        callback(index)

    with ExitStack() as undo:
        for layers in _stacks(model, model.config.get_text_config().num_hidden_layers):
            for index, layer in enumerate(layers):
                undo.enter_context(layer.register_forward_pre_hook(partial(hook, index)))
        yield


def reporting_layers(model: Any, prefix: str, progress: Callable[[str], object]) -> AbstractContextManager[None]:
    """In this block, call `progress` with `prefix` and words such as "layer 3 of 30" as each layer starts."""
    count = model.config.get_text_config().num_hidden_layers
    return on_each_layer(model, lambda index: progress(f"{prefix} layer {index + 1} of {count}"))


def _stacks(module: torch.nn.Module, count: int) -> Iterator[torch.nn.ModuleList]:
    """Yield the outermost lists of `count` modules. One inside a layer has that length only by chance."""
    if isinstance(module, torch.nn.ModuleList) and len(module) == count:
        yield module
    else:
        for child in module.children():
            yield from _stacks(child, count)
