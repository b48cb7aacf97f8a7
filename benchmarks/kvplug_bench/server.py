"""What the HTTP server adds to the runtime's time for a token, and how long it takes to start.

    python -m kvplug_bench.server MODEL

Both sides generate the same greedy tokens with one thread. On a tiny model, the model hides none of the server's work.
"""

import argparse
import json
import os
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import kvplug
from kvplug.errors import KvplugError
from kvplug_bench.clocks import host_clock
from kvplug_bench.harness import Implementation, Result, measure

STREAMS = (1, 16)
PROMPT = [5, 6, 7, 8]
CACHE_TOKENS = 16384
Address = tuple[str, int]


@contextmanager
def started(model: Path) -> Iterator[Address]:
    """Run `kvplug serve` with one replica, until the block ends."""
    flags = ["--port", "0", "--threads", "1", "--cache-tokens", str(CACHE_TOKENS), "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "KVPLUG_API_KEY"}
    command = [sys.executable, "-m", "kvplug_cli", "serve", str(model), *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            text = ""
            while process.stdout and not text.endswith("}\n") and (line := process.stdout.readline()):
                text += line
            if "base_url" not in text:
                raise KvplugError(f"The server did not start. {text}")
            url = urlsplit(json.loads(text)["base_url"])
            yield str(url.hostname), int(url.port or 0)
        finally:
            process.terminate()


def stream_over_http(address: Address, streams: int, tokens: int) -> None:
    """Read that many streams at once to their ends. The events are not parsed, so that the client costs little."""
    fields = {"prompt": PROMPT, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    headers = (
        f"Host: {address[0]}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    )
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for _ in range(streams):
            connection = stack.enter_context(socket.create_connection(address))
            connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))
        while selector.get_map():
            for key, _ in selector.select():
                connection, received = key.data
                if data := connection.recv(1 << 16):
                    received += data
                    continue
                selector.unregister(connection)
                if f'"completion_tokens": {tokens},'.encode() not in received:
                    raise KvplugError(f"A stream did not have {tokens} tokens. It ended: {bytes(received[-400:])!r}")


def stream_directly(llm: kvplug.LLM, streams: int, tokens: int) -> None:
    for _ in llm.stream([PROMPT] * streams, max_new_tokens=tokens, ignore_eos=True):
        pass


def start_seconds(model: Path) -> float:
    """Time the command from its launch to its first token."""
    start = time.perf_counter()
    with started(model) as address:
        stream_over_http(address, streams=1, tokens=1)
        return time.perf_counter() - start


def benchmark_server(model: Path, tokens: int, rounds: int, starts: int) -> Result:
    """Return the median time to start, and for each number of streams the milliseconds for a token."""
    report: Result = {"start_seconds": statistics.median(start_seconds(model) for _ in range(starts)), "streams": {}}
    llm = kvplug.LLM(model, threads=1, cache_tokens=CACHE_TOKENS)
    with started(model) as address:
        for streams in STREAMS:
            runs = {
                "runtime": partial(stream_directly, llm, streams, tokens),
                "server": partial(stream_over_http, address, streams, tokens),
            }
            sides = {name: Implementation(run, steps=streams * tokens) for name, run in runs.items()}
            measure(sides, 1, host_clock)  # a warm-up
            times = measure(sides, rounds, host_clock, alternate=True).medians(1e3)
            report["streams"][streams] = times | {"added": times["server"] - times["runtime"]}
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="A model folder.")
    parser.add_argument("--tokens", type=int, default=190, help="Tokens in each stream.")
    parser.add_argument("--rounds", type=int, default=9, help="Timed runs of each side.")
    parser.add_argument("--starts", type=int, default=3, help="Timed starts of the server.")
    try:
        report = benchmark_server(**vars(parser.parse_args()))
    except KvplugError as error:
        sys.exit(str(error))
    print(f"From launch to the first token: {report['start_seconds']:.2f} s")
    for streams, times in report["streams"].items():
        print(f"{streams} at once, ms a token: " + ", ".join(f"{name} {value:.3f}" for name, value in times.items()))


if __name__ == "__main__":
    main()
