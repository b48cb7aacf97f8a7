"""A stand-in for TensorRT's builder and runtime, which need a GPU, around the real bindings.

Real: the plugin base classes, fields, descriptors and registry (TensorRT's bindings over its lean runtime), and the
conversion of attributes to fields (TensorRT-RTX's parser). Ours: the order of the calls, which follows
NvInferRuntime.h, and the standard ops, which NumPy computes. Each stand-in method checks its arguments against the
real one's signature. With SHIM on the path, `import tensorrt` gives all this.
"""

from contextlib import contextmanager
from pathlib import Path

SHIM = Path(__file__).parent / "shim"

# Engines that keep the builder's own plugins, by the token that stands for them. None: engines are serialised.
kept = None


@contextmanager
def unserialised():
    """Engines built in this block run the plugins that the builder configured, as it does when it times them."""
    global kept
    kept = {}
    try:
        yield
    finally:
        kept = None
