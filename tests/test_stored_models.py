"""What users stored opens in every later release. Never export the folders in stored/ again."""

from pathlib import Path

import kvplug
from kvplug_cli.compared import open_backends
from kvplug_cli.comparison import compare_with_source

FORMAT_1 = Path(__file__).parent / "stored/format1"  # a small random Llama
FORMAT_2 = FORMAT_1.with_name("format2")  # a small random DeepSeek-V3, with experts


def test_format_1_gives_its_sources_logits_and_tokens():
    logits, attributes = compare_with_source(file := FORMAT_1 / "model.onnx", open_backends(file, ["cpu"])[0])
    assert logits.largest_error < 1e-5
    assert not attributes.different
    (answer,) = kvplug.LLM(FORMAT_1).generate("Hello", max_new_tokens=8)
    assert answer.tokens == [38, 170, 63, 38, 27, 38, 206, 27]


def test_format_2_gives_its_sources_logits_and_tokens():
    logits, attributes = compare_with_source(file := FORMAT_2 / "model.onnx", open_backends(file, ["cpu"])[0])
    assert logits.largest_error < 1e-5
    assert not attributes.different
    (answer,) = kvplug.LLM(FORMAT_2).generate([[5, 6, 7]], max_new_tokens=4, stop_tokens=[])
    assert answer.tokens == [34, 34, 217, 217]
