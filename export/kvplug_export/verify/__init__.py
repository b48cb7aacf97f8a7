"""Whether a model is right: reference outputs, the noise of rounding, and the one tolerance policy."""
