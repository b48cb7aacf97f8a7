"""The `kvplug` command, and the Polygraphy extension."""
