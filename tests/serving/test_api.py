"""The routes over one engine, without Ray, through real sockets and OpenAI's own client."""

import asyncio
import json
import pickle
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kvplug
from kvplug.runtime.inputs import InputProcessor
from kvplug.runtime.loading import load_engine
from kvplug.runtime.sampling.sampler import Sampler
from kvplug.runtime.scheduler import Scheduler
from kvplug_serve import exchange
from kvplug_serve.async_engine import AsyncEngine
from kvplug_serve.bodies import ChatBody, CompletionBody
from kvplug_serve.protocol import ApiError, CompletionRequest
from support.servers import HELLO, JSON, MODEL, SETTINGS, connect, eventually, serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def llm():
    return kvplug.LLM(MODEL, threads=1)


@pytest.fixture(scope="module")
def unending(endless):
    with serving(endless, queue_seconds=1000) as served:
        yield served


def streamed_texts(events):
    texts, reasons = {}, {}
    for choice in (choice for event in events for choice in event.choices):
        assert choice.index not in reasons
        texts[choice.index] = texts.get(choice.index, "") + (
            choice.delta.content if hasattr(choice, "delta") else choice.text
        )
        if choice.finish_reason:
            reasons[choice.index] = choice.finish_reason
    return [(texts[index], reasons[index]) for index in range(len(texts))]


@pytest.mark.parametrize("prompt", ["Hello", [5, 6, 7], ["One", "Two", "One"], [[5], [6, 7]]], ids=str)
@pytest.mark.fast
def test_completions_are_the_runtimes_whole_and_streamed(served, llm, prompt):
    prompts = [prompt] if isinstance(prompt, str) or isinstance(prompt[0], int) else prompt
    options = {"temperature": 0.9, "top_p": 0.8, "seed": 3}
    answers = [
        answer
        for one in prompts
        for answer in llm.generate([one], chat=False, samples=2, max_new_tokens=9, top_k=20, **options)
    ]
    options |= {"n": 2, "max_tokens": 9, "extra_body": {"top_k": 20}}
    whole = served.complete(prompt, **options)
    expected = [(answer.text, answer.finish_reason) for answer in answers]
    assert expected[0] != expected[1]
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == expected
    assert streamed_texts(served.complete(prompt, stream=True, **options)) == expected
    counts = sum(map(len, prompts)), sum(len(answer.tokens) for answer in answers)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


def test_chat_is_the_runtimes_whole_and_streamed(served, llm):
    (answer,) = llm.generate([[{"role": "system", "content": "Be\nbrief"}, *HELLO]], max_new_tokens=12)
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    options = {"messages": [{"role": "developer", "content": parts}, *HELLO], "temperature": 0}
    whole = served.chat(max_completion_tokens=12, **options)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == ("assistant", answer.text)
    events = list(served.chat(max_tokens=12, stream=True, stream_options={"include_usage": True}, **options))
    assert streamed_texts(events) == [(answer.text, answer.finish_reason)]
    assert events[0].choices[0].delta.role == "assistant"
    assert [event.usage and event.usage.total_tokens for event in events[-2:]] == [None, whole.usage.total_tokens]
    for result in (whole, *events[-1:], served.complete()):
        type(result).model_validate(result.to_dict())


def test_a_template_gets_the_parts_that_it_reads_and_cannot_drop_a_message(tmp_path):
    folder = shutil.copytree(MODEL, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages if m.role == 'user' %}{% for p in m.content %}({{ p.text }}){% endfor %}{% endfor %}"
    )
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    with serving(folder) as served:
        for content, prompt in (("a", "(a)"), (parts, "(a)(b)")):
            chat = served.chat([{"role": "user", "content": content}], max_tokens=8, temperature=0)
            plain = served.complete(prompt, max_tokens=8, temperature=0)
            assert chat.usage.prompt_tokens == plain.usage.prompt_tokens
            assert chat.choices[0].message.content == plain.choices[0].text
        with pytest.raises(openai.BadRequestError, match=r"leaves out messages\[0\], whose role is 'system'"):
            served.chat([{"role": "system", "content": "Be brief."}, *HELLO])


