"""Reading and rewriting ONNX graphs. `toolkit` and `passes` import onnx_ir, which is slow, and `metadata` does not."""
