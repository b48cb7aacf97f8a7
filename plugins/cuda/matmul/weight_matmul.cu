// WeightMatMul and ExpertMatMul. A block takes a tile of rows, a tile of one matrix's columns, and a split of the
// inputs.
//
// With few rows its warps divide the inputs, and add up their sums in shared memory. With many they divide the columns.
#include "matmul/row_tile.cuh"
#include "matmul/slabs.cuh"

// A call's matrices can have two types.
using Weight = WEIGHT;
using OtherWeight = OTHER_WEIGHT;

constexpr int kMatrices = 3;
constexpr int kColumnWarps = COLUMN_WARPS, kInputWarps = INPUT_WARPS, kThreads = 32 * kColumnWarps * kInputWarps;
static_assert(kColumnWarps == 1 || kInputWarps == 1);

struct Placement {
  int first_tile;    // among the column tiles of all the matrices
  int first_output;  // in a row of the output
  int has_other_type;
};

struct Params {
  const Activation* input;
  MatrixPointers matrices[kMatrices];
  const int* order;      // null without experts
  const RowTile* tiles;  // the same
  Activation* output;
  float* partials;  // [splits, rows, outputs]
  MatrixShape shapes[kMatrices];
  Placement placements[kMatrices];
  int rows;
  int inputs;
  int outputs;
  int rows_per_input;  // neighbouring rows of the output that share one of the input
  int splits;
};

using RowSums = Vector<float, kRun>;

template <class T>
INLINE void store_sums(T* to, const RowSums& sums, int count) {
  Vector<T, kRun> rounded;
#pragma unroll
  for (int i = 0; i < kRun; ++i) rounded[i] = from_float<T>(sums[i]);
  if (count >= kRun && vector_aligned(to)) return rounded.store(to);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (i < count) to[i] = rounded[i];
  }
}

// What a block works on.
struct Work {
  const Params& p;
  RowTile tile;
  int matrix;
  int first_column;
  int split;

  INLINE explicit Work(const Params& p) : p(p) {
    const int first_row = blockIdx.x * kTileRows, column_tile = blockIdx.y / p.splits;
    tile = p.tiles ? p.tiles[blockIdx.x] : RowTile{0, first_row, min(p.rows - first_row, kTileRows)};
    matrix = (column_tile >= p.placements[1].first_tile) + (column_tile >= p.placements[2].first_tile);
    first_column = (column_tile - p.placements[matrix].first_tile) * kColumnWarps * kWarpColumns;
    split = blockIdx.y % p.splits;
  }

  INLINE int output_row(int row) const { return p.order ? p.order[tile.first + row] : tile.first + row; }

  INLINE Lane lane() const {
    const int column = first_column + warp_index() % kColumnWarps * kWarpColumns + lane_index() / 4 * kRun;
    Lane lane{p.matrices[matrix], p.shapes[matrix], p.inputs, tile.expert, column, p.input};
    lane.row_groups = (tile.count + 7) / 8;
#pragma unroll
    for (int group = 0; group < kRowGroups; ++group) {
      const int row = 8 * group + lane_index() / 4;
      lane.rows[group] = row < tile.count ? output_row(row) / p.rows_per_input : -1;
    }
    return lane;
  }

  INLINE void write(int row, int column, RowSums sums) const {
    if (row >= tile.count) return;
#pragma unroll
    for (int i = 0; i < kRun; ++i) sums[i] = tile.expert < 0 ? not_a_number() : sums[i];
    const i64 at = (i64{split} * p.rows + output_row(row)) * p.outputs + p.placements[matrix].first_output + column;
    const int count = p.shapes[matrix].outputs - column;
    if (kColumnWarps == 1 && p.splits > 1) {
      store_sums(p.partials + at, sums, count);
    } else {
      store_sums(p.output + at, sums, count);
    }
  }
};

// Calls `take(row, sums)` for each of the lane's rows in the tile.
template <class Take>
INLINE void for_each_row(const LaneSums& sums, Take take) {
#pragma unroll
  for (int i = 0; i < 2 * kRowGroups; ++i) {
    RowSums row;
#pragma unroll
    for (int column = 0; column < kRun; ++column) row[column] = sums[i / 2][column / 2][column % 2 * 2 + i % 2];
    take(i / 2 * 8 + lane_index() % 4 * 2 + i % 2, row);
  }
}

INLINE void write_sum_of_warps(const Work& work, const LaneSums& sums) {
  constexpr int kPitch = kWarpColumns + 4, kRowRuns = kWarpColumns / kRun;
  __shared__ __align__(16) float parts[kInputWarps][kTileRows][kPitch];
  for_each_row(sums,
               [](int row, const RowSums& own) { own.store(&parts[warp_index()][row][lane_index() / 4 * kRun]); });
  __syncthreads();
  for (int i = threadIdx.x; i < work.tile.count * kRowRuns; i += kThreads) {
    const int row = i / kRowRuns, column = i % kRowRuns * kRun;
    RowSums total{};
#pragma unroll
    for (int warp = 0; warp < kInputWarps; ++warp) {
      const RowSums part = RowSums::load(&parts[warp][row][column]);
#pragma unroll
      for (int j = 0; j < kRun; ++j) total[j] += part[j];
    }
    work.write(row, work.first_column + column, total);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT_BLOCKS)
    weight_matmul(const __grid_constant__ Params p) {
  follow_previous_launch();
  const Work work(p);
  if (work.tile.count == 0) return;
  const Lane lane = work.lane();

  const int slabs = work.tile.expert < 0 ? 0 : lane.shape.blocks * lane.shape.block_slabs;
  const u32 part = work.split * kInputWarps + warp_index() / kColumnWarps, parts = p.splits * kInputWarps;
  const int first = part * slabs / parts, end = (part + 1) * slabs / parts;
  LaneSums sums = {};
  if (!kSame<Weight, OtherWeight> && p.placements[work.matrix].has_other_type) {
    multiply_slabs<OtherWeight>(sums, lane, first, end);
  } else {
    multiply_slabs<Weight>(sums, lane, first, end);
  }

  if constexpr (kInputWarps > 1) {
    write_sum_of_warps(work, sums);
  } else {
    for_each_row(sums, [&](int row, const RowSums& own) { work.write(row, lane.column, own); });
  }
}
