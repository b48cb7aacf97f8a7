"""The server's benchmark runs, and refuses to time a stream that is not whole."""

import pytest

from kvplug import KvplugError
from kvplug_bench.server import benchmark_server, stream_over_http
from support.servers import MODEL, serving


@pytest.mark.exhaustive
def test_it_times_both_sides_and_the_start():
    report = benchmark_server(MODEL, tokens=4, rounds=1, starts=1)
    assert report["start_seconds"] > 0
    assert {streams: list(times) for streams, times in report["streams"].items()} == {
        streams: ["runtime", "server", "added"] for streams in (1, 16)
    }


def test_only_whole_streams_are_timed():
    with serving() as served:
        stream_over_http(served.listener.getsockname(), streams=2, tokens=4)
        with pytest.raises(KvplugError, match="did not have 300 tokens"):
            stream_over_http(served.listener.getsockname(), streams=1, tokens=300)
