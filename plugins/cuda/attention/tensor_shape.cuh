// The tensor-core kernel's tiles and shared memory. kvplug/cuda/plans/tiling.py chooses the numbers.
#pragma once

#include "attention/mma.cuh"
#include "attention/params.cuh"
#include "attention/tile.cuh"

constexpr int kKeySize = KEY_SIZE, kRotarySize = ROTARY_SIZE, kValueSize = VALUE_SIZE, kStages = STAGES;

// The block's warps form a grid. Decode spreads them over the keys, and prefill over the rows. Where one warp's
// registers cannot hold a row's output, they share out the columns of the keys and values, a block each in turn.
constexpr int kRowWarps = ROW_WARPS, kKeyWarps = KEY_WARPS, kColumnWarps = COLUMN_WARPS;
constexpr int kWarpRows = WARP_ROWS, kWarpKeys = WARP_KEYS;
constexpr int kWarps = kRowWarps * kKeyWarps * kColumnWarps, kThreads = 32 * kWarps;
constexpr int kTileRows = kRowWarps * kWarpRows, kTileKeys = kKeyWarps * kWarpKeys;

// 8-bit values widen to float16 cheaply and exactly, so over them the matmuls are float16 for any query.
template <class T>
using Widened = If<kQuantised<T>, float16, T>;

// Columns of the queries and of the keys that have one type. The offsets are those of their tiles in shared memory.
template <class Key, int kColumns, int kQueriesAt, int kKeysAt>
struct KeyPart {
  static constexpr int kSize = kColumns, kQueryOffset = kQueriesAt, kKeyOffset = kKeysAt;
  // sm_89 has the fp8 mma too, but its sums keep only 13 bits.
  static constexpr bool kInFloat8 = __CUDA_ARCH__ >= 900 && kSame<Activation, float8_e4m3fn> && kSame<Key, Activation>;
  static constexpr bool kConvertsQuery = kQuantised<Key> && !kQuantised<Activation>;
  static constexpr bool kRescalesQuery = kConvertsQuery && kSame<Activation, bfloat16>;

  using Operand = If<kInFloat8, float8_pair, Widened<Key>>;
  using Keys = If<kInFloat8, Fragments<Operand, kSize / 2>, Fragments<Key, kSize>>;
  using Queries = If<kInFloat8, Keys, Fragments<If<kConvertsQuery, float16, Activation>, kSize>>;

  static constexpr int kQueriesEnd = kQueryOffset + kTileRows * Queries::kRowBytes;
  static constexpr int kKeysEnd = kKeyOffset + kTileKeys * Keys::kRowBytes;
};

using Main = KeyPart<Stored, kKeySize, 0, 0>;
using Rotary = KeyPart<Cache, kRotarySize, Main::kQueriesEnd, Main::kKeysEnd>;

using Values = Fragments<Stored, kLatent ? kKeySize : kValueSize>;
constexpr int kValueOffset = kLatent ? 0 : Rotary::kKeysEnd;
constexpr int kValueBlocks = ceil_div(kValueSize, 16), kWarpValueBlocks = ceil_div(kValueBlocks, kColumnWarps);

// The spare columns put the rows that a warp stores together in different banks.
constexpr int kOutputPitch = 16 * kWarpValueBlocks * kColumnWarps | (kQuantised<Stored> ? 16 : 8);

struct Stage {
  u8 bytes[kValueOffset + kTileKeys * Values::kRowBytes];
};

struct Shared {
  union {
    struct {
      u8 queries[Rotary::kQueriesEnd];
      Stage stages[kStages];
      float query_scales[kTileRows];
      float4 partial_scores[kColumnWarps > 1 ? kWarps * kWarpRows * kWarpKeys / 4 : 1];
    } in;
    struct {
      float outputs[kKeyWarps * kTileRows * kOutputPitch];
      float2 sums[kKeyWarps * kTileRows];
    } out;
  };
  // Kept here and not in registers, which the accumulators need.
  Tile tile;
  u32 fetched_work;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
