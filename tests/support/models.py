"""Small random models, and ways to damage an export."""

import math
from dataclasses import replace

import onnx
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvplug.backends.cpu import CpuModel
from kvplug.model.folder import MODEL, REFERENCE_LOGITS, read_manifest
from kvplug_export.hf.reference import source_reference
from kvplug_export.hf.source import Source
from kvplug_export.io.onnx_files import load_model, save_in_folder
from kvplug_export.precision.baseline import to_plain_run
from kvplug_export.quantisation.stages import Quantisation
from kvplug_export.verify.checks import check_logits
from kvplug_export.verify.policy import judge_logits
from kvplug_export.verify.reference import Reference
from kvplug_export.verify.replay import replay
from kvplug_export.verify.self_check import store_reference

CONTROL = ["<|end|>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
VOCAB_SIZE = 256 + len(CONTROL)
SMALL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 200,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 0,
}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 64}
# Every size differs from the others, so that none can stand in for another.
LATENT = {
    "num_key_value_heads": 6,
    "intermediate_size": 64,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
# A dense layer, and then one of experts.
DEEPSEEK = LATENT | {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 20,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 40.0,
    "original_max_position_embeddings": 5,
    "mscale": 1.0,
    "mscale_all_dim": 0.7,
}


def byte_tokenizer():
    vocabulary = {token: index for index, token in enumerate(CONTROL + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=CONTROL[0], chat_template=TEMPLATE
    )


def save_model(folder, model_type, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.state_dict().items():
        # These start as zeros or ones, which would hide their loss.
        if name.endswith(("e_score_correction_bias", "proj_bias", "a_layernorm.weight")):
            tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    return folder


def scale_weights(folder, factors):
    """Multiply the stored weights whose names end in a key of `factors`."""
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        weights[name] = weight * math.prod(factor for end, factor in factors.items() if name.endswith(end))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def load_source(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def greedy(model, prompt, count):
    """transformers' own tokens and logits, with no stop token."""
    result = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.int64),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, len(prompt) :].tolist(), torch.cat(result.logits).numpy()


@torch.no_grad()
def all_logits(model, tokens):
    return model(torch.tensor([tokens])).logits[0].numpy()


def plain_run(folder, output):
    """Every 16-bit tensor is rounded, as on a GPU. ONNX Runtime alone would keep most of them in float32."""
    model, manifest = load_model(folder / MODEL), read_manifest(folder)
    to_plain_run(model)
    output.mkdir()
    save_in_folder(model, output)
    replace(manifest, caches=[replace(cache, dtype="float32") for cache in manifest.caches]).write(output)
    return CpuModel(output)


def quantise(folder, text=None, kv_cache=None, weights=None):
    """In place, as an export would have."""
    Quantisation(kv_cache, weights, text).apply(folder, lambda stage: None)
    store_reference(folder, Reference.read(folder / REFERENCE_LOGITS))
    return folder


def logit_error(folder, model):
    """The largest error against the folder's reference, with its limit."""
    return check_logits(folder / MODEL, "cpu", model).measures[0]


def assert_passes_as_on_a_gpu(source, folder, scratch):
    """With every tensor rounded: against the folder's own logits, and against transformers' with its noise."""
    model, stored = plain_run(folder, scratch), Reference.read(folder / REFERENCE_LOGITS)
    assert check_logits(folder / MODEL, "trt", model).result == "passed"
    (loaded := Source(source)).load_weights()
    reference = replace(source_reference(loaded, stored.passages, model.manifest.dtype), rerouted=stored.rerouted)
    verdict = judge_logits(reference.distances(replay(model, stored.passages)), reference, model.manifest.dtype)
    assert verdict.result == "passed", verdict
    return stored


def set_attribute(folder, name, value, op="XQAAttention"):
    """On the model's last node of that op."""
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    node = [node for node in model.graph.node if node.op_type == op][-1]
    kept = [attribute for attribute in node.attribute if attribute.name != name]
    node.ClearField("attribute")
    node.attribute.extend([*kept, onnx.helper.make_attribute(name, value)])
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
