"""The entry point for Ray Serve config files."""
