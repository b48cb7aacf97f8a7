"""Weights that stay in their checkpoint while a model is loaded, run, traced and written."""
