// The Hopper kernels' warps, tiles and shared memory. kvplug/cuda/plans/hopper.py chooses the numbers.
#pragma once

#include "attention/hopper/ring.cuh"
#include "attention/hopper/wgmma.cuh"
#include "attention/params.cuh"

constexpr int kKeySize = KEY_SIZE, kRotarySize = ROTARY_SIZE, kValueSize = VALUE_SIZE;
constexpr int kTileRows = TILE_ROWS, kTileKeys = TILE_KEYS, kStages = STAGES;
static_assert(sizeof(Activation) == 2 && kSame<Cache, Activation>);

// One warpgroup copies, and two compute. They share out the rows, or, for a latent, the columns of the values.
constexpr int kConsumerWarps = 2 * kGroupWarps, kThreads = 3 * kGroupThreads;
constexpr int kColumnGroups = kLatent ? 2 : 1, kGroupColumns = 64 * ceil_div(kValueSize, 64 * kColumnGroups);
static_assert(kTileRows * kColumnGroups == 2 * kGroupRows);

enum Barrier { kProducerBarrier = 1, kConsumerBarrier, kFirstTurnBarrier };
using Producers = SomeWarps<0, kGroupWarps, kProducerBarrier>;
using Consumers = SomeWarps<kGroupWarps, kConsumerWarps, kConsumerBarrier>;

constexpr int kValueColumns = kColumnGroups * kGroupColumns;
using Queries = Panels<kTileRows, kKeySize>;
using Keys = Panels<kTileKeys, kLatent && kValueColumns >= kKeySize ? kValueColumns : kKeySize>;
using Values = Panels<kTileKeys, kValueColumns>;
// MLAPrefill's, which follow the other panels.
using RotaryQueries = Panels<kTileRows, kRotarySize>;
using RotaryKeys = Panels<kTileKeys, kRotarySize>;

constexpr int kKeyBlocks = kTileKeys / 16;

struct Assignment {
  Tile tile;
  bool has_bad_index;
};

// What the two kernels' shared memory has in common. A latent's values are in its keys.
struct Stages {
  u8 queries[Queries::kBytes + RotaryQueries::kBytes];
  u8 keys_and_values[kStages][Keys::kBytes + RotaryKeys::kBytes + (kLatent ? 0 : Values::kBytes)];
  Assignment assignments[2];
  Ring<2> assignment_ring;
  Ring<1> query_ring;
  Ring<kStages> key_ring, value_ring;
  u32 fetched_work;

  INLINE u8* keys(u32 stage) { return keys_and_values[stage]; }
  INLINE u8* values(u32 stage) { return keys(stage) + (kLatent ? 0 : Keys::kBytes + RotaryKeys::kBytes); }

  INLINE void init() {
    assignment_ring.init(1, kConsumerWarps);
    query_ring.init(kGroupThreads + kGroupWarps, kConsumerWarps / kColumnGroups);
    key_ring.init(kGroupThreads, kConsumerWarps);
    value_ring.init(kGroupThreads, kConsumerWarps);
  }
};

// How far a warp has come through the rings.
struct Turns {
  u32 assignments = 0, queries = 0, keys = 0;
};
