#include "cpu/merge.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace kvplug::cpu {

void merge_attention(const Runner& runner, const Merge& merge) {
  const int64_t row_bytes = merge.size * element_bytes(merge.type);
  runner.for_rows(merge.rows, merge.size, [&](int64_t first, int64_t end) {
    std::vector<float> part(merge.size), total(merge.size);
    for (int64_t row = first; row < end; ++row) {
      const double a = merge.sides[0].lse[row], b = merge.sides[1].lse[row];
      const double lse = a == b ? a + std::log(2.0) : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
      std::fill(total.begin(), total.end(), 0.0f);
      for (const Merge::Side& side : merge.sides) {
        if (side.lse[row] == -INFINITY) continue;  // its output may be NaN, which a zero weight would not stop
        const float weight = float(std::exp(side.lse[row] - lse));
        runner.kernels.widen(merge.type, static_cast<const char*>(side.output) + row * row_bytes, part.data(),
                             merge.size);
        for (int64_t d = 0; d < merge.size; ++d) total[d] += weight * part[d];
      }
      runner.kernels.narrow(merge.type, total.data(), static_cast<char*>(merge.output) + row * row_bytes, merge.size,
                            1);
      merge.lse[row] = float(lse);
    }
  });
}

}  // namespace kvplug::cpu
