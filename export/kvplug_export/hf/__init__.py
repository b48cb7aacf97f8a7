"""The transformers front end."""
