import pytest

from support.servers import model_with, serving


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A small model with a long context and no stop token, whose answers go on until someone ends them."""
    return model_with(tmp_path_factory.mktemp("endless") / "m", max_context=1_000_000, stop_tokens=[])


@pytest.fixture(scope="module")
def served():
    with serving() as served:
        yield served
