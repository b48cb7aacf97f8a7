"""Recognising attention in the source graph. Each form has a module whose `read` returns a `Layer`."""
