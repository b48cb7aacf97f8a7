#include "ort/ops.h"

#include <cmath>
#include <cstring>

#include "cpu/attention.h"
#include "cpu/cache_write.h"
#include "cpu/merge.h"
#include "ort/cache_copy.h"
#include "ort/indices.h"

namespace kvplug::ort {

void reshape_and_cache(const Call& call, const cpu::Runner& runner) {
  const int32_t* slots = call.input("slot_mapping").as<int32_t>();
  const int64_t tokens = call.size("tokens");
  check_slots(slots, tokens, call.size("num_blocks") * call.size("block_size"));

  // Both outputs are asked for first: that can fail, and then neither cache may have been written.
  void* keys = call.output("key_cache_out");
  void* values = call.output("value_cache_out");
  const auto write = [&](const char* source, const char* name, const char* scales, void* output) {
    cpu::Cache cache = call.cache(name, scales);
    const int64_t bytes = call.input(name).elements() * element_bytes(cache.type);
    if (output != cache.data && bytes) {
      note_cache_copy(call.context());
      std::memmove(output, cache.data, bytes);
    }
    cache.data = output;
    cpu::write_cache(runner, call.token_rows(source), cache, slots, tokens);
  };
  write("key", "key_cache", "k_scales", keys);
  if (call.find("value")) write("value", "value_cache", "v_scales", values);
}

void xqa_attention(const Call& call, const cpu::Runner& runner) {
  const Attributes& attributes = call.attributes;
  const int64_t tokens = call.size("tokens"), heads = call.size("num_heads"), kv_heads = call.size("kv_heads");
  const int64_t window = attributes.integer("window");
  const bool causal = attributes.integer("causal");
  const Tensor* tree = call.find("tree_mask");
  if (heads % kv_heads) {
    refuse("query has ", heads, " heads, which is not a multiple of key_cache's ", kv_heads,
           " KV heads. The cache must be [num_blocks, block_size, kv_heads, key_size].");
  }
  if (!causal && (window || tree)) refuse("causal is 0, so there can be no window and no tree_mask.");

  const cpu::Sequences sequences{call.size("batch"), call.size("table_width"), call.input("block_table").as<int32_t>(),
                                 call.input("seq_lens").as<int32_t>(), call.input("cu_seqlens_q").as<int32_t>()};
  check_bounds(sequences, tokens);
  check_sequences(sequences, call.size("num_blocks"), call.size("block_size"), causal, window);

  const std::vector<float>&scale = attributes.floats("scale"), &sinks = attributes.floats("sinks");
  cpu::attend(runner, {
                          .query = call.token_rows("query"),
                          .tokens = tokens,
                          .heads = heads,
                          .keys = call.cache("key_cache", "k_scales"),
                          .values = call.cache("value_cache", "v_scales"),
                          .sequences = sequences,
                          .causal = causal,
                          .window = window,
                          .tree_mask = tree ? tree->as<int32_t>() : nullptr,
                          .tree_words = tree ? call.size("words") : 0,
                          .scale = scale.empty() ? float(1 / std::sqrt(double(call.size("key_size")))) : scale[0],
                          .softcap = attributes.floats("softcap")[0],
                          .sinks = sinks.empty() ? nullptr : sinks.data(),
                          .output = call.output("output"),
                          .lse = static_cast<float*>(call.output("lse")),
                      });
}

void merge_attention(const Call& call, const cpu::Runner& runner) {
  const auto side = [&](const char* output, const char* lse) {
    return cpu::Merge::Side{call.input(output).data, call.input(lse).as<float>()};
  };
  cpu::merge_attention(runner, {
                                   .type = call.input("output_a").type,
                                   .rows = call.size("tokens") * call.size("num_heads"),
                                   .size = call.size("value_size"),
                                   .sides = {side("output_a", "lse_a"), side("output_b", "lse_b")},
                                   .output = call.output("output"),
                                   .lse = static_cast<float*>(call.output("lse")),
                               });
}

}  // namespace kvplug::ort
