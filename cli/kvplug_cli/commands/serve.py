import os
import sys
from typing import Annotated

import typer

from kvplug.errors import require
from kvplug_cli import answering
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, Draft, DraftTokens, JsonFlag
from kvplug_cli.text import print_result
from kvplug_serve.settings import API_KEY_VARIABLE, Settings


def serve(
    model: answering.Model,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback it needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    name: Annotated[str | None, typer.Option(help="What requests call the model. Default: MODEL.")] = None,
    replicas: Annotated[int, typer.Option(min=1, help="Copies of the model. cuda and trt take a GPU each.")] = 1,
    backend: answering.Backend = BackendName.cpu,
    threads: Annotated[int | None, typer.Option(help="For each cpu replica. Default: they share the cores.")] = None,
    cache_tokens: Annotated[
        int | None, typer.Option(min=1, help="Each replica's cache. Default: they share up to half of memory.")
    ] = None,
    draft: Draft = None,
    draft_tokens: DraftTokens = Settings.draft_tokens,
    snapshot_mib: Annotated[
        int, typer.Option(min=0, help="Each replica's memory for the prefixes of recurrent layers.")
    ] = Settings.snapshot_mib,
    max_running: Annotated[int, typer.Option(min=1, help="Requests in one replica at once.")] = Settings.max_running,
    max_queued: Annotated[int, typer.Option(min=0, help="Requests that may wait besides.")] = Settings.max_queued,
    queue_seconds: Annotated[float, typer.Option(min=1, help="The longest that one waits.")] = Settings.queue_seconds,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = Settings.max_body_bytes,
    stall_seconds: Annotated[
        float, typer.Option(help="How long a client may keep a stream waiting.")
    ] = Settings.stall_seconds,
    api_key: Annotated[
        str | None, typer.Option(help=f"The key that clients must send. Default: ${API_KEY_VARIABLE}.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a key.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer OpenAI's completions and chat routes, until Ctrl-C."""
    for module in ("uvicorn", "fastapi", "prometheus_client", "psutil"):
        require(module, "Serving", extra="serve")
    from kvplug_serve import connections, guard, server

    from_environment = os.environ.pop(API_KEY_VARIABLE, None)  # so that no child process inherits it
    key = from_environment if api_key is None else api_key
    guard.check_api_key(key)
    with connections.listen(host, port, beyond_loopback=key is not None or allow_unauthenticated) as listener:
        settings = Settings(
            model=str(model_folder(model).absolute()),
            name=name or model,
            replicas=replicas,
            backend=backend.value,
            threads=server.shared_cores(replicas) if threads is None and backend == BackendName.cpu else threads,
            cache_tokens=cache_tokens,
            draft=answering.draft_source(draft),
            draft_tokens=draft_tokens,
            snapshot_mib=snapshot_mib,
            max_running=max_running,
            max_queued=max_queued,
            queue_seconds=queue_seconds,
            stall_seconds=stall_seconds,
            max_body_bytes=max_body_bytes,
        )
        settings.cache_size(neighbours=replicas)  # refuses a bad size before Ray is started
        if sys.stderr.isatty():
            print("Loading the model." if replicas == 1 else "Starting Ray, and loading the model.", file=sys.stderr)
        server.run(settings, listener, key, lambda: _announce(settings, connections.base_url(listener), as_json))


def _announce(settings: Settings, url: str, as_json: bool) -> None:
    fields = {"base_url": url, "model": settings.name, "replicas": settings.replicas}
    print_result(fields, [f"Serving {settings.name} at {url}. Ctrl-C stops it."], as_json)
    sys.stdout.flush()
