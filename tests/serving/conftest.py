import json
import shutil
import time
from pathlib import Path

import pytest

GUARD_SECONDS = 240  # only against hangs


@pytest.fixture(scope="session")
def endless(tmp_path_factory):
    """A small model with a long context and no stop token, whose answers go on until someone ends them."""
    folder = shutil.copytree(Path(__file__).parent.parent / "stored/format1", tmp_path_factory.mktemp("endless") / "m")
    manifest = json.loads((folder / "kvplug.json").read_text())
    (folder / "kvplug.json").write_text(json.dumps(manifest | {"max_context": 1_000_000, "stop_tokens": []}))
    return folder


@pytest.fixture(scope="session")
def connect():
    import openai

    def connect(url):
        http = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=GUARD_SECONDS, http_client=http)

    return connect


@pytest.fixture(scope="session")
def eventually():
    def eventually(condition):
        deadline = time.monotonic() + GUARD_SECONDS
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.05)

    return eventually
