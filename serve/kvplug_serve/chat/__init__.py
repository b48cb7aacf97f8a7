"""Tool calls and reasoning: how a model writes them, the prompt and grammar that ask for them, and reading them."""
