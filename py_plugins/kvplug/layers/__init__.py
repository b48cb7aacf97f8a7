"""Attention layers for models that the caller runs."""
