"""Lowering: replacing kvplug's ops with standard ONNX ops. No shape in the result depends on a tensor's values."""
