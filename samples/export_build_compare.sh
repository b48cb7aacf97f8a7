#!/usr/bin/env bash
# Export a model, build its TensorRT engine, compare every back end, and generate. It needs a GPU and TensorRT.
# Usage: export_build_compare.sh [MODEL [FOLDER [MAX_CONTEXT]]]
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct} folder=${2:-smol} max_context=${3:-4096}

kvplug export "$model" -o "$folder" --dtype float16
kvplug build "$folder" --max-batch 16 --max-tokens 512 --max-context "$max_context"
kvplug compare "$folder" --backend cpu --backend trt
kvplug generate "$folder" "Why is the sky blue?" --backend trt --max-new-tokens 32
