#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "cpu/kernels.h"

#ifdef KVPLUG_X86
#include <cpuid.h>
#endif

namespace kvplug::cpu {

extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, avx512bf16_kernels, neon_kernels;

namespace {

std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#ifdef KVPLUG_X86
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  // Unlike cpuid, __builtin_cpu_supports also asks whether the operating system saves the registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      found.push_back(&avx512_kernels);
      // By cpufp's published tables, the BF16 instruction has twice float32's rate on Zen 4 and 5, but half of it on
      // Sapphire Rapids.
      if (__builtin_cpu_supports("avx512bf16")) {
        found.insert(__builtin_cpu_is("amd") ? found.begin() : found.end(), &avx512bf16_kernels);
      }
    }
    found.push_back(&avx2_kernels);
  }
#elif defined(KVPLUG_ARM)
  found.push_back(&neon_kernels);  // every AArch64 CPU has it
#endif
  found.push_back(&portable_kernels);
  return found;
}

const std::vector<const Kernels*>& runnable() {
  static const auto found = detect();
  return found;
}

}  // namespace

const char* available_kernels() {
  static const std::string names = [] {
    std::string joined;
    for (const Kernels* kernels : runnable()) joined += (joined.empty() ? "" : " ") + std::string(kernels->name);
    return joined;
  }();
  return names.c_str();
}

const Kernels& select_kernels() {
  const char* forced = std::getenv("KVPLUG_CPU_ISA");
  if (!forced || !*forced) return *runnable().front();
  for (const Kernels* kernels : runnable()) {
    if (std::string(forced) == kernels->name) return *kernels;
  }
  throw std::invalid_argument("KVPLUG_CPU_ISA is '" + std::string(forced) +
                              "', but this CPU runs only these kernels: " + available_kernels() + ".");
}

}  // namespace kvplug::cpu
