"""Recognising recurrent layers in the source graph. Each form has a function that reads a `Recurrence`."""
