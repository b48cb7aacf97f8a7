// Filling the tensor-core kernel's shared memory. Eight lanes share a row, so that they cover whole cache lines.
#pragma once

#include "attention/pages.cuh"
#include "attention/tensor_shape.cuh"

// Copies this lane's share of a row, and zeros where the row is padded or absent: a weight of 0 does not stop NaN.
template <class Rows, int kSize, class T>
INLINE void copy_row(u8* tile, int row, const T* from, bool present) {
  constexpr int kBytes = kSize * sizeof(T), kPiece = kBytes % 16 ? 8 : 16;
  const int own = lane_index() % 8 * kPiece;
  const auto to = Rows::Layout::at(row, own);
#pragma unroll
  for (int first = 0; first < Rows::kRowBytes; first += 8 * kPiece) {
    if (first + own >= Rows::kRowBytes) continue;
    const u8* source = reinterpret_cast<const u8*>(from) + own + first;
    cp_async<kPiece>(shared_address(tile) + to.plus(0, first), source, present && first + own < kBytes);
  }
}

// Each warp copies a run of the tile's keys. In decode they are the ones that it goes on to use.
constexpr int kCopiedKeys = kTileKeys / kWarps;
static_assert(kCopiedKeys % 4 == 0 && kCopiedKeys <= 32);

INLINE int own_copied_key() { return warp_index() * kCopiedKeys + lane_index() % kCopiedKeys; }

// `own` is where own_copied_key() of the stage that starts at `tile_key` lies in the cache.
INLINE void copy_stage(const Params& p, const Tile& tile, int tile_key, PagedKey own, Stage& stage) {
  const int own_slot = own.slot(p.step), kv_head = tile.kv_head, first_packed = tile.first_packed_key;
#pragma unroll
  for (int first = 0; first < kCopiedKeys; first += 4) {
    const int key = first + lane_index() / 8;
    const int row = warp_index() * kCopiedKeys + key;
    const int slot = __shfl_sync(kAllLanes, own_slot, key);
    const bool present = slot >= 0;
    const u32 token = !present ? 0 : kPacked ? first_packed + tile_key + row : slot;
    const u64 at = u64{token} * u32(p.step.kv_heads) + u32(kv_head);
    copy_row<Main::Keys, kKeySize>(stage.bytes, row, p.keys + at * kKeySize, present);
    if constexpr (kPacked) {
      const Cache* rotary = p.rotary_keys + u64{u32(max(slot, 0))} * u32(p.rotary_pitch);
      copy_row<Rotary::Keys, kRotarySize>(stage.bytes + Rotary::kKeyOffset, row, rotary, present);
    }
    if constexpr (!kLatent) {
      copy_row<Values, kValueSize>(stage.bytes + kValueOffset, row, p.values + at * kValueSize, present);
    }
  }
}

// Multiplies a bfloat16 row by the power of two that brings it into float16's range, and returns the inverse.
template <int kBlocks>
INLINE float rescale_to_float16(u32 (&pairs)[kBlocks]) {
  u32 exponent = 15;
#pragma unroll
  for (const u32 pair : pairs) exponent = max(exponent, max(pair >> 7 & 0xff, pair >> 23 & 0xff));
#pragma unroll
  for (int half = 4; half; half /= 2) exponent = max(exponent, __shfl_xor_sync(kAllLanes, exponent, half));
  const float factor = __uint_as_float((268 - exponent) << 23);
#pragma unroll
  for (u32& pair : pairs) {
    pair = pack_pair<float16>(__uint_as_float(pair << 16) * factor, __uint_as_float(pair & 0xffff0000) * factor);
  }
  return __uint_as_float((exponent - 14) << 23);
}

// Loads a query through registers, where it is not aligned to 16 bytes or must be permuted for an 8-bit cache.
template <class Part>
INLINE void convert_query(const u16* from, bool present, int row, Shared& shared) {
  using Queries = Part::Queries;
  const int pair = lane_index() % 8;
  u32 pairs[Queries::kBlocks];
#pragma unroll
  for (int block = 0; block < Queries::kBlocks; ++block) {
    const int column = 16 * block + 2 * pair;
    pairs[block] = present && column < Part::kSize ? from[column] | u32{from[column + 1]} << 16 : 0;
  }
  if constexpr (Part::kRescalesQuery) {
    const float scale = rescale_to_float16(pairs);
    if (pair == 0) shared.in.query_scales[row] = scale;
  }
  const auto to = Queries::Layout::at(row, 4 * Part::Keys::query_pair(pair));
#pragma unroll
  for (int block = 0; block < Queries::kBlocks; ++block) {
    *reinterpret_cast<u32*>(shared.in.queries + Part::kQueryOffset + to.plus(0, 32 * block)) = pairs[block];
  }
}

template <class Part>
INLINE void load_query(const Activation* from, bool aligned, bool present, int row, Shared& shared) {
  if (kQuantised<Activation> || (aligned && !Part::kConvertsQuery)) {
    copy_row<typename Part::Queries, Part::kSize>(shared.in.queries + Part::kQueryOffset, row, from, present);
  } else {
    convert_query<Part>(reinterpret_cast<const u16*>(from), present, row, shared);
  }
}

INLINE void load_queries(const Params& p, const Tile& tile, Shared& shared) {
  const bool aligned = p.query_placement.rows_are_aligned(p.query);
#pragma unroll 1
  for (int group = warp_index(); group < kTileRows / 4; group += kWarps) {
    // Every other row, since the swizzle leaves neighbours' stores of 32 bytes in the same banks.
    const int row = group / 2 * 8 + lane_index() / 8 * 2 + group % 2;
    const int source_row = min(row, tile.rows - 1);
    const bool present = row < tile.rows && tile.kind == Kind::kSequence;
    const Activation* from =
        p.query_placement.row(p.query, tile.token(p.step, source_row), tile.head(p.step, source_row));
    load_query<Main>(from, aligned, present, row, shared);
    if constexpr (kPacked) load_query<Rotary>(from + kKeySize, aligned, present, row, shared);
  }
}
