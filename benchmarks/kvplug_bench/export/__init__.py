"""The memory that an export takes: `python -m kvplug_bench.export`."""
