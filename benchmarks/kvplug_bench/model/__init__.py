"""Whole models: their steps on each back end, and their requests beside onnxruntime-genai."""
