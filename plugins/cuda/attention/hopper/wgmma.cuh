// wgmma: asynchronous matmuls that a warpgroup of four warps issues together. Each warp has 16 of the 64 rows, in the
// fragment layout of mma.cuh.
#pragma once

#include "attention/mma.cuh"
#include "attention/work.cuh"

constexpr int kGroupWarps = 4, kGroupThreads = 32 * kGroupWarps, kGroupRows = 64;

// A matrix in shared memory, as the low word of its descriptor.
struct Matrix {
  // The high word: eight rows take 1,024 bytes, and are swizzled over 128.
  static constexpr u32 kLayout = 1024 / 16 | 1 << 30;

  u32 word;

  INLINE Matrix plus(u32 bytes) const { return {word + bytes / 16}; }
};

// Rows of 16-bit elements as wgmma reads them: in panels of 64 columns, each Swizzled<128> and aligned to 1,024 bytes.
template <int kRows, int kColumns>
struct Panels {
  static constexpr int kRowCount = kRows, kBlocks = ceil_div(kColumns, 16), kRowBytes = 32 * kBlocks;
  static constexpr int kPanelBytes = 128 * kRows, kBytes = ceil_div(kColumns, 64) * kPanelBytes;

  static INLINE Matrix matrix(const u8* tile) {
    return {shared_address(tile) / 16 % (1 << 14) | kPanelBytes / 16 << 16};
  }
  static INLINE constexpr u32 column_block(int block) { return block / 4 * kPanelBytes + block % 4 * 32; }
  static INLINE constexpr u32 row_block(int block) { return block * 16 * 128; }
};

// wgmma reads through the async proxy, which sees copies and stores only after this.
INLINE void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler does not know that a wgmma outlasts its instruction. This stops it from moving uses of the registers
// across a fence or a wait.
INLINE void fence_registers(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void fence_registers(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

template <class T, int kCount>
INLINE void fence_registers(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) fence_registers(value);
}

// Must precede a batch of wgmmas, and takes the registers that they use.
template <class... Registers>
INLINE void wgmma_fence(Registers&... registers) {
  (fence_registers(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kGroupsLeft, class... Registers>
INLINE void wgmma_wait(Registers&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
  (fence_registers(registers), ...);
}

// The accumulators of so many columns, as operands and in the instruction's text.
#define SUMS_8(i, half) "+f"(d[i][half][0]), "+f"(d[i][half][1]), "+f"(d[i][half][2]), "+f"(d[i][half][3])
#define SUMS_32(i) SUMS_8(i, 0), SUMS_8(i, 1), SUMS_8(i + 1, 0), SUMS_8(i + 1, 1)
#define SUMS_64 SUMS_32(0), SUMS_32(2)
#define SUMS_128 SUMS_64, SUMS_32(4), SUMS_32(6)
#define SUMS_192 SUMS_128, SUMS_32(8), SUMS_32(10)
#define SUMS_256 SUMS_192, SUMS_32(12), SUMS_32(14)
#define TEN(tens)                                                                                           \
  "%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens \
  "8,%" #tens "9,"
#define TEXT_64 TEN() TEN(1) TEN(2) "%30,%31"
#define TEXT_128 TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63"
#define TEXT_192 TEXT_128 ",%64,%65,%66,%67,%68,%69," TEN(7) TEN(8) "%90,%91,%92,%93,%94,%95"
#define TEXT_256 TEXT_192 ",%96,%97,%98,%99," TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127"

#define WGMMA(columns, before, operands, ...)                      \
  if constexpr (16 * kBlocks == columns && kSame<T, float16>) {    \
    WGMMA_OF("f16.f16", columns, before, operands, __VA_ARGS__);   \
  } else if constexpr (16 * kBlocks == columns) {                  \
    WGMMA_OF("bf16.bf16", columns, before, operands, __VA_ARGS__); \
  }
#define WGMMA_OF(types, columns, before, operands, ...)                                                  \
  asm volatile("{.reg .b64 a, b; " before " wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types \
               " {" TEXT_##columns "}, " operands ";}"                                                   \
               : SUMS_##columns                                                                          \
               : __VA_ARGS__                                                                             \
               : "memory")

// d = a * transposed(b) over 16 of their columns, plus d if kAdds.
template <class T, bool kAdds, int kBlocks>
INLINE void multiply_rows(Sums (&d)[kBlocks], Matrix a, Matrix b) {
  static_assert(kBlocks == 4 || kBlocks == 8);
#define OPERANDS "r"(a.word), "r"(b.word), "n"(Matrix::kLayout), "n"(int{kAdds})
  WGMMA(64, "mov.b64 a, {%32, %34}; mov.b64 b, {%33, %34};", "a, b, %35, 1, 1, 0, 0", OPERANDS)
  WGMMA(128, "mov.b64 a, {%64, %66}; mov.b64 b, {%65, %66};", "a, b, %67, 1, 1, 0, 0", OPERANDS)
#undef OPERANDS
}

// d += a * b, over 16 of b's rows.
template <class T, int kBlocks>
INLINE void multiply_add(Sums (&d)[kBlocks], const u32 (&a)[4], Matrix b) {
  static_assert(kBlocks % 4 == 0 && kBlocks <= 16);
#define OPERANDS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.word), "n"(Matrix::kLayout)
  WGMMA(64, "mov.b64 b, {%36, %37};", "{%32,%33,%34,%35}, b, 1, 1, 1, 1", OPERANDS)
  WGMMA(128, "mov.b64 b, {%68, %69};", "{%64,%65,%66,%67}, b, 1, 1, 1, 1", OPERANDS)
  WGMMA(192, "mov.b64 b, {%100, %101};", "{%96,%97,%98,%99}, b, 1, 1, 1, 1", OPERANDS)
  WGMMA(256, "mov.b64 b, {%132, %133};", "{%128,%129,%130,%131}, b, 1, 1, 1, 1", OPERANDS)
#undef OPERANDS
}
