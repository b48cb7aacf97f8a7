#include "cpu/merge.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/views.h"

namespace kvplug::cpu {

void merge_attention(const Executor& executor, const Merge& merge) {
  const int64_t row_bytes = merge.size * element_bytes(merge.type);
  executor.for_rows(merge.rows, merge.size, [&](int64_t first, int64_t end) {
    const int64_t stride = padded(merge.size);
    std::vector<float> parts(2 * stride);
    for (int64_t row = first; row < end; ++row) {
      const double a = merge.sides[0].lse[row], b = merge.sides[1].lse[row];
      const double lse = a == b ? a + std::log(2.0) : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
      float weights[2];
      for (int i = 0; i < 2; ++i) {
        const Merge::Side& side = merge.sides[i];
        float* part = parts.data() + i * stride;
        if (side.lse[row] == -INFINITY) {  // its output may be NaN, which a zero weight would not stop
          weights[i] = 0;
          std::fill_n(part, stride, weights[i]);
        } else {
          weights[i] = float(std::exp(side.lse[row] - lse));
          executor.kernels.upcast(merge.type, static_cast<const char*>(side.output) + row * row_bytes, part, merge.size,
                                  1);
        }
      }
      executor.kernels.weighted_sum(merge.type, {parts.data(), weights, 2, stride},
                                    static_cast<char*>(merge.output) + row * row_bytes, merge.size);
      merge.lse[row] = float(lse);
    }
  });
}

}  // namespace kvplug::cpu
