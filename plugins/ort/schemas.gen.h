// Written by tools/generate.py from py_plugins/kvplug/ops. Do not edit.
// clang-format off
#pragma once

#include "ort/schema.h"

namespace kvplug::ort::schemas {

constexpr int kOpset = 1;

inline OpSchema ReshapeAndCache_v1() {
  return {
    "ReshapeAndCache",
    1,
    {
      {"key", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 2147483647, 0}}, true, "", "k_strides", "k_offset", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"value", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, false, "has_value", "v_strides", "v_offset", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, false, "has_value", "", "", ""},
    },
    {
      {"key_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 2147483647, 0}}, true, "", "", "", "key_cache"},
      {"value_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, false, "has_value", "", "", "value_cache"},
    },
    {
      {"has_value", false, 1, 0, 1, 0, "", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"k_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"k_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"v_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"v_offset", false, 0, 0, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema XQAAttention_v1() {
  return {
    "XQAAttention",
    1,
    {
      {"query", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "q_strides", "q_offset", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"lse", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, false, "return_lse", "", "", ""},
    },
    {
      {"causal", false, 1, 0, 1, 0, "", "", false},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"return_lse", false, 0, 0, 1, 0, "", "", false},
      {"q_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"q_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema MLAPrefill_v1() {
  return {
    "MLAPrefill",
    1,
    {
      {"q", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::float8_e4m3fn}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"k_nope", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::float8_e4m3fn}}, {{"keys", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"nope_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"v", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::float8_e4m3fn}}, {{"keys", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"latent_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"row_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"cu_seqlens_k", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"cache_offsets", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"result", {ElementType::bfloat16, ElementType::float16, ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"lse", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, false, "return_lse", "", "", ""},
    },
    {
      {"causal", false, 1, 0, 1, 0, "", "", false},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"q_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "q", false},
      {"k_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "k_nope", false},
      {"v_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "v", false},
      {"cache_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "latent_cache", false},
      {"return_lse", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema MLADecode_v1() {
  return {
    "MLADecode",
    1,
    {
      {"q", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"latent_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"latent_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"lse", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, false, "return_lse", "", "", ""},
    },
    {
      {"latent_size", false, std::nullopt, 1, 1024, 0, "", "", true},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", true},
      {"causal", false, 1, 0, 1, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"cache_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "latent_cache", false},
      {"return_lse", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema MergeAttention_v1() {
  return {
    "MergeAttention",
    1,
    {
      {"output_a", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"lse_a", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"output_b", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"lse_b", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"lse", {"lse", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
    },
  };
}

inline OpSchema CausalConv1d_v1() {
  return {
    "CausalConv1d",
    1,
    {
      {"input", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"channels", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"weight", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"channels", 1, 2147483647, 0}, {"kernel_size", 2, 2147483647, 0}}, true, "", "", "", ""},
      {"state", {"state", {ElementType::float32}}, {{"num_slots", 0, 2147483647, 0}, {"history", 1, 4096, 0}, {"channels", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"initial_state_slots", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"state_slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"bias", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"channels", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"channels", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"state_out", {"state", {ElementType::float32}}, {{"num_slots", 0, 2147483647, 0}, {"history", 1, 4096, 0}, {"channels", 1, 2147483647, 0}}, true, "", "", "", "state"},
    },
    {
      {"silu", false, 0, 0, 1, 0, "", "", false},
      {"dilation", false, 1, 1, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema GatedLinearAttention_v1() {
  return {
    "GatedLinearAttention",
    1,
    {
      {"query", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"key_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"key", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"key_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"log_decay", {"gate", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"state", {"state", {ElementType::float32}}, {{"num_slots", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"initial_state_slots", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"state_slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"beta", {"gate", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"state_out", {"state", {ElementType::float32}}, {{"num_slots", 0, 2147483647, 0}, {"value_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", "state"},
    },
    {
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"l2_norm", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema Linear_v1() {
  return {
    "Linear",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"norm_weight", {"activation", {ElementType::float32}}, {{"norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"bias", {"activation", {ElementType::float32}}, {{"bias_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"residual", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
      {"epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
    },
  };
}

inline OpSchema RotaryLinear_v1() {
  return {
    "RotaryLinear",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"norm_weight", {"activation", {ElementType::float32}}, {{"norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"bias", {"activation", {ElementType::float32}}, {{"bias_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cos", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"sin", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
      {"epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"rotated_heads", false, std::nullopt, 1, 2147483647, 0, "", "", true},
    },
  };
}

inline OpSchema GatedMLP_v1() {
  return {
    "GatedMLP",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"norm_weight", {"activation", {ElementType::float32}}, {{"norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"residual", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
      {"epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"activation", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema RoutedLinear_v1() {
  return {
    "RoutedLinear",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"experts", {"index", {ElementType::int64}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
    },
  };
}

inline OpSchema Embedding_v1() {
  return {
    "Embedding",
    1,
    {
      {"ids", {"index", {ElementType::int64}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"outputs", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
    },
  };
}

inline OpSchema DecoderLayer_v1() {
  return {
    "DecoderLayer",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"norm_weight", {"activation", {ElementType::float32}}, {{"norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"bias", {"activation", {ElementType::float32}}, {{"bias_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cos", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"sin", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"mlp_norm_weight", {"activation", {ElementType::float32}}, {{"mlp_norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"key_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 2147483647, 0}}, true, "", "", "", "key_cache"},
      {"value_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, true, "", "", "", "value_cache"},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
      {"epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"activation", false, 0, 0, 1, 0, "", "", false},
      {"mlp_epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"causal", false, 1, 1, 1, 0, "", "", false},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", true},
    },
  };
}

inline OpSchema LastDecoderLayer_v1() {
  return {
    "LastDecoderLayer",
    1,
    {
      {"rows", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"norm_weight", {"activation", {ElementType::float32}}, {{"norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"bias", {"activation", {ElementType::float32}}, {{"bias_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cos", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"sin", {"activation", {ElementType::float32}}, {{"tokens", 0, 2147483647, 0}, {"half_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"mlp_norm_weight", {"activation", {ElementType::float32}}, {{"mlp_norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"token", {ElementType::int64}}, {{"kept", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32}}, {{"kept", 0, 2147483647, 0}, {"inputs", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"key_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 2147483647, 0}}, true, "", "", "", "key_cache"},
      {"value_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 2147483647, 0}}, true, "", "", "", "value_cache"},
    },
    {
      {"matrices", false, std::nullopt, 0, 2147483647, 0, "count", "", true},
      {"outputs", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"threads", false, 1, 1, 1024, 0, "", "", false},
      {"epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"activation", false, 0, 0, 1, 0, "", "", false},
      {"mlp_epsilon", true, 0.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"causal", false, 1, 1, 1, 0, "", "", false},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", true},
    },
  };
}

inline OpSchema AttentionSchedule_v1() {
  return {
    "AttentionSchedule",
    1,
    {
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"rows", {ElementType::int64, ElementType::int32}}, {{"rows", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"prefix_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"work", false, std::nullopt, 0, 3, 0, "", "", true},
      {"activation_type", false, std::nullopt, 0, 4, 0, "", "", true},
      {"cache_type", false, std::nullopt, 0, 4, 0, "", "", true},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"kv_heads", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"key_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"value_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"rotary_size", false, 0, 0, 2147483647, 0, "", "", false},
      {"rotary_pitch", false, 0, 0, 2147483647, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"schedule_width", false, std::nullopt, 1, 2147483647, 0, "", "", true},
    },
  };
}

inline OpSchema AttentionLayer_v1() {
  return {
    "AttentionLayer",
    1,
    {
      {"query", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "q_strides", "q_offset", ""},
      {"key", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "k_strides", "k_offset", ""},
      {"value", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "v_strides", "v_offset", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"cos", {"factor", {ElementType::float32}}, {{"angle_rows", 0, 2147483647, 0}, {"angle_columns", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"sin", {"factor", {ElementType::float32}}, {{"angle_rows", 0, 2147483647, 0}, {"angle_columns", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"q_norm", {"factor", {ElementType::float32}}, {{"q_norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"k_norm", {"factor", {ElementType::float32}}, {{"k_norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"rows", {ElementType::int64, ElementType::int32}}, {{"rows", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"key_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", "key_cache"},
      {"value_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", "value_cache"},
    },
    {
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", false},
      {"q_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"q_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"k_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"k_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"v_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"v_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"q_epsilon", true, std::nullopt, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"k_epsilon", true, std::nullopt, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"rotary_size", false, 0, 0, 2147483647, 0, "", "", false},
      {"interleaved", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema SharedCacheLayer_v1() {
  return {
    "SharedCacheLayer",
    1,
    {
      {"query", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "q_strides", "q_offset", ""},
      {"key_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"value_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"kv_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"cos", {"factor", {ElementType::float32}}, {{"angle_rows", 0, 2147483647, 0}, {"angle_columns", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"sin", {"factor", {ElementType::float32}}, {{"angle_rows", 0, 2147483647, 0}, {"angle_columns", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"q_norm", {"factor", {ElementType::float32}}, {{"q_norm_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"rows", {ElementType::int64, ElementType::int32}}, {{"rows", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
    },
    {
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", "", false},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache", false},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache", false},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", "", false},
      {"q_strides", false, std::nullopt, 0, 2147483647, 3, "", "", false},
      {"q_offset", false, 0, 0, 2147483647, 0, "", "", false},
      {"q_epsilon", true, std::nullopt, 0, 3.4028234663852886e+38, 0, "", "", false},
      {"rotary_size", false, 0, 0, 2147483647, 0, "", "", false},
      {"interleaved", false, 0, 0, 1, 0, "", "", false},
    },
  };
}

inline OpSchema LatentLayer_v1() {
  return {
    "LatentLayer",
    1,
    {
      {"q", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"latent_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"row", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"rows", {ElementType::int64, ElementType::int32}}, {{"rows", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"tree_mask", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}, {"words", 1, 2147483647, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"latent_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"latent_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", "latent_cache"},
    },
    {
      {"latent_size", false, std::nullopt, 1, 1024, 0, "", "", true},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", true},
      {"cache_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "latent_cache", false},
      {"window", false, 0, 0, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema HybridLatentLayer_v1() {
  return {
    "HybridLatentLayer",
    1,
    {
      {"q", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"latent_cache", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"row", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"slot_mapping", {"index", {ElementType::int32}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"logit_rows", {"rows", {ElementType::int64, ElementType::int32}}, {{"rows", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"seq_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"cu_seqlens_q", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 1}}, true, "", "", "", ""},
      {"block_table", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}, {"table_width", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"own_schedule", {"schedule", {ElementType::int32}}, {{"tokens", 0, 2147483647, 1024}, {"own_schedule_width", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"prefix_lens", {"index", {ElementType::int32}}, {{"batch", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"own_q", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"query_size", 1, 1024, 0}}, true, "", "", "", ""},
      {"k_nope", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"nope_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"v", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"latent_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"latent_cache_out", {"cache", {ElementType::float32, ElementType::float16, ElementType::bfloat16, ElementType::int8, ElementType::float8_e4m3fn}}, {{"num_blocks", 0, 2147483647, 0}, {"block_size", 1, 2147483647, 0}, {"1", 1, 1, 0}, {"key_size", 1, 1024, 0}}, true, "", "", "", "latent_cache"},
      {"own_output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"num_heads", 1, 2147483647, 0}, {"value_size", 1, 1024, 0}}, true, "", "", "", ""},
    },
    {
      {"latent_size", false, std::nullopt, 1, 1024, 0, "", "", true},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "", true},
      {"cache_scale", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", "latent_cache", false},
    },
  };
}

inline OpSchema WeightMatMul_v1() {
  return {
    "WeightMatMul",
    1,
    {
      {"input", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"input_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"weights_0", {"weight_0", {ElementType::int8, ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"weights_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"scales_0", {"scale", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"scales_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"zero_points_0", {"bytes", {ElementType::int8}}, {{"zero_points_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"weights_1", {"weight_1", {ElementType::int8, ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"weights_1_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
      {"scales_1", {"scale", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"scales_1_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
      {"zero_points_1", {"bytes", {ElementType::int8}}, {{"zero_points_1_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
      {"weights_2", {"weight_2", {ElementType::int8, ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"weights_2_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
      {"scales_2", {"scale", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"scales_2_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
      {"zero_points_2", {"bytes", {ElementType::int8}}, {{"zero_points_2_size", 0, 9007199254740992, 0}}, false, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"output_size", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"input_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"output_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"output_size_1", false, 0, 0, 2147483647, 0, "", "", false},
      {"output_size_2", false, 0, 0, 2147483647, 0, "", "", false},
      {"transposed", false, 0, 0, 1, 0, "", "", false},
      {"has_zero_points", false, 0, 0, 1, 0, "", "", false},
      {"type_0", false, std::nullopt, 0, 4, 0, "", "", false},
      {"block_size_0", false, std::nullopt, 1, 2147483647, 0, "", "", false},
      {"type_1", false, std::nullopt, 0, 4, 0, "", "", false},
      {"block_size_1", false, std::nullopt, 1, 2147483647, 0, "", "", false},
      {"type_2", false, std::nullopt, 0, 4, 0, "", "", false},
      {"block_size_2", false, std::nullopt, 1, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema ExpertMatMul_v1() {
  return {
    "ExpertMatMul",
    1,
    {
      {"input", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"token_rows", 1, 2147483647, 0}, {"input_size", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"chosen", {"choice", {ElementType::int64}}, {{"tokens", 0, 2147483647, 0}, {"top_k", 1, 2147483647, 0}}, true, "", "", "", ""},
      {"weights_0", {"weight_0", {ElementType::int8, ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"weights_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"scales_0", {"scale", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"scales_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"zero_points_0", {"bytes", {ElementType::int8}}, {{"zero_points_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"top_k", 1, 2147483647, 0}, {"output_size", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"num_experts", false, std::nullopt, 1, 8192, 0, "", "", true},
      {"input_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"output_size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"has_zero_points", false, 0, 0, 1, 0, "", "", false},
      {"type_0", false, std::nullopt, 0, 4, 0, "", "", false},
      {"block_size_0", false, std::nullopt, 1, 2147483647, 0, "", "", false},
    },
  };
}

inline OpSchema WeightRows_v1() {
  return {
    "WeightRows",
    1,
    {
      {"indices", {"choice", {ElementType::int64}}, {{"tokens", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"like", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"like_size", 0, 2147483647, 0}}, true, "", "", "", ""},
      {"weights_0", {"weight_0", {ElementType::int8, ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"weights_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"scales_0", {"scale", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"scales_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
      {"zero_points_0", {"bytes", {ElementType::int8}}, {{"zero_points_0_size", 0, 9007199254740992, 0}}, true, "", "", "", ""},
    },
    {
      {"output", {"activation", {ElementType::float32, ElementType::float16, ElementType::bfloat16}}, {{"tokens", 0, 2147483647, 0}, {"size", 1, 2147483647, 0}}, true, "", "", "", ""},
    },
    {
      {"table_rows", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"size", false, std::nullopt, 1, 2147483647, 0, "", "", true},
      {"has_zero_points", false, 0, 0, 1, 0, "", "", false},
      {"type_0", false, std::nullopt, 0, 4, 0, "", "", false},
      {"block_size_0", false, std::nullopt, 1, 2147483647, 0, "", "", false},
    },
  };
}

inline std::vector<OpSchema> fused() {
  return {
    AttentionSchedule_v1(),
    AttentionLayer_v1(),
    SharedCacheLayer_v1(),
    LatentLayer_v1(),
    HybridLatentLayer_v1(),
    WeightMatMul_v1(),
    ExpertMatMul_v1(),
    WeightRows_v1(),
  };
}

}  // namespace kvplug::ort::schemas
