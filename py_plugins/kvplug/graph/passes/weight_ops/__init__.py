"""Giving weights, in their stored form, to the ops of ops/fused, for the GPU back ends.

No weight is laid out anew or widened: the ops read the bytes of the file. A node in any other form stays as it is.
"""

from kvplug.graph.passes.weight_ops.dense import pair_gates, read_stored_weights, shared_matmul
from kvplug.graph.passes.weight_ops.experts import group_experts

__all__ = ["group_experts", "pair_gates", "read_stored_weights", "shared_matmul"]
