"""Other projects' attention, as the benchmarks call it."""
