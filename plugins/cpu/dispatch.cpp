#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

#ifdef KVPLUG_X86
#include <cpuid.h>
#elif defined(KVPLUG_ARM) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace kvplug::cpu {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

namespace matmul {
extern const Kernels portable_kernels, avx2_kernels, avxvnni_kernels, avx512_kernels, avx512vnni_kernels, neon_kernels,
    neondot_kernels;
}

namespace {

Kernels combined(const char* name, Kernels attention, const matmul::Kernels& matmul) {
  attention.name = name;
  attention.matmul = &matmul;
  return attention;
}

#ifdef KVPLUG_X86
Kernels with_vnni(const char* name, Kernels attention, const matmul::Kernels& matmul) {
  attention.has_short_dot = true;
  return combined(name, attention, matmul);
}

void add_avx512(std::vector<Kernels>& found) {
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
      !__builtin_cpu_supports("avx512vl")) {
    return;
  }
  if (__builtin_cpu_supports("avx512vnni")) {
    found.push_back(with_vnni("avx512vnni", avx512_kernels, matmul::avx512vnni_kernels));
    // These suit Zen 4 and 5. By cpufp's published tables, the BF16 instruction has twice float32's rate there, but
    // half of it on Sapphire Rapids. Winograd's inner product needs pipes that add while others multiply.
    if (__builtin_cpu_supports("avx512bf16")) {
      Kernels zen = with_vnni("avx512bf16", avx512_kernels, matmul::avx512vnni_kernels);
      zen.has_bf16_dot = true;
      zen.has_spare_adders = true;
      found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), zen);
    }
  }
  found.push_back(combined("avx512", avx512_kernels, matmul::avx512_kernels));
}

void add_native(std::vector<Kernels>& found) {
  constexpr unsigned avx_vnni = 1 << 4;
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  // Unlike cpuid, __builtin_cpu_supports also asks whether the operating system saves the registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !(ecx & bit_F16C)) return;
  add_avx512(found);
  if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & avx_vnni)) {
    found.push_back(with_vnni("avxvnni", avx2_kernels, matmul::avxvnni_kernels));
  }
  found.push_back(combined("avx2", avx2_kernels, matmul::avx2_kernels));
}
#elif defined(KVPLUG_ARM)
void add_native(std::vector<Kernels>& found) {
#ifdef __linux__
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  const bool has_dot_product = true;  // as every Mac has
#endif
  if (has_dot_product) found.push_back(combined("neondot", neon_kernels, matmul::neondot_kernels));
  found.push_back(combined("neon", neon_kernels, matmul::neon_kernels));  // every AArch64 CPU has it
}
#else
void add_native(std::vector<Kernels>&) {}
#endif

// Sessions refer to these until the process ends.
const std::vector<Kernels>& runnable() {
  static const auto* const found = [] {
    auto* all = new std::vector<Kernels>;
    add_native(*all);
    all->push_back(combined("portable", portable_kernels, matmul::portable_kernels));
    return all;
  }();
  return *found;
}

}  // namespace

const char* available_kernels() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels& kernels : runnable()) joined += (joined.empty() ? "" : " ") + std::string(kernels.name);
    return joined;
  }();
  return names.c_str();
}

const Kernels& select_kernels() {
  const char* forced = std::getenv("KVPLUG_CPU_ISA");
  if (!forced || !*forced) return runnable().front();
  for (const Kernels& kernels : runnable()) {
    if (std::string(forced) == kernels.name) return kernels;
  }
  throw std::invalid_argument("KVPLUG_CPU_ISA is '" + std::string(forced) +
                              "', but this CPU runs only these kernels: " + available_kernels() + ".");
}

}  // namespace kvplug::cpu
