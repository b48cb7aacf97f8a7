"""One token through a DeepSeek attention layer, as transformers runs it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.deepseek_v2.configuration_deepseek_v2 import DeepseekV2Config
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RotaryEmbedding

from kvplug_bench.cpu.workload import LatentWorkload
from kvplug_bench.harness import Implementation

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}


class DeepseekLayer(torch.nn.Module):
    """transformers' layer as a model that can be exported: its token picks the input, and `logits` is the output."""

    def __init__(self, work: LatentWorkload) -> None:
        super().__init__()
        self.work = work
        self.past = np.random.default_rng(0).standard_normal((work.context - 1, work.row_size), np.float32)
        self.config: Any = DeepseekV2Config(
            num_hidden_layers=1,
            hidden_size=work.hidden_size,
            num_attention_heads=work.heads,
            q_lora_rank=None,
            kv_lora_rank=work.latent_size,
            qk_nope_head_dim=work.nope_size,
            qk_rope_head_dim=work.rotary_size,
            v_head_dim=work.value_size,
            max_position_embeddings=40 * 4096,
            rope_parameters=YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
        )
        self.config._attn_implementation = "sdpa"
        self.embedding = torch.nn.Embedding(1, work.hidden_size)
        self.rotary = DeepseekV2RotaryEmbedding(self.config)
        self.layer = DeepseekV2Attention(self.config, 0)
        # Activations of about 1 throughout, so that a wrong result cannot hide in the tolerance.
        generator = torch.Generator().manual_seed(0)
        for module in self.modules():
            if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
                torch.nn.init.normal_(module.weight, std=getattr(module, "in_features", 1) ** -0.5, generator=generator)
        self.eval().requires_grad_(False)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None, cache: Any = None, **_: Any) -> Any:
        hidden = self.embedding(input_ids)
        angles = self.rotary(hidden, torch.zeros_like(input_ids) if position_ids is None else position_ids)
        return SimpleNamespace(logits=self.layer(hidden, None, cache, angles)[0])

    def decode_step(self, threads: int) -> Implementation:
        """Return the step that follows the cached rows in `past`."""
        torch.set_num_threads(threads)
        cache = DynamicCache()
        latent, rotary = torch.from_numpy(self.past)[None, None].tensor_split([self.work.latent_size], dim=3)
        cache.update(latent, rotary, 0)
        token = torch.tensor([[0]])
        position = torch.tensor([[len(self.past)]])
        output = torch.empty(1, self.work.hidden_size)

        @torch.inference_mode()
        def run() -> None:
            output.copy_(self(token, position, cache).logits[0])
            cache.crop(-1)

        return Implementation(run, output.numpy)
