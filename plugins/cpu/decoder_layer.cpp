#include "cpu/decoder_layer.h"

#include "cpu/cache_write.h"

namespace kvplug::cpu {
namespace {

// A token's keys go to the cache while its rotated row is still in the L1 cache.
void add_cache_write(Pipeline& pipeline, const DecoderLayer& layer) {
  const Cache &keys = layer.key_cache, &values = layer.value_cache;
  const int64_t width = layer.attention.query.token_stride;
  float* first_key = layer.qkv.output + layer.attention.heads * keys.size;
  const TokenRows new_keys{first_key, ElementType::float32, width, keys.size};
  const TokenRows new_values{first_key + keys.kv_heads * keys.size, ElementType::float32, width, values.size};
  const auto write = [=, &layer, &kernels = pipeline.kernels()](int64_t first, int64_t end) {
    matmul::rotate_rows(kernels, layer.rotation, layer.qkv.output, width, first, end);
    write_tokens(kernels, new_keys, layer.key_cache, layer.slots, layer.qkv.count, first, end);
    write_tokens(kernels, new_values, layer.value_cache, layer.slots, layer.qkv.count, first, end);
  };
  pipeline.add(matmul::for_rows(layer.qkv.count, write));
}

void add_selection(Pipeline& pipeline, const DecoderLayer& layer) {
  const auto copy = [&layer](int64_t first, int64_t end) {
    const auto& [tokens, attended, residual] = *layer.selection;
    const int64_t width = layer.projection.matrices[0].inputs(), hidden = layer.projection.matrices[0].outputs();
    for (int64_t i = first; i < end; ++i) {
      std::copy_n(static_cast<const float*>(layer.attention.output) + tokens[i] * width, width, attended + i * width);
      std::copy_n(layer.qkv.rows + tokens[i] * hidden, hidden, residual + i * hidden);
    }
  };
  pipeline.add(matmul::for_rows(std::ssize(layer.selection->tokens), copy));
}

}  // namespace

void run_layer(Pipeline& pipeline, const DecoderLayer& layer) {
  matmul::add_stages(pipeline, layer.qkv);
  add_cache_write(pipeline, layer);

  // A worker starts with the tokens whose other stages it runs, since their rows are in its own cache.
  AttentionTasks attention(pipeline.kernels(), layer.attention, pipeline.threads());
  pipeline.add(Loop(attention.count(), [&](int64_t task) { attention.run(task); }), attention.count());

  if (layer.selection) add_selection(pipeline, layer);
  matmul::add_stages(pipeline, layer.projection);
  if (layer.mlp) matmul::add_stages(pipeline, *layer.mlp);
  pipeline.run();
}

}  // namespace kvplug::cpu
