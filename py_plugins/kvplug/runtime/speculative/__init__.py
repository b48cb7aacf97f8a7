"""Speculative decoding: draft tokens, and where they come from."""
