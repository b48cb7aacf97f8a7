"""Huge requests, slow readers and disconnects. Waits are counted in the engine's steps."""

import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from kvplug.runtime.engine import Engine
from kvplug.runtime.sampling.grammar import GrammarCompiler
from kvplug.runtime.sequence import Sequence
from kvplug.runtime.text import tokenizer
from kvplug_serve import connections, logprobs, server
from kvplug_serve.bodies import CompletionBody
from kvplug_serve.exchange import Exchange
from kvplug_serve.replies import Reply
from support.servers import GUARD_SECONDS, JSON, eventually, model_with, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
HUGE_PROMPT = json.dumps({"prompt": "word " * 400_000})
FLOOD = {"n": 64, "max_tokens": 100_000, "temperature": 0, "logprobs": 5}  # logprobs fill a socket sooner
FEW_STEPS = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return model_with(tmp_path_factory.mktemp("long") / "m", max_context=131_072, stop_tokens=[])


@pytest.fixture
def waits(monkeypatch):
    """For each sequence of one token, the steps from its arrival to that token."""
    waits = []
    arrivals = {}
    add, step = Engine.add, Engine.step

    def adding(engine, sequence):
        if sequence.sampler.params.max_new_tokens == 1:
            arrivals[sequence] = engine.stats().steps
        add(engine, sequence)

    def stepping(engine):
        outputs = step(engine)
        waits.extend(engine.stats().steps - arrivals.pop(sequence) for sequence, _ in outputs if sequence in arrivals)
        return outputs

    monkeypatch.setattr(Engine, "add", adding)
    monkeypatch.setattr(Engine, "step", stepping)
    return waits


def last_event(connection):
    *_, last, done, _ = connection.getresponse().read().decode().split("\n\n")
    assert done == "data: [DONE]"
    return json.loads(last.removeprefix("data: "))


def test_a_small_request_passes_an_endless_one_that_fills_the_batch(folder, waits):
    with serving(folder) as served, served.complete(n=128, max_tokens=100_000, stream=True):
        assert served.complete(max_tokens=1).usage.completion_tokens == 1
    assert waits[0] <= FEW_STEPS


def test_a_client_that_stops_reading_loses_its_place_and_then_its_connection(folder):
    with serving(folder, stall_seconds=0.1) as served:
        connection = served.unread(**FLOOD)
        eventually(lambda: served.metrics().get("kvplug_requests_total") == {("408",): 1})
        assert (served.requests(), served.sequences()) == (0, 0)
        eventually(lambda: not served.server.server_state.connections)
        connection.close()


def test_a_huge_prompt_is_refused_from_its_start_while_others_are_served(folder, monkeypatch):
    encoding = tokenizer._encoding
    pieces = []
    may_go_on = threading.Event()

    def held(raw, text, **options):
        if len(text) > 100:
            pieces.append(len(text))
            may_go_on.wait(GUARD_SECONDS)
        return encoding(raw, text, **options)

    monkeypatch.setattr(tokenizer, "_encoding", held)
    with serving(folder, max_body_bytes=2 << 20) as served, ThreadPoolExecutor(2) as pool:
        huge = [pool.submit(served.raw, "/v1/completions", HUGE_PROMPT) for _ in range(2)]
        eventually(lambda: served.metrics()["kvplug_requests_queued"] == {(): 2} and pieces)
        assert served.complete(max_tokens=1).choices
        assert len(pieces) == 1
        may_go_on.set()
        for status, text in (future.result() for future in huge):
            assert status == 400
            assert "but the model's context is 131072" in text
    assert max(pieces) <= tokenizer.PIECE_CHARACTERS
    assert sum(pieces) < 2 * 1.2 * 131_072


@pytest.mark.parametrize(
    ("owner", "method", "heavy", "light"),
    [
        (CompletionBody, "request", {"user": "a" * 70_000}, {}),
        (GrammarCompiler, "compile", {"regex": "a"}, {"regex": "a"}),
        (Reply, "whole", {"prompt": "a" * 120, "echo": True, "logprobs": 20}, {}),
        (Reply, "events", {"prompt": "a" * 120, "echo": True, "logprobs": 20, "stream": True}, {}),
    ],
    ids=["a large body", "a grammar", "many logprobs", "many logprobs in a stream"],
)
def test_slow_work_for_one_request_holds_up_no_other(folder, monkeypatch, owner, method, heavy, light):
    original = getattr(owner, method)
    began, may_go_on = threading.Event(), threading.Event()

    def held_once(*arguments):
        if not began.is_set():
            began.set()
            assert may_go_on.wait(GUARD_SECONDS / 4)
        return original(*arguments)

    def status(fields):
        return served.raw("/v1/completions", json.dumps({"prompt": "a", "max_tokens": 1} | fields))[0]

    monkeypatch.setattr(owner, method, held_once)
    with serving(folder, max_body_bytes=1 << 20) as served, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(status, heavy)
        eventually(began.is_set)
        assert status(light) == 200
        may_go_on.set()
        slow.result()
        eventually(lambda: not served.requests())
        assert served.metrics()["kvplug_requests_total"] == {("200",): 2}


