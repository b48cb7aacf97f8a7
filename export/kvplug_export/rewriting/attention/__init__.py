"""Recognising attention in the source graph."""
