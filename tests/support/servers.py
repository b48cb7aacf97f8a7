"""The routes over one engine in a thread of this process, reached through real sockets."""

import http.client
import json
import shutil
import signal
import socket
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import openai
from prometheus_client.parser import text_string_to_metric_families

from kvplug_serve.api import Api
from kvplug_serve.connections import base_url, listen
from kvplug_serve.replica import InProcess, fingerprint, load_replica
from kvplug_serve.server import Server
from kvplug_serve.settings import Settings

GUARD_SECONDS = 240  # only against hangs
MODEL = Path(__file__).parent.parent / "stored/format1"
SETTINGS = Settings(str(MODEL), "org/m", threads=1, max_running=3, max_queued=0, max_body_bytes=50_000)
HELLO = [{"role": "user", "content": "Hello"}]
JSON = {"Content-Type": "application/json"}


def connect(url, api_key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=GUARD_SECONDS, http_client=http)


def eventually(condition):
    deadline = time.monotonic() + GUARD_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def model_with(folder, template=None, **manifest):
    """Copy the small stored model, with another chat template or other fields in its manifest."""
    shutil.copytree(MODEL, folder)
    path = folder / "kvplug.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | manifest))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    return folder


def samples(exposition):
    """Return Prometheus' samples by name, each with its value for each tuple of labels."""
    found = {}
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            found.setdefault(sample.name, {})[tuple(sample.labels.values())] = sample.value
    return found


class Served:
    def __init__(self, settings, api_key):
        self.engine = load_replica(settings, 1, fingerprint(settings))
        self.backend = InProcess(self.engine, settings.max_running)
        self.listener = listen("127.0.0.1", 0)
        self.server = Server(Api(self.backend, settings, api_key))
        self.url = base_url(self.listener)
        self.client = connect(self.url, api_key or "none")

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="org/m", prompt=prompt, **options)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="org/m", messages=messages, **options)

    def connection(self):
        return closing(http.client.HTTPConnection(*self.listener.getsockname(), timeout=GUARD_SECONDS))

    def raw(self, path, body=None, headers=JSON):
        with self.connection() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def unread(self, **body):
        """Send a request for a stream, and return its connection, whose buffer is soon full."""
        connection = http.client.HTTPConnection(*self.listener.getsockname())
        connection.sock = socket.socket()
        connection.sock.settimeout(GUARD_SECONDS)
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.connect(self.listener.getsockname())
        connection.request("POST", "/v1/completions", json.dumps({"prompt": "a", "stream": True} | body), JSON)
        return connection

    def requests(self):
        return json.loads(self.raw("/health")[1])["requests"]

    def metrics(self):
        return samples(self.raw("/metrics")[1])

    def sequences(self):
        stats = self.engine.stats()
        return stats.running + stats.waiting


@contextmanager
def serving(folder=MODEL, api_key=None, **changes):
    served = Served(replace(SETTINGS, model=str(folder), **changes), api_key)
    thread = threading.Thread(target=served.server.run, args=([served.listener],), daemon=True)
    thread.start()
    try:
        yield served
    finally:
        served.server.handle_exit(signal.SIGINT, None)
        thread.join(GUARD_SECONDS)
