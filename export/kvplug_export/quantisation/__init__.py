"""Narrower weights and caches for a model folder that has passed its self-check."""
