"""Holding a stand-in to the names and signatures of the real class, which pybind11 writes into its docstrings."""

import re
from functools import wraps

from tensorrt_host.bindings import real

PLAIN = {"str": str, "bool": bool, "tuple": tuple, "list": list}


def like(real_class):
    def decorate(stand_in):
        for name, member in list(vars(stand_in).items()):
            if callable(member) and (not name.startswith("_") or (name == "__init__" and _overloads(real_class, name))):
                setattr(stand_in, name, _checked(real_class, name, member))
            assert name.startswith("_") or hasattr(real_class, name), f"{real_class.__name__} has no {name}"

        def set_attribute(self, name, value):
            if not name.startswith("_"):
                setter = getattr(real_class, name).fset
                assert setter, f"{real_class.__name__}.{name} is read-only"
                assert _fits(value, re.search(r"arg\d: ([\w.]+)\) ->", setter.__doc__)[1]), f"{name} = {value!r}"
            object.__setattr__(self, name, value)

        stand_in._real, stand_in.__setattr__ = real_class, set_attribute
        return stand_in

    return decorate


def _checked(real_class, name, method):
    overloads = _overloads(real_class, name)

    @wraps(method)
    def checked(self, *arguments):
        assert any(_accepts(parameters, arguments) for parameters in overloads), (
            f"{real_class.__name__}.{name} takes {overloads}, not {[type(argument) for argument in arguments]}"
        )
        return method(self, *arguments)

    return checked


def _overloads(real_class, name):
    """For each, the parameters after self, as (type, whether it has a default)."""
    signatures = re.findall(rf"^(?:\d+\. )?{name}\(self: [\w.:]+(.*)\) ->", getattr(real_class, name).__doc__, re.M)
    return [re.findall(r", \w+: ([\w.:]+)( =)?", signature) for signature in signatures]


def _accepts(parameters, arguments):
    given, rest = parameters[: len(arguments)], parameters[len(arguments) :]
    if len(given) < len(arguments) or not all(default for _, default in rest):
        return False
    return all(_fits(argument, kind) for argument, (kind, _) in zip(arguments, given, strict=True))


def _fits(value, kind):
    kind = re.split(r"[.:]", kind)[-1]
    if kind in PLAIN:
        return isinstance(value, PLAIN[kind])
    if kind in ("int", "SupportsInt"):
        return hasattr(value, "__index__")
    if kind.lower() == "buffer":
        return isinstance(value, bytes | bytearray | memoryview)
    if kind == "Dims":
        return isinstance(value, tuple | list) and tuple(real.Dims(value)) == tuple(value)
    return isinstance(value, getattr(real, kind)) or getattr(value, "_real", None) is getattr(real, kind)
