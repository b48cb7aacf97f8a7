#include "ort/ops.h"

#include <cmath>

#include "cpu/attention.h"
#include "cpu/cache_write.h"
#include "cpu/merge.h"
#include "ort/cache_copy.h"
#include "ort/indices.h"

namespace kvplug::ort {
namespace {

void check_groups(const Call& call, const char* query, const char* keys, const char* advice = "") {
  if (const int64_t heads = call.size("num_heads"), kv_heads = call.size("kv_heads"); heads % kv_heads) {
    refuse(query, " has ", heads, " heads, which is not a multiple of ", keys, "'s ", kv_heads, " KV heads.", advice);
  }
}

void check_masks(const Call& call) {
  const char* mask = call.attributes.integer("window") ? "window" : call.find("tree_mask") ? "tree_mask" : nullptr;
  if (mask && !call.attributes.integer("causal")) refuse("causal is 0, so there can be no ", mask, ".");
}

// Checks and reads what the attention ops have in common. The caller adds the keys and values.
cpu::Attention read_attention(const Call& call, const char* query,
                              void (*check_step)(const Call&, const cpu::Sequences&)) {
  const auto indices = [&](const char* name) { return call.find(name) ? call.input(name).as<int32_t>() : nullptr; };
  const cpu::Sequences sequences{
      .batch = call.size("batch"),
      .table_width = call.size("table_width"),
      .block_table = indices("block_table"),
      .cu_seqlens_q = indices("cu_seqlens_q"),
      .seq_lens = indices("seq_lens"),
      .cu_seqlens_k = indices("cu_seqlens_k"),
      .cache_offsets = indices("cache_offsets"),
  };
  check_masks(call);
  check_step(call, sequences);
  const std::vector<float>& scale = call.attributes.floats("scale");
  return {
      .query = call.token_rows(query),
      .tokens = call.size("tokens"),
      .heads = call.size("num_heads"),
      .sequences = sequences,
      .causal = bool(call.attributes.integer("causal")),
      .window = call.attributes.integer("window"),
      .tree_mask = indices("tree_mask"),
      .tree_words = call.find("tree_mask") ? call.size("words") : 0,
      .scale = scale.empty() ? float(1 / std::sqrt(double(call.size("key_size")))) : scale[0],
      .output_type = call.output_type(),
      .output = call.output("output"),
      .lse = static_cast<float*>(call.output("lse")),
  };
}

cpu::KeyRows packed_rows(const Call& call, const char* name, const char* scale) {
  const Tensor& found = call.input(name);
  const int64_t size = found.shape[2], head_bytes = size * element_bytes(found.type);
  return {
      .data = found.as<char>(),
      .type = found.type,
      .size = size,
      .block_size = 0,
      .row_bytes = found.shape[1] * head_bytes,
      .head_bytes = head_bytes,
      .scales = call.attributes.floats(scale),
  };
}

}  // namespace

void reshape_and_cache(const Call& call, const cpu::Executor& executor) {
  const int32_t* slots = call.input("slot_mapping").as<int32_t>();
  const int64_t tokens = call.size("tokens");
  check_slots(slots, tokens, call.size("num_blocks") * call.size("block_size"));

  // Both outputs are asked for first: that can fail, and then neither cache may have been written.
  void* keys = call.output("key_cache_out");
  void* values = call.output("value_cache_out");
  const auto write = [&](const char* source, const char* name, const char* scales, void* output) {
    cpu::Cache cache = call.cache(name, scales);
    copy_unless_in_place(call, name, output);
    cache.data = output;
    cpu::write_cache(executor, call.token_rows(source), cache, slots, tokens);
  };
  write("key", "key_cache", "k_scales", keys);
  if (call.find("value")) write("value", "value_cache", "v_scales", values);
}

void xqa_attention(const Call& call, const cpu::Executor& executor) {
  check_groups(call, "query", "key_cache", " The cache must be [num_blocks, block_size, kv_heads, key_size].");
  cpu::Attention attention = read_attention(call, "query", check_paged_step);
  attention.kv_heads = call.size("kv_heads");
  attention.keys = call.cache("key_cache", "k_scales").slice(0, call.size("key_size"));
  attention.values = call.cache("value_cache", "v_scales").slice(0, call.size("value_size"));
  attention.softcap = call.attributes.floats("softcap")[0];
  if (call.attributes.length("sinks")) attention.sinks = call.attributes.floats("sinks").data();
  cpu::attend(executor, attention);
}

void mla_prefill(const Call& call, const cpu::Executor& executor) {
  check_groups(call, "q", "k_nope");
  const int64_t key_size = call.size("key_size"), nope_size = call.size("nope_size"), row_size = call.size("row_size");
  const int64_t rotary = key_size - nope_size;
  if (rotary < 1 || rotary > row_size) {
    refuse("q's heads have ", key_size, " values, but must have k_nope's ", nope_size,
           " and then a rotary part of 1 to ", row_size, ", the size of a row of latent_cache.");
  }
  cpu::Attention attention = read_attention(call, "q", check_packed_step);
  attention.kv_heads = call.size("kv_heads");
  attention.keys = packed_rows(call, "k_nope", "k_scale");
  attention.values = packed_rows(call, "v", "v_scale");
  attention.rotary = call.cache("latent_cache", "cache_scale").slice(row_size - rotary, rotary);
  attention.scale *= call.attributes.floats("q_scale")[0];
  cpu::attend(executor, attention);
}

void mla_decode(const Call& call, const cpu::Executor& executor) {
  const int64_t key_size = call.size("key_size"), latent_size = call.size("latent_size");
  if (latent_size > key_size) {
    refuse("attribute latent_size is ", latent_size, ", but a row of latent_cache has ", key_size, " values.");
  }
  const cpu::Cache cache = call.cache("latent_cache", "cache_scale");
  cpu::Attention attention = read_attention(call, "q", check_paged_step);
  attention.keys = cache.slice(0, key_size);
  attention.values = cache.slice(0, latent_size);
  cpu::attend(executor, attention);
}

void merge_attention(const Call& call, const cpu::Executor& executor) {
  const auto side = [&](const char* output, const char* lse) {
    return cpu::Merge::Side{call.input(output).data, call.input(lse).as<float>()};
  };
  const cpu::Merge merge{
      .type = call.input("output_a").type,
      .rows = call.size("tokens") * call.size("num_heads"),
      .size = call.size("value_size"),
      .sides = {side("output_a", "lse_a"), side("output_b", "lse_b")},
      .output = call.output("output"),
      .lse = static_cast<float*>(call.output("lse")),
  };
  cpu::merge_attention(executor, merge);
}

}  // namespace kvplug::ort
