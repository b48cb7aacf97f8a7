"""The ops that graph/passes/attention_layers makes from the stored ones, for the GPU back ends.

They exist only between that pass and the runtime of the same release. So they are no part of the opset, have no
versions, and may change freely, with PLAN_ABI_VERSION.
"""

from kvplug.ops.fused.attention_layer import ATTENTION_LAYER
from kvplug.ops.fused.attention_schedule import ATTENTION_SCHEDULE
from kvplug.ops.fused.latent_layer import HYBRID_LATENT_LAYER, LATENT_LAYER

FUSED_OPS = {op.name: op for op in (ATTENTION_SCHEDULE, ATTENTION_LAYER, LATENT_LAYER, HYBRID_LATENT_LAYER)}
