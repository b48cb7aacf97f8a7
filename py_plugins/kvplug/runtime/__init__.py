"""Text generation over an exported model. `kvplug.LLM` is the way in."""
