"""The CPU kernels, timed beside their peers."""
