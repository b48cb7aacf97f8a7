"""Our ops, spelled in standard ONNX: one file an op."""
