"""The commands that take a model, with `--backend cuda`."""

import pytest

from support import commands
from support.cuda_provider import cuda_provider


def run(*arguments, status=0):
    result = commands.run(*arguments)
    assert result.exit_code == status, result.output
    return result.stdout if "--json" in arguments else result.output


def test_generate_and_compare_on_the_cuda_provider(llama, monkeypatch):
    (expected,) = commands.run_json("generate", llama, "Hi", "-n", 5)
    with cuda_provider(monkeypatch):
        (answer,) = commands.run_json("generate", llama, "Hi", "-n", 5, "--backend", "cuda")
        for result in (answer, expected):
            result["stats"] = {name: value for name, value in result["stats"].items() if "second" not in name}
        assert answer == expected
        report = commands.run_json("compare", llama, "--backend", "cuda")
    assert (list(report["backends"]), len(report["checks"])) == (["cuda"], 6)


@pytest.mark.parametrize("arguments", ["generate {} Hi", "compare {}", "bench {}"])
def test_cuda_where_there_is_none_is_an_error(llama, monkeypatch, arguments):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    arguments = [argument.format(llama) for argument in arguments.split()]
    assert "no CUDA provider" in run(*arguments, "--backend", "cuda", status=1)
