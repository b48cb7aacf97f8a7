"""Whole requests on the CPU, beside onnxruntime-genai."""
