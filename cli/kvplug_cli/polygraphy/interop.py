"""Where kvplug's types and errors meet Polygraphy's."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from polygraphy.logger import G_LOGGER

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT32, DType
from kvplug.errors import KvplugError

P = ParamSpec("P")
R = TypeVar("R")


def exchange_type(dtype: DType) -> DType:
    """Return the type that Polygraphy gets. It takes no bfloat16 or float8, and float32 holds both exactly."""
    return FLOAT32 if dtype in (BFLOAT16, FLOAT8) else dtype


def reported(function: Callable[P, R]) -> Callable[P, R]:
    """Raise our errors as Polygraphy's, which its command prints without a traceback."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except KvplugError as error:
            G_LOGGER.critical(str(error))
            raise

    return wrapper
