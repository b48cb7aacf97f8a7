"""What programs and stored graphs rely on. A fact in stored/api.json is never taken out or changed.

To pin what you have added: python tests/test_public_api.py
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
from pathlib import Path
from typing import Unpack

import typer

from kvplug.ops import OPS
from kvplug.runtime.sampling.params import Options, SamplingParams
from kvplug_cli.main import app
from kvplug_cli.model_bench.__main__ import app as model_bench
from kvplug_serve.settings import Settings

PINNED = Path(__file__).parent / "stored/api.json"
MODULES = "kvplug kvplug.cuda kvplug.ops kvplug.ort kvplug.torch kvplug.trt kvplug_export kvplug_cli.polygraphy"
# The docs show these, of modules that are otherwise private.
NAMES = ("kvplug_export.precision.to_plain_run", "kvplug_cli.serving.deployments.application")


# Only kvplug makes these, so their constructors are private.
MADE_BY_US = ("kvplug.Batch",)


def function_facts(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        name = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        default = "" if parameter.default is parameter.empty else f"={literal(parameter.default)}"
        yield (f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else "") + name + default
        if parameter.annotation == Unpack[Options]:
            yield from function_facts(SamplingParams)


def literal(value):
    return repr(value) if value is None or isinstance(value, int | float | str | tuple) else "..."


def class_facts(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("kvplug")]
    members = {key: value for base in reversed(ours) for key, value in vars(base).items()}
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    properties = [key for key, value in members.items() if isinstance(value, property) and key[0] != "_"]
    bases = [f"is {base.__name__}" for base in kind.__mro__[1:] if issubclass(base, BaseException)]
    yield name, [*getattr(kind, "_fields", fields), *properties, *bases]
    for key, value in members.items():
        # The names that end in _impl are Polygraphy's.
        is_private = name in MADE_BY_US if key == "__init__" else key[0] == "_" or key.endswith("_impl")
        if inspect.isfunction(value) and not is_private:
            yield f"{name}.{key}", function_facts(value)


def python_facts():
    exported = [f"{module}.{key}" for module in MODULES.split() for key in importlib.import_module(module).__all__]
    for name in (*exported, *NAMES):
        value = pkgutil.resolve_name(name)
        if inspect.isclass(value):
            yield from class_facts(name, value)
        elif not inspect.ismodule(value):
            yield name, function_facts(value) if callable(value) else [repr(value)]


def command_facts():
    commands = {f"kvplug {name}": command for name, command in typer.main.get_command(app).commands.items()}
    commands["python -m kvplug_cli.model_bench"] = typer.main.get_command(model_bench)
    for name, command in commands.items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        options = [parameter for parameter in command.params if parameter not in arguments]
        flags = [flag for option in options for flag in (*option.opts, *option.secondary_opts)]
        yield name, [*(f"{place}: {item.name}" for place, item in enumerate(arguments)), *flags]


def server_facts():
    yield "Ray Serve arguments", [field.name for field in dataclasses.fields(Settings)]


def op_facts():
    for op in OPS.values():
        for side, tensors in (("input", op.inputs), ("output", op.outputs)):
            for place, tensor in enumerate(tensors):
                facts = [tensor.name, tensor.layout, "required" if tensor.required else "optional"]
                yield f"{op.name} {side} {place}", [*facts, *(dtype.name for dtype in tensor.group.dtypes)]
        for attribute in op.attributes:
            default = "required" if attribute.required else f"default {attribute.default}"
            yield f"{op.name} attribute {attribute.name}", [attribute.kind_name, default]


def surface():
    sources = (python_facts, command_facts, server_facts, op_facts)
    return {name: list(facts) for source in sources for name, facts in source()}


def only_in(first, second):
    return [f"{name}: {fact}" for name in first for fact in first[name] if fact not in second.get(name, ())]


def test_nothing_that_was_released_has_changed():
    assert only_in(json.loads(PINNED.read_text()), surface()) == []


def test_nothing_is_public_by_accident():
    assert only_in(surface(), json.loads(PINNED.read_text())) == []


if __name__ == "__main__":
    pinned, current = json.loads(PINNED.read_text()), surface()
    if broken := only_in(pinned, current):
        raise SystemExit("\n".join(["These were released, and must stay:", *broken]))
    lines = (f"  {json.dumps(name)}: {json.dumps(facts)}" for name, facts in sorted(current.items()))
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
