"""An OpenAI-style HTTP server over `kvplug.LLM`."""
