// The tensor-core kernel's tiles and shared memory. kvplug/cuda/plans/tiling.py chooses the numbers.
#pragma once

#include "attention/mma.cuh"
#include "attention/params.cuh"
#include "attention/tile.cuh"

constexpr int kKeySize = KEY_SIZE, kValueSize = VALUE_SIZE, kStages = STAGES;

// The block's warps form a grid. Decode spreads them over the keys, and prefill over the rows.
constexpr int kRowWarps = ROW_WARPS, kKeyWarps = KEY_WARPS, kWarpRows = WARP_ROWS, kWarpKeys = WARP_KEYS;
constexpr int kWarps = kRowWarps * kKeyWarps, kThreads = 32 * kWarps;
constexpr int kTileRows = kRowWarps * kWarpRows, kTileKeys = kKeyWarps * kWarpKeys;

// 8-bit values widen to float16 cheaply and exactly, so over such a cache the products are float16 for any query.
template <bool kWidened>
struct OperandOf {
  using Type = Activation;
};
template <>
struct OperandOf<true> {
  using Type = float16;
};
using Operand = OperandOf<kQuantised<Cache>>::Type;
constexpr bool kRescalesQuery = !kSame<Operand, Activation>;

using Queries = Fragments<Operand, kKeySize>;
using Keys = Fragments<Cache, kKeySize>;
using Values = Fragments<Cache, kValueSize>;

// Eight more columns put the rows that a warp stores together in different banks.
constexpr int kOutputPitch = 16 * Values::kBlocks + 8;

struct Stage {
  u8 keys[kTileKeys * Keys::kRowBytes];
  u8 values[kTileKeys * Values::kRowBytes];
};

struct Shared {
  union {
    struct {
      u8 queries[kTileRows * Queries::kRowBytes];
      Stage stages[kStages];
      float query_scales[kTileRows];
    } in;
    struct {
      float outputs[kKeyWarps * kTileRows * kOutputPitch];
      float2 sums[kKeyWarps * kTileRows];
    } out;
  };
  // Read from here when needed, it leaves the registers to the accumulators.
  Tile tile;
  u32 drawn;
};
static_assert(sizeof(Shared) == SHARED_BYTES);
