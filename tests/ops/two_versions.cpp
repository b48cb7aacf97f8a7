// A library with two versions of MergeAttention, on the real adapter. Each fills its outputs with its version number.
#include "ort/attributes.cpp"
#include "ort/call.cpp"
#include "ort/cpu_op.cpp"
#include "ort/custom_op.cpp"
#include "ort/inference.cpp"

namespace kvplug {

const cpu::Kernels& cpu::select_kernels() {
  static const Kernels none{};
  return none;
}

namespace ort {

template <int kVersion>
void write_version(const Call& call, const cpu::Executor&) {
  const int64_t rows = call.size("tokens") * call.size("num_heads");
  std::fill_n(static_cast<float*>(call.output("output")), rows * call.size("value_size"), kVersion);
  std::fill_n(static_cast<float*>(call.output("lse")), rows, kVersion);
  if (kVersion == 2) std::fill_n(static_cast<float*>(call.output("weight")), rows, kVersion);
}

extern "C" Status* RegisterCustomOps(SessionOptions* options, const ApiBase* base) {
  api_table = base->get_api(kApiVersion);
  return guarded("kvplug", [&] {
    Domain* domain;
    expect(CreateCustomOpDomain("kvplug", &domain));
    expect(CustomOpDomain_Add(domain, new CpuOp({{schemas::MergeAttention_v1(), write_version<1>},
                                                 {schemas::MergeAttention_v2(), write_version<2>}})));
    expect(AddCustomOpDomain(options, domain));
  });
}

}  // namespace ort
}  // namespace kvplug
