"""A request's options, and sampling the next token."""
