// A whole decoder layer in one pipeline. Whoever builds it has checked its sizes and indices.
#pragma once

#include <optional>

#include "cpu/attention.h"
#include "cpu/matmul/linear.h"

namespace kvplug::cpu {

// Each part reads what the one before it writes.
struct DecoderLayer {
  matmul::Linear qkv;
  matmul::Rotation rotation;
  Cache key_cache, value_cache;
  const int32_t* slots;
  Attention attention;
  matmul::Linear projection;
  std::optional<matmul::GatedMlp> mlp;
};

void run_layer(Pipeline& pipeline, const DecoderLayer& layer);

}  // namespace kvplug::cpu
