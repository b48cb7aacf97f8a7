// The split-K reduction of MLADecode and of tall tiles. Their partial results are large, so one block would take longer
// to merge them than the attention took. Here a tile has a block for each split.
#include "attention/finish.cuh"

constexpr int kThreads = 512, kCount = VECTOR_SIZE;

// `ways` neighbouring lanes share a vector, each with its own splits, so that all the loads are in flight at once.
INLINE void merge_share(const Params& p, const Tile& tile) {
  const Partials splits = split_results(p, tile, p.tile_rows, p.value_size);
  const u32 row_vectors = p.value_size / kCount, vectors = tile.rows * row_vectors;
  const u32 share = ceil_div<u32>(vectors, tile.splits);
  const u32 end = min(vectors, (tile.split + 1) * share);
  const u32 ways = tile.splits > 32 ? 8 : tile.splits > 16 ? 4 : tile.splits > 8 ? 2 : 1;
  const u32 way = threadIdx.x % ways;

  for (u32 first = tile.split * share; first < end; first += kThreads / ways) {
    const u32 i = first + threadIdx.x / ways;
    const u32 row = i / row_vectors, column = i % row_vectors * kCount;
    Partial<kCount> whole;
    if (i < end) whole = splits.merged<kCount>(row, column, way, ways);
    for (u32 half = ways / 2; half; half /= 2) {
      const auto other = [&](float own) { return __shfl_xor_sync(kAllLanes, own, half); };
      Vector<float, kCount> output;
#pragma unroll
      for (int j = 0; j < kCount; ++j) output[j] = other(whole.output[j]);
      whole.add({other(whole.row_max), other(whole.sum)}, output);
    }
    if (i < end && way == 0) write_output(p, tile, row, column, whole);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) merge_splits(const __grid_constant__ Params p) {
  follow_previous_launch();
  if (!p.counters->has_splits) return;
  for (u32 work = blockIdx.x; work < p.counters->work; work += gridDim.x) {
    const Tile tile = p.tile(work, p.tile_rows, 1);
    if (tile.splits > 1) merge_share(p, tile);
  }
}
