"""Greedy decoding with plain ONNX Runtime calls: python own_loop.py MODEL_FOLDER TOKEN_ID..."""

import sys

import numpy as np

import kvplug

BLOCK_SIZE = 16
NEW_TOKENS = 20

session = kvplug.ort.create_session(f"{sys.argv[1]}/model.onnx")
tokens = [int(token) for token in sys.argv[2:]]
num_blocks = (len(tokens) + NEW_TOKENS) // BLOCK_SIZE + 1

# Each cache's output is bound to its input's buffer, so that it is written in place.
binding = session.io_binding()
caches = {
    tensor.name: np.zeros((num_blocks, BLOCK_SIZE, *tensor.shape[2:]), np.float32)
    for tensor in session.get_inputs()
    if "_cache." in tensor.name
}
for name, cache in caches.items():
    binding.bind_cpu_input(name, cache)
    binding.bind_output(f"{name}.out", "cpu", 0, np.float32, cache.shape, cache.ctypes.data)
logits = np.empty((1, session.get_outputs()[0].shape[1]), np.float32)
binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)

cached = 0
for _ in range(NEW_TOKENS):
    positions = np.arange(cached, len(tokens), dtype=np.int64)
    step = {
        "input_ids": np.array(tokens[cached:], np.int64),
        "position_ids": positions,
        "slot_mapping": positions.astype(np.int32),  # the blocks are in order, so a position is its own slot
        "block_table": np.arange(num_blocks, dtype=np.int32)[None],
        "seq_lens": np.array([len(tokens)], np.int32),
        "cu_seqlens_q": np.array([0, len(positions)], np.int32),
        "logit_rows": np.array([len(positions) - 1], np.int64),
    }
    for name, array in step.items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    cached = len(tokens)
    tokens.append(int(logits.argmax()))
    print(tokens[-1])
