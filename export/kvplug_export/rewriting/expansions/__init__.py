"""Rules that reduce the source graph to standard ops with fixed shapes: no branches, loops or fused ops."""
