"""The ops that graph passes make for the GPU back ends: fused attention layers, and products with stored weights.

They exist only between those passes and the runtime of the same release. So they are no part of the opset, have no
versions, and may change freely, with PLAN_ABI_VERSION.
"""

from kvplug.ops.fused.attention_layer import ATTENTION_LAYER
from kvplug.ops.fused.attention_schedule import ATTENTION_SCHEDULE
from kvplug.ops.fused.expert_matmul import EXPERT_MATMUL
from kvplug.ops.fused.latent_layer import HYBRID_LATENT_LAYER, LATENT_LAYER
from kvplug.ops.fused.shared_cache_layer import SHARED_CACHE_LAYER
from kvplug.ops.fused.weight_matmul import WEIGHT_MATMUL
from kvplug.ops.fused.weight_rows import WEIGHT_ROWS

ATTENTION_OPS = (ATTENTION_SCHEDULE, ATTENTION_LAYER, SHARED_CACHE_LAYER, LATENT_LAYER, HYBRID_LATENT_LAYER)
WEIGHT_OPS = (WEIGHT_MATMUL, EXPERT_MATMUL, WEIGHT_ROWS)
FUSED_OPS = {op.name: op for op in (*ATTENTION_OPS, *WEIGHT_OPS)}
