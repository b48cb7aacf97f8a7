// The library's entry points.
#include "cpu/bandwidth.h"
#include "ort/cache_copy.h"
#include "ort/cpu_op.h"
#include "ort/cuda_op.h"
#include "ort/matmul_ops.h"
#include "ort/offered_matrices.h"
#include "ort/planner.h"
#include "ort/recurrent_ops.h"
#include "ort/schemas.gen.h"

#define KVPLUG_EXPORT extern "C" __attribute__((visibility("default")))

namespace kvplug::ort {
namespace {

// Sessions keep pointers to the domain and its ops, so both last as long as the process.
Domain* create_domain() {
  Domain* domain;
  expect(CreateCustomOpDomain("kvplug", &domain));
  const auto add = [&](const std::vector<OpVersion>& versions) {
    expect(CustomOpDomain_Add(domain, new CpuOp(versions)));
    expect(CustomOpDomain_Add(domain, new CudaOp(versions)));
  };
  // Each line lists all the versions of one op, oldest first.
  add({{schemas::ReshapeAndCache_v1(), reshape_and_cache}});
  add({{schemas::XQAAttention_v1(), xqa_attention}});
  add({{schemas::MLAPrefill_v1(), mla_prefill}});
  add({{schemas::MLADecode_v1(), mla_decode}});
  add({{schemas::MergeAttention_v1(), merge_attention}});
  add({{schemas::CausalConv1d_v1(), causal_conv1d}});
  add({{schemas::GatedLinearAttention_v1(), gated_linear_attention}});
  return domain;
}

// The ops of py_plugins/kvplug/ops/fused, which only the CUDA provider runs.
Domain* create_fused_domain() {
  Domain* domain;
  expect(CreateCustomOpDomain("kvplug.fused", &domain));
  for (const OpSchema& schema : schemas::fused()) expect(CustomOpDomain_Add(domain, new CudaOp({{schema, nullptr}})));
  return domain;
}

// The ops of py_plugins/kvplug/ops/cpu, which only the CPU provider runs.
Domain* create_cpu_domain() {
  Domain* domain;
  expect(CreateCustomOpDomain("kvplug.cpu", &domain));
  for (const Op* op : create_matmul_ops()) expect(CustomOpDomain_Add(domain, op));
  return domain;
}

void register_once(SessionOptions* options) {
  // A domain added twice stops the session from loading.
  constexpr const char* mark = "kvplug.registered";
  int registered;
  expect(HasSessionConfigEntry(options, mark, &registered));
  if (registered) return;
  static Domain* const domains[] = {create_domain(), create_fused_domain(), create_cpu_domain()};
  for (Domain* domain : domains) expect(AddCustomOpDomain(options, domain));
  expect(AddSessionConfigEntry(options, mark, "1"));
}

}  // namespace

KVPLUG_EXPORT Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  const void* const* table = base->get_api(kApiVersion);
  api_table = table ? table : base->get_api(1);
  return guarded("kvplug", [&] {
    if (!table) refuse("ONNX Runtime ", base->get_version(), " is too old. Install 1.20 or later.");
    register_once(options);
  });
}

KVPLUG_EXPORT const char* kvplug_available_cpu_kernels() { return cpu::available_kernels(); }

KVPLUG_EXPORT uint32_t kvplug_cache_copies() { return cache_copies; }

KVPLUG_EXPORT uint32_t kvplug_cpu_nodes() { return cpu_nodes; }

KVPLUG_EXPORT void kvplug_set_planner(Planner function) { planner = function; }

KVPLUG_EXPORT int64_t kvplug_packed_bytes(const cpu::matmul::Source* source) {
  const cpu::matmul::Matrix matrix(*source);
  return matrix.panels() * matrix.panel_bytes();
}

// Packs one of `parts` equal shares of a matrix.
KVPLUG_EXPORT void kvplug_pack(const cpu::matmul::Source* source, int64_t part, int64_t parts) {
  const cpu::matmul::Matrix matrix(*source);
  for (int64_t panel = matrix.panels() * part / parts; panel < matrix.panels() * (part + 1) / parts; ++panel) {
    matrix.pack(panel, source->packed + panel * matrix.panel_bytes());
  }
}

KVPLUG_EXPORT void kvplug_offer_matrices(const cpu::matmul::Source* sources, size_t count) {
  offered_matrices = {sources, count};
}

KVPLUG_EXPORT uint64_t kvplug_read_memory(const uint64_t* words, int64_t count) {
  return cpu::read_memory(words, count);
}

// 0 if KVPLUG_CPU_ISA names kernels that this CPU cannot run.
KVPLUG_EXPORT int64_t kvplug_multiply_add(int64_t flops) {
  try {
    return cpu::select_kernels().multiply_add(flops);
  } catch (const std::exception&) {
    return 0;
  }
}

// Null if KVPLUG_CPU_ISA names kernels that this CPU cannot run.
KVPLUG_EXPORT const char* kvplug_selected_cpu_kernels() {
  try {
    return cpu::select_kernels().name;
  } catch (const std::exception&) {
    return nullptr;
  }
}

}  // namespace kvplug::ort
