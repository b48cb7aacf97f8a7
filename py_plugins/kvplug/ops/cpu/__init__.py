"""The ops that graph/passes/matmuls makes for the CPU provider, which multiply by matrices that kvplug has packed.

They exist only between that pass and the native library of the same release. So they are no part of the opset, have no
versions, and may change freely.
"""

from kvplug.ops.cpu.decoder_layer import ATTENTION_ATTRIBUTES, DECODER_LAYER, LAST_DECODER_LAYER
from kvplug.ops.cpu.linear import CPU_DOMAIN, EMBEDDING, GATED_MLP, LINEAR, ROTARY_LINEAR, ROUTED_LINEAR, Activation

__all__ = ["ATTENTION_ATTRIBUTES", "CPU_DOMAIN", "CPU_OPS", "Activation"]

CPU_OPS = {
    op.name: op
    for op in (LINEAR, ROTARY_LINEAR, GATED_MLP, ROUTED_LINEAR, EMBEDDING, DECODER_LAYER, LAST_DECODER_LAYER)
}
