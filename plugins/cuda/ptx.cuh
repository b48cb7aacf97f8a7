// Wrappers for the PTX that CUDA C++ cannot express. No kernel includes a CUDA header, so NVRTC needs no toolkit.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define INLINE __device__ __forceinline__

constexpr u32 kAllLanes = 0xffffffff;

// Volatile, so that values derived from it are computed where they are used. Hoisted out of a loop, they would spill.
INLINE u32 thread_index() {
  u32 index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

INLINE u32 lane_index() { return thread_index() % 32; }
INLINE u32 warp_index() { return thread_index() / 32; }
INLINE float minus_infinity() { return __uint_as_float(0xff800000); }
INLINE float not_a_number() { return __uint_as_float(0x7fffffff); }
INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

INLINE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// If `present` is false, the source is not touched and zeros are written.
template <int kBytes>
INLINE void cp_async(u32 to, const void* from, bool present) {
  const int read = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(read) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(read), "n"(kBytes)
                 : "memory");
  }
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsLeft>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// In assembly, because the compiler splits some vector stores, and the pieces then have bank conflicts.
INLINE void store_shared(u32 to, float a, float b) {
  asm volatile("st.shared.v2.f32 [%0], {%1,%2};" ::"r"(to), "f"(a), "f"(b) : "memory");
}

INLINE void store_shared(u32 to, float a, float b, float c, float d) {
  asm volatile("st.shared.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(to), "f"(a), "f"(b), "f"(c), "f"(d) : "memory");
}

INLINE void store_shared(u32 to, const u32 (&words)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
               "r"(words[3])
               : "memory");
}

INLINE void store_global(void* to, uint4 word) {
  asm volatile("st.global.v4.u32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(word.x), "r"(word.y), "r"(word.z), "r"(word.w)
               : "memory");
}

#define LOAD_MATRICES(name, modifier)                                                        \
  INLINE void name(u32(&to)[4], u32 address) {                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0,%1,%2,%3}, [%4];" \
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                        \
                 : "r"(address));                                                            \
  }                                                                                          \
  INLINE void name(u32(&to)[2], u32 address) {                                               \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0,%1}, [%2];"       \
                 : "=r"(to[0]), "=r"(to[1])                                                  \
                 : "r"(address));                                                            \
  }
LOAD_MATRICES(load_matrices, "")
LOAD_MATRICES(load_matrices_transposed, ".trans")

// A named barrier, from 1 to 15, for kWarps warps.
template <int kWarps>
INLINE void sync_warps(u32 barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(32 * kWarps) : "memory");
}

// Increments a semaphore and returns its old value. It releases what the block wrote before its last barrier, and
// acquires what earlier arrivals released.
INLINE u32 arrive(u32* semaphore) {
  u32 earlier;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(earlier) : "l"(semaphore) : "memory");
  return earlier;
}

// Programmatic dependent launch: from sm_90 a kernel can start while the previous one runs, which hides the launch
// latency. Every thread of such a kernel calls this before touching global memory. It waits until the previous kernel
// has finished, and only then lets the next one start, so that no more than one launch holds resources while it waits.
INLINE void follow_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
