"""`kvplug serve` as a user runs it. The tests with two replicas share one Ray, and the last of them stops it."""

import http.client
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from urllib.parse import urlsplit

import openai
import psutil
import pytest

import kvplug
from kvplug_serve.replica import fingerprint, load_replica
from kvplug_serve.settings import Settings
from support.servers import GUARD_SECONDS, HELLO, connect, eventually, model_with, samples

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]
SERVE = ["-m", "kvplug_cli", "serve", "--port", 0, "--name", "m", "--json"]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def launched(*arguments):
    # Not under tmp_path, which is too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, tempfile.TemporaryFile("w+") as errors:
        command, environment = [sys.executable, *map(str, arguments)], os.environ | {"RAY_TMPDIR": folder}
        process = psutil.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors, start_new_session=True)
        process.errors = lambda: (errors.seek(0), errors.read())[1]
        try:
            yield process
        finally:
            print(process.errors()[-10_000:])
            for left in [*process.children(recursive=True), process] if is_alive(process) else []:
                with suppress(psutil.NoSuchProcess):
                    left.kill()


def announcement(process):
    text = bytearray()
    os.set_blocking(process.stdout.fileno(), False)
    eventually(lambda: text.extend(process.stdout.read() or b"") or text.endswith(b"}\n") or not is_alive(process))
    return json.loads(text + (process.stdout.read() or b""))


class Served:
    def __init__(self, process, url):
        self.process, self.address, self.client = process, urlsplit(url).netloc, connect(url)

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def get(self, path):
        with closing(http.client.HTTPConnection(self.address, timeout=GUARD_SECONDS)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()

    def health(self):
        return json.loads(self.get("/health"))

    def family(self):
        return [process for process in (self.process, *self.process.children(recursive=True)) if is_alive(process)]

    def replicas(self):
        return [process for process in self.family() if "".join(process.cmdline()).startswith("ray::ServeReplica")]


@pytest.fixture(scope="module")
def served(endless):
    options = ["--replicas", 2, "--threads", 1, "--max-running", 3, "--max-queued", 1, "--queue-seconds", GUARD_SECONDS]
    with launched(*SERVE, endless, *options, "--cache-tokens", 900_000) as process:
        yield Served(process, announcement(process)["base_url"])


@pytest.fixture
def idle(served):
    eventually(lambda: served.health() == {"replicas": 2, "requests": 0})
    return served


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_one_replica_is_one_process_that_never_imports_ray(endless, number, monkeypatch):
    monkeypatch.setenv("KVPLUG_API_KEY", "open-sesame")
    with launched("-X", "importtime", *SERVE, endless, "--threads", 1) as process:
        client = connect(announcement(process)["base_url"], "open-sesame")
        assert client.completions.create(model="m", prompt="a", max_tokens=3).usage.completion_tokens == 3
        assert not process.children()
        process.send_signal(number)
        assert process.wait(GUARD_SECONDS) == (-number if number == signal.SIGKILL else 0)
        imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in process.errors().splitlines()}
        assert "fastapi" in imported
        assert not imported & {"ray", "torch", "transformers"}
        assert "open-sesame" not in process.errors()


ORPHANING = """
import subprocess, sys, time
from kvplug_serve.ray.reaper import reaped

with reaped():
    starter = "import subprocess as s; print(s.Popen(['sleep', '1000'], start_new_session=True, stdout=s.DEVNULL).pid)"
    print('{"pid": %d}' % int(subprocess.check_output([sys.executable, "-c", starter])), flush=True)
    time.sleep(1000)
"""


def test_after_sigkill_even_an_orphan_in_another_session_is_reaped():
    with launched("-c", ORPHANING) as process:
        family = [psutil.Process(announcement(process)["pid"]), *process.children()]
        assert all(map(is_alive, family))
        process.kill()
        eventually(lambda: not any(map(is_alive, family)))


@pytest.mark.parametrize("file", ["kvplug.json", "chat_template.jinja"])
def test_a_replica_refuses_a_folder_that_has_changed_since_the_server_started(tmp_path, file):
    settings = Settings(str(model_with(tmp_path / "m")), "m", threads=1)
    expected = fingerprint(settings)
    load_replica(settings, 1, expected)
    path = tmp_path / "m" / file
    path.write_text(path.read_text().replace("{", '{"checksums": {"model.onnx.data": "other"},', 1))
    with pytest.raises(kvplug.KvplugError, match="is not the model that the server was started with"):
        load_replica(settings, 1, expected)


