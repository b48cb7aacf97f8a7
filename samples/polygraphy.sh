#!/usr/bin/env bash
# Polygraphy's own command on a float32 export. It needs a GPU and TensorRT, and writes into the current folder.
# Usage: polygraphy.sh MODEL_FOLDER
set -euo pipefail
model=$1/model.onnx

# TensorRT against ONNX Runtime, on a prefill, a decode and a mixed step.
polygraphy run "$model" --kvplug-trt --kvplug-ort --atol 1e-3

# Keep the CPU's results, perhaps from another machine, and compare with them later.
polygraphy run "$model" --kvplug-ort --save-inputs inputs.json --save-outputs cpu.json
polygraphy run "$model" --kvplug-trt --load-inputs inputs.json --load-outputs cpu.json --atol 1e-3 --save-engine m.engine

# The first comparison as a Python script, to edit.
polygraphy run "$model" --kvplug-trt --kvplug-ort --atol 1e-3 --gen-script compare.py
python compare.py
