"""The reader of tokenizers, chat templates and stop tokens that `export` and `rewrite` share."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest
import transformers
from huggingface_hub import constants
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from kvplug import KvplugError
from kvplug_export.hf.tokenizer import read_text_files
from kvplug_export.io.sidecars import Sidecars
from support.vocabularies import CONTROLS, TURNS, assembled, byte_level, numbered

SIZE = byte_level().get_vocab_size()
CODE = "x =  12"
PLAIN_TURNS = "{% for message in messages %}{{ message.content }}{% endfor %}"


def with_digits():
    """transformers' GPT-2 class drops its first pre-tokenizer, and then reads CODE differently."""
    tokenizer = byte_level()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    return tokenizer


def write(folder, **files):
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    with_digits().save(str(folder / "tokenizer.json"))
    write(folder, config={"model_type": "llama"}, tokenizer_config={"tokenizer_class": "GPT2Tokenizer"})
    return folder


def for_export(source, tokenizer=None):
    return read_text_files(str(source), None, tokenizer, trusted=False)


def for_rewrite(folder):
    return Sidecars(folder).text


@pytest.fixture(params=[for_export, for_rewrite])
def read(request):
    return request.param


def tokenizer_of(text):
    return Tokenizer.from_str(text.files["tokenizer.json"])


def tiny_model(**settings):
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes, **settings))


def test_the_checkpoints_tokenizer_is_copied_as_it_is(read, folder):
    assert read(folder).files == {"tokenizer.json": (folder / "tokenizer.json").read_text()}


def test_the_generation_config_is_kept_without_what_cannot_be_used(read, folder):
    write(folder, generation_config={"top_p": 0.8, "repetition_penalty": 0, "bos_token_id": 1})
    with pytest.warns(UserWarning, match="left out .*: repetition_penalty is 0"):
        assert json.loads(read(folder).files["generation_config.json"]) == {"top_p": 0.8, "bos_token_id": 1}


def test_older_models_and_loaded_ones_have_their_sampling_settings_elsewhere(read, folder):
    write(folder, config={"model_type": "llama", "repetition_penalty": 1.1})
    assert json.loads(read(folder).files["generation_config.json"]) == {"repetition_penalty": 1.1}
    model = tiny_model()
    model.name_or_path = str(folder)
    model.generation_config.repetition_penalty = 1.3
    text = read_text_files(str(folder), model, None, trusted=False)
    assert json.loads(text.files["generation_config.json"]) == {"repetition_penalty": 1.3}


def test_a_byte_order_mark_and_crlf_make_no_difference(read, folder):
    write(folder, generation_config={"eos_token_id": 7}, special_tokens_map={"bos_token": "<s>"})
    (folder / "chat_template.jinja").write_text(TURNS)
    clean = read(folder)
    for path in folder.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read(folder) == clean


def test_the_reader_needs_neither_torch_nor_transformers(folder):
    script = (
        "import pathlib, sys; sys.modules.update(torch=None, transformers=None)\n"
        "from kvplug_export.io.sidecars import Sidecars\n"
        "print(*Sidecars(pathlib.Path(sys.argv[1])).text.files)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "tokenizer.json\n"


@pytest.mark.parametrize(
    "files, ids, text",
    [
        (
            {
                "tokenizer_config": {
                    "added_tokens_decoder": {SIZE + 1: "<b>", SIZE: {"content": "<a>", "special": True}}
                }
            },
            [0, 1],
            "<b>",
        ),
        (
            {"added_tokens": {"<a>": SIZE + 5, "<b>": SIZE + 2}, "special_tokens_map": {"eos_token": "<b>"}},
            [5, 2],
            "<a>",
        ),
        ({"special_tokens_map": {"additional_special_tokens": ["<a>"], "pad_token": {"content": "<b>"}}}, [1, 0], ""),
        ({"tokenizer_config": {"extra_special_tokens": {"first_token": "<a>", "second_token": "<b>"}}}, [0, 1], ""),
    ],
)
def test_tokens_that_only_other_files_declare_get_their_ids(read, folder, files, ids, text):
    write(folder, **files)
    tokenizer = tokenizer_of(read(folder))
    tokens = tokenizer.encode("<a><b>").ids
    assert ([token - SIZE for token in tokens], tokenizer.decode(tokens)) == (ids, text)


def test_a_named_token_of_the_vocabulary_is_one_token_and_a_padding_character_stays_text(read, folder):
    saved = json.loads(byte_level().to_str()) | {"added_tokens": []}
    write(folder, tokenizer=saved, tokenizer_config={"eos_token": "</s>", "pad_token": "!"})
    tokenizer = tokenizer_of(read(folder))
    tokens = tokenizer.encode("!</s>").ids
    assert (tokens[1:], tokenizer.decode(tokens)) == ([2], "!")


def test_the_tokens_that_a_class_implies_come_from_the_config(read, folder):
    write(folder, config={"bos_token_id": 1, "eos_token_id": 2})
    assert read(folder).special_tokens == {"bos_token": "<s>", "eos_token": "</s>"}
    write(folder, tokenizer_config={"bos_token": None, "eos_token": "<|close|>"})
    assert read(folder).special_tokens == {"eos_token": "<|close|>"}


@pytest.mark.parametrize("adds_bos", [True, False])
def test_tokenizer_json_decides_on_bos_and_a_config_that_differs_is_named(read, folder, adds_bos):
    tokenizer = byte_level()
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    write(folder, tokenizer_config={"bos_token": "<s>", "add_bos_token": not adds_bos})
    with pytest.warns(UserWarning, match="add_bos_token .* is not applied"):
        assert tokenizer_of(read(folder)).encode("").ids == ([1] if adds_bos else [])


NAMED = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": TURNS}]


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config": {"chat_template": TURNS}, "chat_template": {"chat_template": "other"}},
        {"tokenizer_config": {"chat_template": NAMED}},
        {"tokenizer_config": {"chat_template": {"rag": "other", "default": TURNS}}},
        {"chat_template": {"chat_template": TURNS}},
    ],
)
def test_the_template_is_found_and_its_own_file_comes_first(read, folder, files):
    write(folder, **files)
    assert read(folder).files["chat_template.jinja"] == TURNS
    (folder / "chat_template.jinja").write_text(PLAIN_TURNS)
    assert read(folder).files["chat_template.jinja"] == PLAIN_TURNS


