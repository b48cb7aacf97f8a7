"""Reading, building and rewriting ONNX graphs."""
