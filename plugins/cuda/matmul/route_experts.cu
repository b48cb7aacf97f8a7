// Groups a step's rows by expert, and cuts each group into tiles. One block does it all.
//
// The order within a group, and that of the groups, is left to the atomics. No row's result depends on its place.
#include "matmul/row_tile.cuh"
#include "ptx.cuh"

struct Params {
  const i64* chosen;
  int* order;
  RowTile* tiles;
  int rows;
  int num_experts;
  int tile_rows;
  int max_tiles;
};

// The rows that name no expert are the last group.
INLINE int group_of(const Params& p, int row) { return min(u64(p.chosen[row]), u64(p.num_experts)); }

extern "C" __global__ void __launch_bounds__(1024) route_experts(const __grid_constant__ Params p) {
  extern __shared__ int cursors[];  // each group's size, and then its next free place
  __shared__ int rows_taken, tiles_taken;
  follow_previous_launch();
  if (threadIdx.x == 0) rows_taken = tiles_taken = 0;
  for (int group = threadIdx.x; group <= p.num_experts; group += blockDim.x) cursors[group] = 0;
  __syncthreads();

  for (int row = threadIdx.x; row < p.rows; row += blockDim.x) atomicAdd(&cursors[group_of(p, row)], 1);
  __syncthreads();

  for (int group = threadIdx.x; group <= p.num_experts; group += blockDim.x) {
    const int count = cursors[group];
    if (count == 0) continue;
    const int first = cursors[group] = atomicAdd(&rows_taken, count);
    RowTile* tile = p.tiles + atomicAdd(&tiles_taken, (count + p.tile_rows - 1) / p.tile_rows);
    for (int done = 0; done < count; done += p.tile_rows) {
      *tile++ = {group < p.num_experts ? group : -1, first + done, min(count - done, p.tile_rows)};
    }
  }
  __syncthreads();

  for (int row = threadIdx.x; row < p.rows; row += blockDim.x) p.order[atomicAdd(&cursors[group_of(p, row)], 1)] = row;
  for (int spare = tiles_taken + threadIdx.x; spare < p.max_tiles; spare += blockDim.x) p.tiles[spare] = {};
}
