"""Turning an ONNX language model with a `Concat(past, new)` cache into one with our ops."""
