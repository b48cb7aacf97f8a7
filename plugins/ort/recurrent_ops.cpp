#include "ort/recurrent_ops.h"

#include <cmath>

#include "cpu/recurrent/recurrent.h"
#include "ort/cache_copy.h"
#include "ort/indices.h"

namespace kvplug::ort {
namespace {

cpu::recurrent::Slots read_slots(const Call& call) {
  const cpu::recurrent::Slots slots{
      .batch = call.size("batch"),
      .cu_seqlens_q = call.input("cu_seqlens_q").as<int32_t>(),
      .initial = call.input("initial_state_slots").as<int32_t>(),
      .mapping = call.input("state_slot_mapping").as<int32_t>(),
  };
  check_state_slots(call, slots);
  return slots;
}

// Returns the output pool, with the input's states in it.
float* writable_pool(const Call& call) {
  void* pool = call.output("state_out");
  copy_unless_in_place(call, "state", pool);
  return static_cast<float*>(pool);
}

}  // namespace

void causal_conv1d(const Call& call, const cpu::Executor& executor) {
  const int64_t kernel_size = call.size("kernel_size");
  const int64_t dilation = call.attributes.integer("dilation");
  if (const int64_t needed = (kernel_size - 1) * dilation; call.size("history") != needed) {
    refuse("state holds ", call.size("history"), " inputs in a slot, but a kernel of ", kernel_size,
           " with a dilation of ", dilation, " needs ", needed, ".");
  }
  const cpu::recurrent::Convolution convolution{
      .type = call.output_type(),
      .tokens = call.size("tokens"),
      .channels = call.size("channels"),
      .kernel_size = kernel_size,
      .dilation = dilation,
      .input = call.input("input").data,
      .weight = call.input("weight").data,
      .bias = call.find("bias") ? call.input("bias").data : nullptr,
      .silu = bool(call.attributes.integer("silu")),
      .slots = read_slots(call),
      .output = call.output("output"),
      .pool = writable_pool(call),
  };
  cpu::recurrent::convolve(executor, convolution);
}

void gated_linear_attention(const Call& call, const cpu::Executor& executor) {
  const int64_t key_heads = call.size("key_heads");
  const int64_t value_heads = call.size("value_heads");
  if (value_heads % key_heads) {
    refuse("value has ", value_heads, " heads, which is not a multiple of key's ", key_heads, " heads.");
  }
  const std::vector<float>& scale = call.attributes.floats("scale");
  const cpu::recurrent::LinearAttention attention{
      .type = call.output_type(),
      .tokens = call.size("tokens"),
      .key_heads = key_heads,
      .value_heads = value_heads,
      .key_size = int(call.size("key_size")),
      .value_size = int(call.size("value_size")),
      .query = call.input("query").data,
      .key = call.input("key").data,
      .value = call.input("value").data,
      .log_decay = call.input("log_decay").as<float>(),
      .beta = call.find("beta") ? call.input("beta").as<float>() : nullptr,
      .scale = scale.empty() ? float(1 / std::sqrt(double(call.size("key_size")))) : scale[0],
      .l2_norm = bool(call.attributes.integer("l2_norm")),
      .slots = read_slots(call),
      .output = call.output("output"),
      .pool = writable_pool(call),
  };
  cpu::recurrent::attend(executor, attention);
}

}  // namespace kvplug::ort
