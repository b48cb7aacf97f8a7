"""Decode with an exported model in a session of your own, on onnxruntime-gpu's CUDA provider.

Usage: python cuda_session.py MODEL_FOLDER TOKEN_ID...
"""

import sys

import numpy as np
import onnxruntime

import kvplug

CUDA, BLOCK_SIZE, NEW_TOKENS = "CUDAExecutionProvider", 16, 20
folder, tokens = sys.argv[1], [int(token) for token in sys.argv[2:]]

options = onnxruntime.SessionOptions()
kvplug.ort.register(options)
if hasattr(onnxruntime, "preload_dlls"):
    onnxruntime.preload_dlls()
session = onnxruntime.InferenceSession(f"{folder}/model.onnx", options, [(CUDA, {"use_tf32": 0})])
if CUDA not in session.get_providers():  # ONNX Runtime would carry on, on the CPU
    sys.exit("This sample needs a GPU and: pip install 'onnxruntime-gpu[cuda,cudnn]'")

# Each cache is bound as an input and as its own output, so it stays on the device and is updated in place.
blocks = -(-(len(tokens) + NEW_TOKENS) // BLOCK_SIZE)
binding = session.io_binding()
binding.bind_output("logits")
for tensor in session.get_inputs():
    if "_cache." in tensor.name:
        dtype = {"tensor(float)": np.float32, "tensor(float16)": np.float16}[tensor.type]
        cache = onnxruntime.OrtValue.ortvalue_from_shape_and_type(
            [blocks, BLOCK_SIZE, *tensor.shape[2:]], dtype, "cuda"
        )
        binding.bind_ortvalue_input(tensor.name, cache)
        binding.bind_ortvalue_output(f"{tensor.name}.out", cache)

cached = 0
for _ in range(NEW_TOKENS):
    positions = np.arange(cached, len(tokens))
    step = {
        "input_ids": np.array(tokens[cached:], np.int64),
        "position_ids": positions,
        "slot_mapping": positions.astype(np.int32),  # the sequence has every block, in order
        "block_table": np.arange(blocks, dtype=np.int32)[None],
        "seq_lens": np.array([len(tokens)], np.int32),
        "cu_seqlens_q": np.array([0, len(positions)], np.int32),
        "logit_rows": np.array([len(positions) - 1], np.int64),
    }
    for name, array in step.items():
        binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    cached = len(tokens)
    tokens.append(int(binding.get_outputs()[0].numpy().argmax()))
print(*tokens[-NEW_TOKENS:])
