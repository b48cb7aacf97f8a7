"""Graph passes, applied when a session loads. Each changes a model in place."""