def test_every_end_token_that_is_named_stops_an_answer(read, folder):
    write(
        folder,
        generation_config={"eos_token_id": [10, 11]},
        genai_config={"model": {"eos_token_id": 12}},
        config={"eos_token_id": [13, 10, -1], "eot_token_id": 14, "text_config": {"eos_token_id": 15}},
        tokenizer_config={"eos_token": "</s>", "eot_token": {"content": "<s>"}, "chat_template": TURNS},
        special_tokens_map={"eos_token": "<unk>"},
    )
    assert sorted(read(folder).stop_tokens) == [0, 1, 2, CONTROLS.index("<|close|>"), 10, 11, 12, 13, 14, 15]


@pytest.mark.parametrize(
    "ending, stop_tokens",
    [("{{ ' </s>' if loop.last else '<|close|>' }}", [2]), ("\n###", []), ("{{ raise_exception('No') }}", [])],
)
def test_a_template_names_the_control_token_after_its_last_answer(folder, ending, stop_tokens):
    (folder / "chat_template.jinja").write_text(PLAIN_TURNS.replace("{% endfor", ending + "{% endfor"))
    assert for_rewrite(folder).stop_tokens == stop_tokens


EMPTY = assembled(models.BPE(numbered(), []), pre_tokenizers.Whitespace(), None).to_str()


