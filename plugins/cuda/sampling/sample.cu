// Samples a token from each row of logits. A block takes a row, and nothing is sorted.
//
// The token is the winner of a race, argmax(weight / Exp(1)), among those that top-k and top-p keep. Top-k's cut-off
// comes from a radix select. Top-p's is never computed: if the winner lies outside the nucleus, so does every token
// that is no likelier, and the race is run again without them. The random numbers stay the same, so the first winner
// inside the nucleus is the one that a race of the nucleus alone would have had. A nucleus of probability p takes at
// most 1 + ln(1 / p) races on average.
#include "sampling/philox.cuh"
#include "sampling/selection.cuh"

struct Settings {
  u64 key;
  double top_p;
  float scale;  // 2 / temperature, or 0 for the likeliest token
  u32 top_k;    // 0 for all
  u32 position;
  u32 vocab_size;  // the logits to look at. With 0 the row is skipped.
  u32 top_two;     // whether to give the two likeliest tokens and their probabilities
};

struct Sample {
  u32 token;
  float max_logit;
  float probability;
  u32 second_token;
  float second_probability;
};

struct Params {
  const float* logits;
  const Settings* settings;
  Sample* samples;
  u32 row_size;
  float unit;  // a weight of 1 in fixed point. The sum of a row's weights fits in 64 bits.
};

struct Row {
  const float* logits;
  u32 size;
  float max_logit, scale, unit;

  // The logits are halved so that their difference cannot overflow.
  INLINE float weight(float logit) const { return expf((0.5f * logit - 0.5f * max_logit) * scale); }
  INLINE u64 mass(float logit) const { return __float2ull_rn(weight(logit) * unit); }

  INLINE u64 mass_above(float bound) const {
    u64 sum = 0;
    for_each(logits, size, [&](float logit, u32) {
      if (logit > bound) sum += mass(logit);
    });
    return block_sum(sum);
  }

  // Returns the winner among the tokens whose logit has a sort key of at least `min_key`.
  INLINE u32 race(u32 min_key, u64 key, u32 position) const {
    u64 winner = 0;
#pragma unroll 2
    for (u32 first = 2 * threadIdx.x; first < size; first += 2 * blockDim.x) {
      const float pair[2] = {__ldg(logits + first), first + 1 < size ? __ldg(logits + first + 1) : minus_infinity()};
      if (sort_key(fmaxf(pair[0], pair[1])) < min_key) continue;
      const RandomPair random = philox(key, first / 2, position);
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        const float own = sort_key(pair[i]) >= min_key ? weight(pair[i]) : 0;
        if (own > 0) winner = max(winner, entry(own / exponential(random.bits[i]), first + i));
      }
    }
    return token_of(block_max(winner));
  }
};

INLINE u32 draw(const Row& row, const Settings& settings) {
  KthLargest last{minus_infinity(), 0};
  if (settings.top_k && settings.top_k < row.size) last = kth_largest(row.logits, row.size, settings.top_k);
  const bool has_top_p = settings.top_p < 1;
  // All tokens that tie with the k-th are kept, but only k count towards top-p's total.
  const double nucleus =
      has_top_p ? settings.top_p * (row.mass_above(last.value) + last.copies * row.mass(last.value)) : 0;
  for (u32 min_key = sort_key(last.value);;) {
    const u32 token = row.race(min_key, settings.key, settings.position);
    const float logit = __ldg(row.logits + token);
    if (!has_top_p || logit == row.max_logit || row.mass_above(logit) < nucleus) return token;
    min_key = sort_key(logit) + 1;
  }
}

INLINE void add_probabilities(const Row& row, Sample& sample) {
  u64 second = entry(minus_infinity(), sample.token);
  for_each(row.logits, row.size, [&](float logit, u32 token) {
    if (token != sample.token) second = max(second, entry(logit, token));
  });
  second = block_max(second);
  sample.probability = row.unit / row.mass_above(minus_infinity());
  sample.second_token = token_of(second);
  sample.second_probability = sample.probability * row.weight(entry_value(second));
}

extern "C" __global__ void __launch_bounds__(1024, 1) sample(const __grid_constant__ Params p) {
  const Settings settings = p.settings[blockIdx.x];
  if (!settings.vocab_size) return;
  const float* logits = p.logits + u64{blockIdx.x} * p.row_size;
  const u32 size = min(settings.vocab_size, p.row_size);

  u64 best = 0;
  for_each(logits, size, [&](float logit, u32 token) { best = max(best, entry(logit, token)); });
  best = block_max(best);
  Sample sample{token_of(best), entry_value(best)};

  // Otherwise the host fails the request, on seeing max_logit.
  if (isfinite(sample.max_logit)) {
    if (settings.top_two) {
      add_probabilities({logits, size, sample.max_logit, 2, p.unit}, sample);
    } else if (settings.scale) {
      sample.token = draw({logits, size, sample.max_logit, settings.scale, p.unit}, settings);
    }
  }
  if (threadIdx.x == 0) p.samples[blockIdx.x] = sample;
}
