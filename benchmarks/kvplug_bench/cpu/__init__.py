"""The attention kernels, timed beside their peers."""
