"""Text generation over an exported model.

`InputProcessor` turns a prompt into a `Sequence` for each sample. `Engine.step` has the `Scheduler` pick sequences and
blocks, runs the model, samples, and returns the new `Chunk`s. `LLM` and `Batch` share one engine among their callers
through `SharedEngine`; the server drives an engine directly.
"""
