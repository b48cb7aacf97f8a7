"""A model and its runner for each back end: cpu, cuda and trt."""
