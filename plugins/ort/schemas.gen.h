// Written by tools/generate.py from py_plugins/kvplug/ops. Do not edit.
// clang-format off
#pragma once

#include "ort/schema.h"

namespace kvplug::ort::schemas {

inline OpSchema ReshapeAndCache() {
  return {
    "ReshapeAndCache",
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
      {"has_value", false, 1, 0, 1, 0, "", ""},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache"},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache"},
      {"k_strides", false, std::nullopt, 0, 2147483647, 3, "", ""},
      {"k_offset", false, 0, 0, 2147483647, 0, "", ""},
      {"v_strides", false, std::nullopt, 0, 2147483647, 3, "", ""},
      {"v_offset", false, 0, 0, 2147483647, 0, "", ""},
    },
  };
}

inline OpSchema XQAAttention() {
  return {
    "XQAAttention",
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
      {"causal", false, 1, 0, 1, 0, "", ""},
      {"scale", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "", ""},
      {"window", false, 0, 0, 2147483647, 0, "", ""},
      {"softcap", true, 0.0, 0, 3.4028234663852886e+38, 0, "", ""},
      {"sinks", true, std::nullopt, -3.4028234663852886e+38, 3.4028234663852886e+38, 0, "num_heads", ""},
      {"k_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "key_cache"},
      {"v_scales", true, 1.0, -3.4028234663852886e+38, 3.4028234663852886e+38, 1, "kv_heads", "value_cache"},
      {"return_lse", false, 0, 0, 1, 0, "", ""},
      {"q_strides", false, std::nullopt, 0, 2147483647, 3, "", ""},
      {"q_offset", false, 0, 0, 2147483647, 0, "", ""},
      {"num_heads", false, std::nullopt, 1, 2147483647, 0, "", ""},
    },
  };
}

inline OpSchema MergeAttention() {
  return {
    "MergeAttention",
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

}  // namespace kvplug::ort::schemas
