// A whole decoder layer in one pipeline. Whoever builds it has checked its sizes and indices.
#pragma once

#include <optional>

#include "cpu/attention.h"
#include "cpu/matmul/linear.h"

namespace kvplug::cpu {

// The tokens that go on after attention. Their rows are copied together, for the projection to read.
struct Selection {
  std::span<const int64_t> tokens;
  float *attended, *residual;
};

// Each part reads what the one before it writes.
struct DecoderLayer {
  matmul::Linear qkv;
  matmul::Rotation rotation;
  Cache key_cache, value_cache;
  const int32_t* slots;
  Attention attention;
  std::optional<Selection> selection;
  matmul::Linear projection;
  std::optional<matmul::GatedMlp> mlp;
};

void run_layer(Pipeline& pipeline, const DecoderLayer& layer);

}  // namespace kvplug::cpu