def test_the_logprobs_that_a_request_holds_are_bounded(folder, monkeypatch):
    with serving(folder) as served:
        with pytest.raises(openai.BadRequestError, match="echo would give 2688000 logprobs"):
            served.complete("a" * 1000, n=128, echo=True, logprobs=20, stream=True)
        monkeypatch.setattr(logprobs, "MAX_HELD", 60)
        assert served.complete(max_tokens=10, logprobs=5).choices
        with pytest.raises(openai.BadRequestError, match=r"over 60 logprobs.* Stream it"):
            served.complete(max_tokens=100_000, logprobs=5)
        assert list(served.complete(max_tokens=20, logprobs=5, stream=True))[-1].choices[0].finish_reason == "length"


def test_the_server_stops_cleanly_beside_a_client_that_does_not_read(folder, monkeypatch, capfd):
    monkeypatch.setattr(connections, "FAREWELL_SECONDS", 0.01)
    with serving(folder) as served:
        connection = served.unread(**FLOOD)
        eventually(lambda: any(each.flow.write_paused for each in list(served.server.server_state.connections)))
    connection.close()
    assert "Traceback" not in capfd.readouterr().err


def live_requests():
    gc.collect()
    return sum(type(item) in (Sequence, Exchange) for item in gc.get_objects())


def one_round(served):
    """Send every kind of request at once, and check that each ends in an answer or a clear error."""

    def stalled():
        return served.metrics().get("kvplug_requests_total", {}).get(("408",), 0)

    def stalls():
        connection = served.unread(**FLOOD)
        eventually(lambda: stalled() > stalled_before)
        assert last_event(connection)["error"]["code"] == "client_stalled"
        connection.close()

    def leaves_a_stream():
        with served.complete(n=64, max_tokens=100_000, stream=True) as stream:
            next(stream)

    def leaves_an_upload():
        with served.connection() as connection:
            connection.request("POST", "/v1/completions", HUGE_PROMPT[:1_000_000], JSON | {"Content-Length": "2000000"})

    def sends_too_much():
        assert served.raw("/v1/completions", HUGE_PROMPT)[0] == 400
        assert served.raw("/v1/completions", HUGE_PROMPT * 2)[0] == 413
        with pytest.raises(openai.BadRequestError, match="context is 131072"):
            served.complete(None, extra_body={"prompt": [5] * 140_000})

    def asks_for_little():
        for _ in range(5):
            assert served.complete(max_tokens=1).usage.completion_tokens == 1

    def asks_for_more():
        assert served.complete([7] * 600, n=4, max_tokens=20).usage.completion_tokens == 80

    stalled_before = stalled()
    clients = [stalls, leaves_a_stream, leaves_an_upload, sends_too_much, asks_for_more, asks_for_little]
    with ThreadPoolExecutor(len(clients)) as pool:
        for future in [pool.submit(client) for client in clients]:
            future.result()
    eventually(lambda: not served.requests() and not served.sequences())


def test_under_load_small_requests_are_prompt_and_memory_is_flat(folder, waits, monkeypatch):
    # The client that stalls must be able to read its error, however late this machine lets it.
    monkeypatch.setattr(server, "dropping_after", lambda _: connections.dropping_after(GUARD_SECONDS))
    blocks = []
    before = live_requests()
    with serving(folder, max_running=16, max_body_bytes=2 << 20, stall_seconds=0.3, cache_tokens=110_000) as served:
        for _ in range(3):
            one_round(served)
            served.complete(max_tokens=2)  # the scheduler drops the cancelled sequences that it passes
            eventually(served.engine._stepping.done)
            served.engine._engine.clear_cache()
            assert live_requests() <= before
            blocks.append(sys.getallocatedblocks())
    assert len(waits) == 15
    assert max(waits) <= FEW_STEPS
    assert blocks[2] - blocks[0] < 3000  # a round makes millions of objects
