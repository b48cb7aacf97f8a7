"""The manual's commands and snippets run, with a tiny model in the place of each real one, and its links hold."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import typer

from kvplug.cuda.memory import uploaded
from kvplug_cli.main import app
from kvplug_cli.model_bench.__main__ import app as model_bench
from support.commands import run
from support.cuda_provider import cuda_provider
from support.decoders import Decoder, save, write_tokenizer
from support.pages import PAGES, ROOT, blocks, prose

HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2")
# These take minutes, or never end. Their own tests run them at small sizes, and here their flags are checked.
LONG_COMMANDS = ("bench", "precompile", "selftest", "serve")
# These build, install or test something, and use no flag of ours.
OTHER_PROGRAMS = ("make", "pip", "tar", "cmake", "export", "pytest", "lm_eval", "-m onnxruntime_genai.models.builder")
LINK = re.compile(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)")


def having(language, but=()):
    pages = [page for page in PAGES if blocks(page, language) and page.name not in but]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def workplace(llama, tmp_path, monkeypatch):
    """The files that the pages speak of."""
    monkeypatch.chdir(tmp_path)
    for name in ("smol", "large"):
        shutil.copytree(llama, name)
    write_tokenizer(save(Decoder().model(), Path("their")).parent)
    for name in ("llama", "genai-smol"):
        Path(name).mkdir()
    for name in ("letters.txt", "typical.txt"):
        Path(name).write_text("Dear reader, the sky is blue, and the sky is wide.\n" * 12)
    (prompts,) = blocks(ROOT / "docs/generate.md", "json")
    Path("prompts.jsonl").write_text(re.sub(r"\d{3,}", "7", prompts))


def parse(application, words):
    command = typer.main.get_command(application)
    if hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    command.make_context("kvplug", list(words))


def carry_out(words):
    match words:
        case [first, *rest] if "=" in first or first in ("compute-sanitizer", "python", ".venv/bin/python"):
            carry_out(rest)
        case ["kvplug" | "tools/on_gpu.py", *rest] if rest[0] in LONG_COMMANDS:
            parse(app, rest)
        case ["kvplug", *rest]:
            result = run(*rest, typed="Hello\n")
            assert result.exit_code == 0, f"{shlex.join(words)}\n{result.output}"
        case ["polygraphy", *_]:
            subprocess.run(words, check=True)
        case ["-m", "kvplug_cli.model_bench", *rest]:
            parse(model_bench, rest)
        case _:
            assert " ".join(words).startswith(OTHER_PROGRAMS), f"No test knows how to run: {shlex.join(words)}"


@having("sh")
def test_commands(page, workplace, with_tensorrt, llama_source):
    script = "".join(blocks(page, "sh")).replace("\\\n", "")
    if page.name == "compare.md":
        script = f"kvplug build smol\n{script}"
    for words in filter(None, (shlex.split(line, comments=True) for line in script.splitlines())):
        carry_out([str(llama_source) if word in HUB_MODELS else word for word in words])


@having("python", but=("cuda.md", "onnxruntime-cuda.md", "serve.md"))  # serve.md's is in serving/test_replicas.py
def test_snippets(page, workplace, with_tensorrt):
    for snippet in blocks(page, "python"):
        exec(snippet, {"__name__": "snippet"})


def test_the_snippet_for_the_cuda_provider(workplace, cuda, monkeypatch):
    (snippet,) = blocks(ROOT / "docs/onnxruntime-cuda.md", "python")
    with cuda_provider(monkeypatch):
        exec(snippet, names := {})
        assert names["session"].get_providers()[0] == "CUDAExecutionProvider"


def test_the_snippet_for_direct_calls(cuda, monkeypatch):
    import torch

    row, cache = np.arange(64, dtype=np.float16).reshape(1, 1, 64), np.zeros((1, 16, 1, 64), np.float16)
    arrays = {"key": row, "value": row, "query": row, "key_cache": cache, "value_cache": cache}
    indices = {"slot_mapping": [0], "block_table": [[0]], "seq_lens": [1], "cu_seqlens_q": [0, 1]}
    arrays |= {name: np.array(values, np.int32) for name, values in indices.items()}
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))
    monkeypatch.setattr(torch, "empty_like", lambda _: uploaded(0 * row))
    (snippet,) = blocks(ROOT / "docs/cuda.md", "python")
    exec(snippet, names := {name: uploaded(array) for name, array in arrays.items()})
    np.testing.assert_array_equal(names["output"].download(), row)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.fast
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(prose(page)):
        assert (target := page.parent / path if path else page).exists()
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.fast
def test_the_readme_lists_every_page():
    assert {ROOT / path for path, _ in LINK.findall(prose(PAGES[0]))} >= set(PAGES[1:])
