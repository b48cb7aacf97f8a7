"""One token through a DeepSeek attention layer: as transformers runs it, and as kvplug exports it."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.models.deepseek_v2.configuration_deepseek_v2 import DeepseekV2Config
from transformers.models.deepseek_v2.modeling_deepseek_v2 import DeepseekV2Attention, DeepseekV2RotaryEmbedding

from kvplug.memory import aligned_zeros
from kvplug.model.spec import cache_output
from kvplug.model.step import Segment, pack_step
from kvplug.ort.binding import bind
from kvplug.ort.session import create_cpu_session, quiet_options
from kvplug_bench.cpu.step_data import shuffled_blocks
from kvplug_bench.cpu.workload import BLOCK_SIZE, LatentWorkload
from kvplug_bench.timing import Contestant
from kvplug_export.hf.quiet import quiet
from kvplug_export.hf.tracing import states_of, survey_model, trace

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}


class LoneLayer(torch.nn.Module):
    """transformers' layer in the guise of a model: its one token picks the input, and its logits are the output."""

    def __init__(self, work: LatentWorkload) -> None:
        super().__init__()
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
        self.rotary, self.layer = DeepseekV2RotaryEmbedding(self.config), DeepseekV2Attention(self.config, 0)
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


class DecodeStep:
    """Both sides have the same weights and the same cached rows."""

    def __init__(self, work: LatentWorkload) -> None:
        self.work, self.model = work, LoneLayer(work)
        self.past = np.random.default_rng(0).standard_normal((work.context - 1, work.row_size), np.float32)

    def original(self, threads: int) -> Contestant:
        torch.set_num_threads(threads)
        cache = DynamicCache()
        latent, rotary = torch.from_numpy(self.past)[None, None].tensor_split([self.work.latent_size], dim=3)
        cache.update(latent, rotary, 0)
        token, position = torch.tensor([[0]]), torch.tensor([[len(self.past)]])

        output = torch.empty(1, self.work.hidden_size)

        @torch.inference_mode()
        def run() -> None:
            output.copy_(self.model(token, position, cache).logits[0])
            cache.crop(-1)

        return Contestant(run, output.numpy)

    def exported(self, copies: int, threads: int) -> Contestant:
        """Each copy has weights and a cache of its own, as a model's layers do."""
        survey = survey_model(self.model)
        with quiet():
            model = ir.to_proto(trace(self.model, survey)).SerializeToString()
        (info,) = states_of(survey)
        table, slots = shuffled_blocks(self.work.context)
        step = pack_step([Segment([0], len(self.past), table[0].tolist())], BLOCK_SIZE).inputs()
        output = np.empty((1, self.work.hidden_size), np.float32)

        # Each copy has threads of its own, which would go on spinning through the next one's turn.
        options = quiet_options(threads)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        layers = []
        for _ in range(copies):
            cache = aligned_zeros((table.size, BLOCK_SIZE, 1, self.work.row_size), self.past.dtype)
            cache.reshape(-1, self.work.row_size)[slots[0, :-1]] = self.past
            session = create_cpu_session(model, options)
            binding = session.io_binding()
            bind(binding, step | {info.name: cache}, {"logits": output, cache_output(info.name): cache})
            layers.append((session, binding, (step, cache)))

        def run() -> None:
            for session, binding, _alive in layers:
                session.run_with_iobinding(binding)

        return Contestant(run, lambda: output, copies)
