"""Where kvplug's types and errors meet Polygraphy's."""

from collections.abc import Iterator
from contextlib import contextmanager

from polygraphy.logger import G_LOGGER

from kvplug.dtypes import BFLOAT16, FLOAT8, FLOAT32, DType
from kvplug.errors import KvplugError


def exchange_type(dtype: DType) -> DType:
    """Return the type that Polygraphy gets. It takes no bfloat16 or float8, and float32 holds both exactly."""
    return FLOAT32 if dtype in (BFLOAT16, FLOAT8) else dtype


@contextmanager
def reported() -> Iterator[None]:
    """Raise our errors as Polygraphy's, which its command prints without a traceback."""
    try:
        yield
    except KvplugError as error:
        G_LOGGER.critical(str(error))  # raises PolygraphyException