def test_a_stream_is_server_sent_events_that_end_in_done(served):
    _, text = served.raw("/v1/completions", json.dumps({"prompt": "a", "stream": True}))
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    assert all(json.loads(event.removeprefix("data: "))["choices"] for event in events)


def test_the_defaults_are_openais(served, llm):
    assert served.complete(seed=-1).choices == served.complete(seed=-1, temperature=1, top_p=1, max_tokens=16).choices
    assert len({served.complete().choices[0].text for _ in range(3)}) > 1
    (answer,) = llm.generate([HELLO], max_new_tokens=1000)
    assert served.chat(temperature=0).usage.completion_tokens == len(answer.tokens) > 16


def test_a_stop_string_ends_the_answer(served):
    text = served.complete(seed=0, max_tokens=40).choices[0].text
    stop = next(character for character in text[2:] if character.isascii())
    (choice,) = served.complete(seed=0, max_tokens=40, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_usage_counts_cached_tokens_once_for_all_samples(served):
    cached = [served.complete([9] * 40, n=3).usage.prompt_tokens_details.cached_tokens for _ in range(2)]
    assert cached == [0, 32]


def test_huge_limits_are_no_limits(served):
    (choice,) = served.complete([5] * 198, max_tokens=10**30, seed=0, extra_body={"top_k": 10**30}).choices
    assert choice.text == served.complete([5] * 198, max_tokens=3, seed=0).choices[0].text


def test_values_that_ask_for_nothing_are_taken(served):
    first = served.chat(temperature=0, max_tokens=3)
    messages = [*HELLO, first.choices[0].message.model_dump(), *HELLO]
    options = {"frequency_penalty": 0, "logprobs": False, "tools": [], "user": "me", "stop": None, "logit_bias": {}}
    assert served.chat(messages, max_tokens=1, response_format={"type": "text"}, **options).choices


@pytest.mark.parametrize(
    "options",
    [
        {"extra_body": {"repetition_penalty": 1.0}},
        {"extra_body": {"top_k": -1}},
        {"tools": [TOOL], "tool_choice": "none"},
        {"messages": [HELLO[0] | {"name": "Ann"}]},
    ],
    ids=str,
)
def test_harmless_values_change_nothing(served, options):
    assert served.chat(seed=1, max_tokens=9, **options).choices == served.chat(seed=1, max_tokens=9).choices


def said(**fields):
    return {"messages": [{"role": "user", "content": "a", **fields}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": None}, "prompt is missing"),
        ({"prompt": ""}, "prompt is empty"),
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, True]}, "prompt is [1, True]"),
        ({"prompt": [[1], [259]]}, "holds 259, but a token id must be an integer from 0 to 258"),
        ({"prompt": "a" * 201}, "has 201 tokens, but the model's context is 200"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": ["a"] * 65, "n": 2}, "128 answers"),
        ({"prompt": ["a"] * 129}, "a list of up to 128"),
        ({"n": 0}, "n is 0"),
        ({"max_tokens": 1.5}, "max_tokens is 1.5, but must be an integer of at least 0."),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"temperature": float("nan")}, "temperature is nan"),
        ({"top_p": "1"}, "top_p is '1'"),
        ({"seed": True}, "seed is True"),
        ({"stop": [""]}, "stop is ['']"),
        ({"stream_options": {"other": 1}}, "stream_options.other is not supported"),
        ({"logprobs": 21}, "logprobs is 21, but must be an integer from 0 to 20"),
        ({"logprobs": True}, "logprobs is True"),
        ({"presence_penalty": 2.5}, "presence_penalty is 2.5"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"logit_bias": {"a": 1}}, "logit_bias is {'a': 1}"),
        ({"logit_bias": {"259": 1}}, "logit_bias holds 259"),
        ({"stop_token_ids": [259]}, "stop_token_ids holds 259"),
        ({"min_tokens": 17}, "min_tokens is 17"),
        ({"best_of": 2}, "best_of is not supported"),
        ({"\ud800": 2}, "surrogate"),
        ({"regex": "a", "guided_json": {}}, "guided_json and regex both constrain"),
        ({"messages": []}, "messages is []"),
        ({"messages": ["a"]}, "messages[0] is 'a', but must be an object"),
        (said() | {"max_tokens": 0}, "max_tokens is 0"),
        (said() | {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (said() | {"reasoning_effort": "low"}, "reasoning_effort is not supported"),
        (said() | {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs cannot set 'messages'"),
        (said() | {"chat_template_kwargs": {"a": json.loads("[" * 200 + "]" * 200)}}, "nested at most 128 deep"),
        (said() | {"tools": [{"type": "function"}]}, "tools[0].function is missing"),
        (said() | {"tools": [{"type": "function", "function": {"name": 'a"'}}]}, "tools[0].function.name is 'a"),
        (said() | {"tools": [TOOL, TOOL]}, "two functions named 'f'"),
        (said() | {"tool_choice": "required"}, "not in tools"),
        (said() | {"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "g"}}}, "not in tools"),
        (said() | {"response_format": {"type": "json_schema"}}, "response_format.json_schema is missing"),
        (said(role="human"), "messages[0].role is 'human'"),
        (said(role="tool", tool_call_id="1"), "messages[0].tool_call_id must be the id of a tool call"),
        (said(tool_calls=[{"id": "1", "function": {"name": "f", "arguments": "{"}}]), "arguments is '{', but must"),
        (said(tool_calls=[{"id": "1", "function": {"name": "f", "arguments": ""}}]), "only the assistant"),
        (said(audio={"id": "1"}), "messages[0].audio is not supported"),
        (said(content=None), "messages[0].content is missing"),
        (said(content=[{"type": "image_url"}]), "messages[0].content[0].type is 'image_url'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.fast
def test_bad_input_is_a_400_that_names_the_cause(served, fields, cause, stream):
    path, base = ("/v1/chat/completions", {}) if "messages" in fields else ("/v1/completions", {"prompt": "a"})
    status, text = served.raw(path, json.dumps(base | fields | {"stream": stream}))
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"{", JSON, 400, "not JSON"),
        (b"\xff{}", JSON, 400, "not JSON"),
        (b"[" * 40_000, JSON, 400, "not JSON"),
        (b"[]", JSON, 400, "must be an object"),
        (b'{"prompt": "a"}', {"Content-Type": "text/plain"}, 400, "Content-Type"),
        (b'{"prompt": "a", "model": "other"}', JSON, 404, "this server has 'org/m'"),
        (b" " * 3_000_000, JSON, 413, "limit of 50000 bytes"),
        ([b" " * 30_000] * 2, JSON, 413, "limit of 50000 bytes"),
        (None, {}, 404, "There is no GET /v1/completions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_or_route_is_refused(served, body, headers, status, cause):
    found, text = served.raw("/v1/completions", body, headers)
    assert found == status
    assert cause in json.loads(text)["error"]["message"]


def test_headers_without_end_are_cut_off(served):
    with served.connection() as connection, pytest.raises(ConnectionError):
        connection.send(b"GET /health HTTP/1.1\r\nCookie: ")
        for _ in range(1000):
            connection.send(b"a" * 65536)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "text"]),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner),
    max_leaves=6,
)


@settings(max_examples=300)
@given(data=st.data(), value=VALUES, model=st.sampled_from([ChatBody, CompletionBody]))
def test_any_value_is_taken_or_refused_by_name(data, value, model):
    name = data.draw(st.sampled_from(list(model.model_fields)))
    try:
        model.from_json(json.dumps((said() if model is ChatBody else {"prompt": "a"}) | {name: value})).request()
    except ApiError as error:
        assert error.message.startswith(name)


def test_models_and_health(served, monkeypatch):
    assert [model.id for model in served.client.models.list()] == ["org/m"]
    assert served.client.models.retrieve("org/m").id == "org/m"
    assert served.raw("/health") == (200, '{"replicas": 1, "requests": 0}')
    monkeypatch.setattr(served.backend, "replicas", lambda: asyncio.sleep(0, result=0))
    assert served.raw("/health")[0] == 503


def test_metrics_count_the_queue_the_cache_and_the_tokens(endless):
    with serving(endless, max_running=1, max_queued=1, cache_tokens=500_000) as served:
        for _ in range(2):
            served.complete([9] * 40, max_tokens=5)
        served.raw("/v1/completions", "{}")
        expected = {
            "kvplug_prompt_tokens_total": {("0",): 80},
            "kvplug_cache_hit_tokens_total": {("0",): 32},
            "kvplug_generated_tokens_total": {("0",): 10},
            "kvplug_cache_capacity_tokens": {("0",): 500_000},
            "kvplug_cache_used_tokens": {("0",): 0},
            "kvplug_time_to_first_token_seconds_count": {(): 2},
            "kvplug_tokens_per_second_count": {(): 2},
            "kvplug_requests_total": {("200",): 2, ("400",): 1},
        }
        assert served.metrics().items() >= expected.items()
        with served.chat(stream=True):
            waiting = served.unread()
            eventually(lambda: served.metrics()["kvplug_requests_queued"] == {(): 1})
            busy = served.metrics()
            waiting.close()
        assert (busy["kvplug_requests_open"], busy["kvplug_sequences_running"]) == ({(): 2}, {("0",): 1})
        assert busy["kvplug_cache_used_tokens"]["0",] > 0
        eventually(lambda: served.metrics()["kvplug_requests_total"].get(("499",)) == 2)


def test_with_a_key_only_health_is_open():
    with serving(api_key="secret") as served:
        assert served.complete(max_tokens=1).choices
        assert served.raw("/health")[0] == served.raw("/metrics", headers={"Authorization": "bearer secret"})[0] == 200
        for header in ({}, *({"Authorization": key} for key in ("secret", "Basic secret", "Bearer", "Bearer sécret"))):
            for path, body in [("/v1/models", None), ("/metrics", None), ("/other", None), ("/v1/completions", "{}")]:
                assert served.raw(path, body, JSON | header)[0] == 401
        with pytest.raises(openai.AuthenticationError) as refused:
            connect(served.url, "secret2").models.list()
        assert refused.value.code == "invalid_api_key"
        assert "secret" not in refused.value.message


def test_a_full_queue_refuses_at_once_and_bad_input_disturbs_no_one(unending):
    expected = unending.complete(temperature=0, max_tokens=1).choices
    streams = [unending.chat(stream=True) for _ in range(SETTINGS.capacity)]
    with pytest.raises(openai.RateLimitError, match="queue is full: 3 requests") as refusal:
        unending.complete()
    assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")
    streams.pop().close()
    eventually(lambda: unending.requests() == 2)
    with pytest.raises(openai.BadRequestError):
        unending.complete([[1], [-1]], max_tokens=10**6)
    assert unending.sequences() == 2
    assert unending.complete(temperature=0, max_tokens=1).choices == expected
    for stream in streams:
        stream.close()
    eventually(lambda: not unending.sequences())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.fast
def test_a_client_that_leaves_cancels_its_request(unending, stream):
    with unending.connection() as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(said() | {"stream": stream, "n": 2}), JSON)
        eventually(unending.sequences)
    eventually(lambda: not unending.sequences() and not unending.requests())


def test_an_upload_that_stops_gives_up_its_place(served, monkeypatch):
    with served.connection() as connection:
        connection.request("POST", "/v1/completions", b"{", JSON | {"Content-Length": "9"})
        eventually(served.requests)
    eventually(lambda: not served.requests())
    monkeypatch.setattr(exchange, "UPLOAD_SECONDS", 0.01)
    assert served.raw("/v1/completions", b"{", JSON | {"Content-Length": "9"})[0] == 408


def test_a_request_that_no_replica_takes_does_not_wait_for_ever(endless):
    with serving(endless, max_running=1, max_queued=1, queue_seconds=1) as served, served.chat(stream=True):
        with pytest.raises(openai.InternalServerError, match="No replica took"):
            served.complete(stream=True)
        assert served.sequences() == 1


def test_nor_does_one_that_the_scheduler_has_no_room_for(endless, monkeypatch):
    monkeypatch.setattr(Scheduler, "schedule", lambda _: time.sleep(0.01) or {})
    with serving(endless, queue_seconds=1) as served:
        with pytest.raises(openai.InternalServerError, match="No replica took"):
            served.complete(stream=True)
        assert not served.sequences()


def test_a_request_that_fails_while_running_ends_alone(unending, monkeypatch):
    def sample(self, *_):
        if self.params.seed == 13:
            raise kvplug.KvplugError("Unlucky.")
        return 70

    monkeypatch.setattr(Sampler, "sample", sample)
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(unending.complete, max_tokens=200)
        with pytest.raises(openai.InternalServerError, match="Unlucky"):
            unending.complete(seed=13)
        with pytest.raises(openai.APIError, match="Unlucky"):
            list(unending.complete(seed=13, stream=True))
        assert other.result().usage.completion_tokens == 200


def test_shutting_down_ends_streams_with_an_error(endless):
    with serving(endless) as served, pytest.raises(openai.APIError, match="shutting down"):
        for _ in served.chat(stream=True):
            served.server.handle_exit(signal.SIGINT, None)


def test_a_replica_that_the_same_signal_stopped_is_reported_as_the_shutdown():
    async def generate(request):
        yield []
        served.server.handle_exit(signal.SIGINT, None)
        raise ApiError(503, "The replica stopped.", code="replica_lost")

    with serving(MODEL) as served, pytest.raises(openai.APIError, match="shutting down"):
        served.backend.generate = generate
        served.chat()


def test_a_cache_that_is_too_small_is_explained_in_the_apis_own_terms():
    engine = AsyncEngine(*load_engine(MODEL, threads=1, cache_tokens=16), 100)
    with pytest.raises(ApiError, match=r"prompt needs a cache of 100 tokens, but .* at most 16\. Lower max_tokens"):
        asyncio.run(anext(engine.generate(CompletionRequest([[5]], {}))))


def test_an_error_keeps_its_fields_on_the_way_from_a_replica():
    error = ApiError(503, "Stopped.", code="replica_lost")
    assert pickle.loads(pickle.dumps(error)) == error


@pytest.mark.parametrize("leaves", [False, True])
def test_others_run_while_a_request_is_tokenized_and_it_may_be_cancelled_meanwhile(endless, monkeypatch, leaves):
    engine = AsyncEngine(*load_engine(endless, threads=1), 1_000_000)
    encode = InputProcessor.encode
    began, may_return = threading.Event(), threading.Event()

    def slow_encode(*arguments):
        began.set()
        may_return.wait(240)
        return encode(*arguments)

    async def run():
        other = engine.generate(CompletionRequest(["a"], {"chat": False}))
        await anext(other)
        monkeypatch.setattr(InputProcessor, "encode", slow_encode)
        stream = engine.generate(CompletionRequest(["b"], {} if leaves else {"max_new_tokens": 1}))
        accepted = asyncio.ensure_future(anext(stream))
        while not began.is_set():
            await anext(other)
        await anext(other)
        if leaves:
            accepted.cancel()
        may_return.set()
        if not leaves:
            await accepted
            assert [chunk.finish_reason async for chunks in stream for chunk in chunks] == ["length"]
        await other.aclose()
        await asyncio.wrap_future(engine._stepping)

    asyncio.run(asyncio.wait_for(run(), 240))
    assert not engine._owners
