"""Export a model with DeepSeek-V2-Lite's attention and random weights, and generate from its latent cache.

With real weights, all of it is: kvplug generate deepseek-ai/DeepSeek-V2-Lite "Why is the sky blue?"
"""

import tempfile
from pathlib import Path

import torch
import transformers

import kvplug
from kvplug_export import export

PROMPT, NEW_TOKENS = list(range(10, 50)), 12

config = transformers.AutoConfig.for_model(
    "deepseek_v2",
    # The real sizes.
    num_attention_heads=16,
    q_lora_rank=None,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    # The rest is small.
    num_hidden_layers=1,
    hidden_size=256,
    vocab_size=1000,
    max_position_embeddings=128,
    n_routed_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    initializer_range=0.05,
)
torch.manual_seed(0)
source = transformers.AutoModelForCausalLM.from_config(config).eval()
expected = source.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None)

with tempfile.TemporaryDirectory() as folder:
    export(source, model := Path(folder, "model"))
    (answer,) = kvplug.LLM(model).generate([PROMPT], max_new_tokens=NEW_TOKENS, stop_tokens=[])
    cache = kvplug.ort.create_session(model / "model.onnx").get_inputs()[-1]

print(f"{cache.name}: {cache.shape[-1]} values a token, where keys and values would take {16 * (128 + 64 + 128)}")
print("kvplug:      ", answer.tokens)
print("transformers:", expected[0, len(PROMPT) :].tolist())
