"""The plugin fields that TensorRT's real parser makes of a node.

TensorRT-RTX has that parser and runs without a GPU, but aborts once a plugin's creator returns. So a server with
kvplug's own creators forks for each node, and the child reports what its creator was given.
"""

import atexit
import os
import pickle
import subprocess
import sys
from functools import cache


@cache
def parsed(model):
    """For a serialised model of one node: (creator's name, version, namespace, fields), or the parser's error."""
    server = _server()
    pickle.dump(model, server.stdin)
    server.stdin.flush()
    return pickle.load(server.stdout)


@cache
def _server():
    environment = os.environ | {"KVPLUG_TENSORRT_RTX": "1", "LD_LIBRARY_PATH": ""}
    server = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
    )
    atexit.register(server.communicate)
    return server


def _answer(answer):
    sys.stdout.buffer.write(pickle.dumps(answer))
    sys.stdout.buffer.flush()
    os._exit(0)


def _serve():
    from kvplug.trt.library import logger, tensorrt
    from kvplug.trt.plugin import Creator
    from kvplug.trt.registry import plugin_identities

    class Recorder(Creator):
        def create_plugin(self, name, collection, phase):
            fields = [(field.name, field.data, field.type.name) for field in collection]
            _answer((self.name, self.plugin_version, self.plugin_namespace, fields))

    trt = tensorrt()
    recorders = [Recorder(op, namespace) for op, namespace in plugin_identities()]
    assert all(trt.get_plugin_registry().register_creator(each, each.plugin_namespace) for each in recorders)
    builder = trt.Builder(logger())
    while sys.stdin.buffer.peek(1):
        model = pickle.load(sys.stdin.buffer)
        if not os.fork():
            network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
            parser = trt.OnnxParser(network, logger())
            parser.parse(model)
            _answer(parser.get_error(0).desc())
        assert os.wait()[1] == 0
    os._exit(0)


if __name__ == "__main__":
    _serve()
