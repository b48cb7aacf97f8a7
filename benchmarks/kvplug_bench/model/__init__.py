"""Whole requests on the CPU, timed beside onnxruntime-genai."""