@pytest.mark.parametrize(
    "name, text, words",
    [
        ("tokenizer.json", byte_level().to_str()[:500], "tokenizer.json cannot be read"),
        ("tokenizer.json", "", "tokenizer.json cannot be read"),
        ("tokenizer.json", "{}", "tokenizer.json cannot be read"),
        ("tokenizer.json", '{"normalizer": {"type": "Precompiled"}}', "tokenizer.json cannot be read"),
        ("tokenizer.json", EMPTY, "tokenizer.json has no vocabulary"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("tokenizer_config.json", "[]", "tokenizer_config.json cannot be read"),
        ("tokenizer_config.json", json.dumps({"chat_template": NAMED[:1]}), "tool_use, but none named default"),
        ("tokenizer_config.json", '{"chat_template": 5}', "must be a string"),
        ("tokenizer_config.json", '{"added_tokens_decoder": {"a": {}}}', "is not an id with its token"),
        ("added_tokens.json", '{"<a>": "7"}', "is not a token with its id"),
        ("added_tokens.json", '{"<a>": 1}', "'<a>' is declared with the id 1, but the tokenizer has that id for '<s>'"),
        ("added_tokens.json", '{"<a>": 1000000000}', f"has only {SIZE} tokens"),
        ("generation_config.json", '{"eos_token_id": "2"}', "eos_token_id is '2'"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_file_is_refused_with_the_reason(read, folder, name, text, words):
    (folder / name).write_text(text)
    with pytest.raises(KvplugError, match=words):
        read(folder)


def test_a_tokenizer_config_without_a_vocabulary_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(KvplugError, match=r"has a tokenizer_config\.json but no vocabulary"):
        for_export(folder)
    (folder / "tokenizer_config.json").unlink()
    assert for_export(folder).files == {}


@pytest.mark.skipif(find_spec("sentencepiece") is not None, reason="sentencepiece is installed")
def test_a_sentencepiece_model_alone_names_the_package(folder):
    (folder / "tokenizer.json").rename(folder / "tokenizer.model")
    write(folder, tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    with pytest.raises(KvplugError, match="pip install sentencepiece"):
        for_export(folder)


def test_a_vocabulary_with_merges_is_converted_and_its_added_ids_are_checked(folder):
    (folder / "tokenizer.json").unlink()
    byte_level().model.save(str(folder))
    settings = {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "chat_template": PLAIN_TURNS}
    write(folder, tokenizer_config=settings | {"bos_token": "<s>", "eos_token": "<a>"}, added_tokens={"<a>": SIZE})
    text = for_export(folder)
    assert tokenizer_of(text).encode(CODE + "<a>").ids == [1, *byte_level().encode(CODE).ids, SIZE]
    assert (text.stop_tokens, text.files["chat_template.jinja"]) == ([SIZE], PLAIN_TURNS)
    write(folder, added_tokens={"<a>": SIZE + 9})
    with pytest.raises(KvplugError, match=f"declared with the id {SIZE + 9}"):
        for_export(folder)


def test_a_given_tokenizer_regains_what_its_class_lost_and_keeps_the_callers_changes(folder):
    given = transformers.AutoTokenizer.from_pretrained(folder)
    given.add_special_tokens({"eos_token": "<a>"})
    given.chat_template = {"default": PLAIN_TURNS}
    text = for_export(folder, given)
    assert tokenizer_of(text).encode(CODE + "<a>").ids == [*with_digits().encode(CODE).ids, given.eos_token_id]
    assert (text.stop_tokens, text.files["chat_template.jinja"]) == ([given.eos_token_id], PLAIN_TURNS)

    given.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    assert tokenizer_of(for_export(folder, given)).encode("x").tokens == ["Ġ", "x"]


def test_a_loaded_model_adds_its_own_stop_tokens_to_its_folders(folder):
    model = tiny_model(eos_token_id=5)
    model.generation_config.eos_token_id = 6
    text = read_text_files("LlamaForCausalLM", model, None, trusted=False)
    assert (text.files, text.stop_tokens) == ({}, [6, 5])

    write(folder, config={"eos_token_id": 7})
    model.name_or_path = str(folder)
    text = read_text_files(str(folder), model, None, trusted=False)
    assert (text.files, text.stop_tokens) == (for_rewrite(folder).files, [6, 7])


def test_a_hub_id_is_read_from_the_cache_when_offline(folder, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--someone--model"
    for name in ("refs", "snapshots"):
        (repository / name).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    snapshot = folder.rename(repository / "snapshots" / ("a" * 40))
    write(snapshot, chat_template={"chat_template": TURNS})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert for_export("someone/model") == for_rewrite(snapshot)

    model = tiny_model()
    model.name_or_path = "someone/model"
    assert read_text_files("someone/model", model, None, trusted=False).files == for_rewrite(snapshot).files

    (snapshot / "tokenizer.json").unlink()
    with pytest.raises(KvplugError, match=r"The offline cache of someone/model has .* no vocabulary"):
        for_export("someone/model")


@pytest.mark.slow
@pytest.mark.parametrize("is_given", [False, True])
def test_smollm2_keeps_its_digits_pre_tokenizer(is_given):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = for_export(name, transformers.AutoTokenizer.from_pretrained(name) if is_given else None)
    assert len(tokenizer_of(text).encode("primes = [\n    2,\n    3,\n    5,")) == 13
    assert text.stop_tokens == [2]


def test_a_stop_string_that_is_a_token_stops_and_other_settings_are_named(read, folder):
    write(folder, generation_config={"stop_strings": ["</s>", "###"], "suppress_tokens": [5]})
    with pytest.warns(UserWarning, match="not applied: suppress_tokens, the stop string '###'"):
        assert read(folder).stop_tokens == [with_digits().token_to_id("</s>")]


def test_an_end_of_turn_token_need_not_be_special(read, folder):
    write(folder, added_tokens={"<|im_end|>": SIZE})
    (folder / "chat_template.jinja").write_text(PLAIN_TURNS + "<|im_end|>")
    assert read(folder).stop_tokens == [SIZE]


def test_a_list_of_end_tokens_is_refused(read, folder):
    write(folder, tokenizer_config={"eos_token": ["</s>", "<s>"]})
    with pytest.raises(KvplugError, match="eos_token is a list"):
        read(folder)


def test_named_template_files_need_a_default(read, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(TURNS)
    with pytest.raises(KvplugError, match="templates tool_use, but none named default"):
        read(folder)


def test_a_template_that_fails_is_named_as_it_is_read(read, folder):
    (folder / "chat_template.jinja").write_text("{% for x")
    with pytest.warns(UserWarning, match="chat template failed"):
        read(folder)


@pytest.mark.parametrize(
    "name, content",
    [
        ("adapter_config.json", {}),
        ("poet.onnx_adapter", {}),
        ("genai_config.json", {"model": {"decoder": {"adapter_filename": "poet"}}}),
    ],
)
def test_an_adapter_beside_a_graph_is_refused(folder, name, content):
    (folder / name).write_text(json.dumps(content))
    with pytest.raises(KvplugError, match="has an adapter"):
        for_rewrite(folder)
