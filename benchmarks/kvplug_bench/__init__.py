"""The benchmarks: the ops and whole models, timed beside their peers."""
