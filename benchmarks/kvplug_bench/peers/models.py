"""Opening a model in the runtime that its files are for."""

from pathlib import Path

from kvplug.errors import KvplugError
from kvplug_bench.model.peer import Peer
from kvplug_bench.peers.genai import Genai
from kvplug_bench.peers.gguf import Gguf
from kvplug_bench.peers.openvino import IR_FILE, OpenVino


def open_peer(path: Path, threads: int, vocab_size: int) -> Peer:
    if not path.exists():
        raise KvplugError(f"--peer is {path}, but there is no such file or folder.")
    if path.is_file():
        return Gguf(path, threads, vocab_size)
    if (path / IR_FILE).is_file():
        return OpenVino(path, threads)
    return Genai(path, threads, vocab_size)
