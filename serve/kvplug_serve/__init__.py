"""An OpenAI-style HTTP server over kvplug's runtime."""
