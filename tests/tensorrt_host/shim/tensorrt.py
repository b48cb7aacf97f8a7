from tensorrt_host.bindings import real

globals().update({name: value for name, value in vars(real).items() if not name.startswith("_")})
__version__ = real.__version__

from tensorrt_host.building import Builder, OnnxParser  # noqa: E402, F401
from tensorrt_host.life_cycle import DimsExprs  # noqa: E402, F401
from tensorrt_host.running import Runtime  # noqa: E402, F401
