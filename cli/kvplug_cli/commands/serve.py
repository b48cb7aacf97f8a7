import sys
from typing import Annotated

import typer

from kvplug.errors import require
from kvplug_cli import answering
from kvplug_cli.models import model_folder
from kvplug_cli.options import BackendName, Draft, DraftTokens, JsonFlag
from kvplug_cli.text import print_result
from kvplug_serve.settings import Settings


def serve(
    model: answering.Model,
    host: Annotated[str, typer.Option(help="The address to listen on. There is no authentication.")] = "127.0.0.1",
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
    max_running: Annotated[int, typer.Option(min=1, help="Requests in one replica at once.")] = Settings.max_running,
    max_queued: Annotated[int, typer.Option(min=0, help="Requests that may wait besides.")] = Settings.max_queued,
    queue_seconds: Annotated[float, typer.Option(min=1, help="The longest that one waits.")] = Settings.queue_seconds,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="The largest request.")] = Settings.max_body_bytes,
    as_json: JsonFlag = False,
) -> None:
    """Answer OpenAI's completions and chat routes, until Ctrl-C."""
    for module in ("uvicorn", "starlette", "psutil"):
        require(module, "Serving", extra="serve")
    from kvplug_serve import server

    with server.listen(host, port) as listener:
        settings = Settings(
            model=str(model_folder(model).absolute()),
            name=name or model,
            replicas=replicas,
            backend=backend.value,
            threads=server.shared_cores(replicas) if threads is None and backend == BackendName.cpu else threads,
            cache_tokens=cache_tokens,
            draft=answering.draft_source(draft),
            draft_tokens=draft_tokens,
            max_running=max_running,
            max_queued=max_queued,
            queue_seconds=queue_seconds,
            max_body_bytes=max_body_bytes,
        )
        settings.cache_size(neighbours=replicas)  # refuses a bad size before Ray is started
        if sys.stderr.isatty():
            print("Starting Ray, and loading the model.", file=sys.stderr)
        server.run(settings, listener, lambda: _announce(settings, server.base_url(listener), as_json))


def _announce(settings: Settings, url: str, as_json: bool) -> None:
    fields = {"base_url": url, "model": settings.name, "replicas": settings.replicas}
    print_result(fields, [f"Serving {settings.name} at {url}. Ctrl-C stops it."], as_json)
    sys.stdout.flush()
