"""OpenAI's client and lm-evaluation-harness, against SmolLM2 with its real weights."""

import json
import shutil
from importlib import import_module
from typing import Literal

import pydantic
import pytest

import kvplug
from kvplug_export import export
from support.pages import ROOT, blocks
from support.schemas import check_schemas_in_one_batch
from support.servers import serving

pytestmark = [pytest.mark.slow, pytest.mark.exhaustive]

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    {"question": "What colour is the sky?", "choices": ["blue", "green with red spots", "très noir 😀"]},
    {"question": "What is 12 + 30?", "choices": ["42", "1230", "forty-one"]},
    {"question": "Which city is the capital of France?", "choices": ["Paris", "Oslo", "Lima, in Peru"]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol")
    export(SMOL, folder)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def served(folder):
    with serving(folder) as served:
        yield served


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_is_used(served, stream):
    parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

    def reply(**more):
        options = {"tools": tools, "temperature": 0, "max_tokens": 60, **more}
        if not stream:
            return served.chat(messages, **options).choices[0]
        with served.client.chat.completions.stream(model="org/m", messages=messages, **options) as events:
            return events.get_final_completion().choices[0]

    choice = reply(tool_choice="required")
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "It is snowing in Oslo."}]
    assert "snow" in reply().message.content


class City(pydantic.BaseModel):
    name: str
    country: str
    continent: Literal["Africa", "Asia", "Europe"]


def test_an_answer_is_parsed_into_a_model(served):
    messages = [{"role": "user", "content": "Describe the capital of France in JSON."}]
    reply = served.client.chat.completions.parse(model="org/m", messages=messages, response_format=City, temperature=0)
    assert reply.choices[0].message.parsed == City(name="Paris", country="France", continent="Europe")


def test_the_manuals_structured_output_and_tools(served, capsys):
    names = {"client": served.client}
    for snippet in blocks(ROOT / "docs/serve.md", "python")[1:]:
        exec(snippet.replace('"smol"', '"org/m"'), names)
    city, answer = capsys.readouterr().out.split("\n", 1)
    assert city.startswith("name=")
    assert "snow" in answer


def test_samples_follow_their_schemas_with_a_real_vocabulary(folder):
    check_schemas_in_one_batch(kvplug.LLM(folder), samples=200)


def test_lm_evaluation_harness_gets_transformers_log_likelihoods(served, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    lm_eval = pytest.importorskip("lm_eval", reason="lm-eval[api] is not installed")
    (path := tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(path)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }

    def scores(model, arguments):
        manager = import_module("lm_eval.tasks").TaskManager(include_defaults=False)  # its own take long to index
        options = {"batch_size": 4, "device": "cpu", "task_manager": manager}
        results = lm_eval.simple_evaluate(model, arguments, [dict(task)], **options)
        return [response[0] for sample in results["samples"]["questions"] for (response,) in sample["resps"]]

    ours = scores("local-completions", f"model=org/m,tokenizer={SMOL},base_url={served.url}/completions")
    assert len(ours) == 9
    assert ours == pytest.approx(scores("hf", f"pretrained={SMOL},dtype=float32"), abs=1e-3)