def test_openais_client_gets_the_runtimes_answers(idle, endless):
    llm, options = kvplug.LLM(endless, threads=1), {"max_new_tokens": 8, "temperature": 1, "seed": 1, "samples": 2}
    said = [answer.text for answer in llm.generate([HELLO], **options)]
    assert [choice.message.content for choice in idle.chat(max_tokens=8, seed=1, n=2).choices] == said
    assert "".join(event.choices[0].delta.content for event in idle.chat(max_tokens=8, seed=1, stream=True)) == said[0]
    texts = [answer.text for answer in llm.generate("Hello", chat=False, **options)]
    assert [choice.text for choice in idle.complete(max_tokens=8, seed=1, n=2).choices] == texts
    assert "".join(event.choices[0].text for event in idle.complete(max_tokens=8, seed=1, stream=True)) == texts[0]


def test_metrics_have_each_replica(idle):
    def generated():
        return samples(idle.get("/metrics"))["kvplug_generated_tokens_total"]

    before = generated()
    idle.complete(max_tokens=7)
    assert sorted(count - before[replica] for replica, count in generated().items()) == [0, 7]


def test_bad_requests_are_refused_and_disturb_no_other(idle, endless):
    with idle.chat(temperature=0, stream=True) as stream:
        for prompt, options, cause in [
            ([259], {}, "from 0 to 258"),
            ("", {}, "prompt is empty"),
            ("a", {"top_p": 2}, "top_p is 2"),
            ("a", {"max_tokens": 10**6}, "needs a cache of 1000000 tokens"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                idle.complete(prompt, stream=True, **options)
        (alone,) = kvplug.LLM(endless, threads=1).generate([HELLO], max_new_tokens=200)
        text = ""
        while len(text) < len(alone.text):
            text += next(stream).choices[0].delta.content
    # The last character may have been cut short.
    assert text.startswith(alone.text[:-1])


def test_every_socket_is_on_loopback_and_nothing_reports_usage(idle):
    sockets = [one for process in idle.family() for one in process.net_connections()]
    ends = {end.ip.removeprefix("::ffff:") for one in sockets for end in (one.laddr, one.raddr) if end}
    assert sum(one.status == "LISTEN" for one in sockets) > 5
    assert all(ipaddress.ip_address(end).is_loopback for end in ends)
    assert not [process for process in idle.family() if "dashboard" in "".join(process.cmdline()[:3]).lower()]


def test_conversations_return_to_the_replica_that_has_them(idle):
    """At random, all twelve would once in 4,096 times. In turn, none would."""

    def cached(topic, *more):
        usage = idle.chat([{"role": "user", "content": topic * 40}, *more], max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens

    topics = "abcdefghijkl"
    assert [cached(topic) for topic in topics] == [0] * 12
    assert [cached(topic, {"role": "assistant", "content": "Yes."}, *HELLO) for topic in topics[::-1]] == [32] * 12


def test_a_hot_prefix_spills_over_before_its_replica_is_full(idle):
    hot = [{"role": "user", "content": "hot" * 40}]
    with idle.chat(hot, stream=True) as first, idle.chat(hot, stream=True) as second:
        for stream in (first, second):
            list(islice(stream, 2))
        assert idle.chat(hot, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0


def test_the_queues_bound_holds_and_leaving_frees_the_replicas(idle):
    """Six endless answers run and one waits. It starts only if a client's leaving reaches the replica."""
    running, refused = [], 0
    with ThreadPoolExecutor(10) as pool:
        futures = as_completed([pool.submit(idle.chat, stream=True) for _ in range(10)])
        for future in islice(futures, 9):
            if isinstance(future.exception(), openai.RateLimitError):
                refused += 1
            else:
                running.append(future.result())
        assert (len(running), refused, idle.health()["requests"]) == (6, 3, 7)
        running.pop().close()
        running.append(next(futures).result())
    for stream in running:
        stream.close()


def test_when_a_replica_is_killed_each_request_goes_on_or_gets_a_clear_error(idle):
    streams = [idle.chat(stream=True) for _ in range(4)]  # more than one replica takes
    errors = []

    def read(stream):
        try:
            for _ in stream:
                if errors:
                    return stream.close()
        except openai.APIError as error:
            errors.append(error)

    victim, survivor = idle.replicas()
    victim.kill()
    with ThreadPoolExecutor(7) as pool:
        readers = [pool.submit(read, stream) for stream in streams]
        later = [pool.submit(idle.chat, max_tokens=5) for _ in range(3)]
        assert [future.result().usage.completion_tokens for future in later] == [5] * 3
        for reader in readers:
            reader.result(GUARD_SECONDS)
    assert {error.code for error in errors} == {"replica_lost"}
    assert len(errors) < 4
    assert is_alive(survivor)


def test_a_lost_replica_is_replaced(idle):
    eventually(lambda: len(idle.replicas()) == 2)


def test_ctrl_c_ends_the_requests_and_leaves_no_process(idle):
    stream, family = idle.chat(stream=True), idle.family()
    os.killpg(idle.process.pid, signal.SIGINT)  # as a terminal does
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
    assert idle.process.wait(GUARD_SECONDS) == 0
    eventually(lambda: not any(map(is_alive, family)))
    assert "Traceback" not in idle.process.errors()


@pytest.mark.exhaustive
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
@pytest.mark.parametrize("stage", ["gcs_server", "ServeController", "ready"])
def test_a_signal_at_any_stage_leaves_no_process(endless, stage, number):
    def session():
        found = []
        for other in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                found += [" ".join(other.cmdline())] * (os.getsid(other.pid) == process.pid and is_alive(other))
        return found

    with launched(*SERVE, endless, "--threads", 1, "--replicas", 2) as process:
        if stage == "ready":
            announcement(process)
        else:
            eventually(lambda: any(stage in command for command in session()))
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait(GUARD_SECONDS) == (-number if number == signal.SIGKILL else 0)
        eventually(lambda: not session())
        assert "Traceback" not in process.errors()


@pytest.mark.exhaustive
def test_what_only_a_replica_or_ray_can_find_is_a_plain_error(endless, tmp_path, monkeypatch):
    broken = shutil.copytree(endless, tmp_path / "broken")
    (broken / "model.onnx").write_bytes(b"broken")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for arguments, cause in [([broken], "model.onnx"), ([endless, "--backend", "cuda"], "Each replica takes a GPU")]:
        with launched(*SERVE, *arguments, "--replicas", 2) as process:
            assert cause in announcement(process)["error"]
            assert process.wait(GUARD_SECONDS) == 1
            assert len(process.errors().splitlines()) == 1


@pytest.mark.exhaustive
def test_a_replica_that_restarts_after_an_export_does_not_serve_the_new_model(tmp_path):
    folder = model_with(tmp_path / "m")
    with launched(*SERVE, folder, "--threads", 1, "--replicas", 2) as process:
        served = Served(process, announcement(process)["base_url"])
        expected = served.chat(temperature=0, max_tokens=9).choices
        shutil.rmtree(folder)
        model_with(folder, "Other {{ messages[0].content }}")
        served.replicas()[0].kill()
        logs = Path(process.environ()["RAY_TMPDIR"], "ray/session_latest/logs/serve")
        eventually(lambda: any("is not the model that" in log.read_text() for log in logs.glob("controller*")))
        assert served.health()["replicas"] == 1
        assert served.chat(temperature=0, max_tokens=9).choices == expected


ON_A_CLUSTER = """
import sys, time
from kvplug_serve.ray.local import local_ray
from kvplug_serve.settings import Settings

with local_ray(Settings(sys.argv[1], "m", threads=1)):
    from ray import serve
    from kvplug_cli.serving.deployments import application

    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[2])})
    arguments = {"model": sys.argv[1], "name": "m", "threads": 1, "max_running": 1, "max_queued": 0}
    serve.run(application(arguments), route_prefix="/llm")
    print("{}", flush=True)
    time.sleep(1000)
"""


@pytest.mark.exhaustive
def test_the_application_runs_behind_serves_own_proxy(endless):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with launched("-c", ON_A_CLUSTER, endless, port) as process:
        announcement(process)
        served = Served(process, f"http://127.0.0.1:{port}/llm/v1")

        def health():
            return served.client.get(f"http://127.0.0.1:{port}/llm/health", cast_to=object)

        with served.chat(stream=True) as stream, pytest.raises(openai.RateLimitError):
            assert len(list(islice(stream, 5))) == 5
            served.chat()
        eventually(lambda: health() == {"replicas": 1, "requests": 0})
        assert served.chat(max_tokens=4).usage.completion_tokens == 4
