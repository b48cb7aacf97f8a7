"""Reading the arguments of a Ray Serve config file."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from ray import serve

from kvplug.errors import KvplugError
from kvplug_serve.ray.deployments import routes
from kvplug_serve.settings import Settings


def application(arguments: Mapping[str, Any]) -> serve.Application:
    """Return the server as a Ray Serve application. The arguments are the fields of `Settings`."""
    known = [field.name for field in fields(Settings)]
    if unknown := sorted(set(arguments) - set(known)):
        raise KvplugError(f"{unknown[0]} is not an argument. They are: {', '.join(known)}.")
    if "model" not in arguments:
        raise KvplugError("model is missing. It is a model folder that each node has.")
    return routes(Settings(**{"name": arguments["model"], **arguments}))
