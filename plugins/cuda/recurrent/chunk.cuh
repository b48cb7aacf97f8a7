// All that linear_prefill.cu needs of a chunk of tokens and that does not depend on the state. One warp prepares it.
//
// With d(i, j) the product of the decays of tokens j + 1 to i, and q and k normalised:
//
//   attention[i][j] = scale d(i, j) q_i . k_j        for j <= i
//   L[i][j]         = beta_i d(i, j) k_i . k_j       for j < i
//   solved          = (I + L)^-1 diag(beta)
#pragma once

#include "recurrent/linear_params.cuh"
#include "recurrent/terms.cuh"

constexpr int kChunk = 16;
// The terms that hold an activation exactly, and those of a computed value.
constexpr int kInputTerms = kSame<Activation, bfloat16> ? 1 : kSame<Activation, float16> ? 2 : 3;
constexpr int kTerms = kSame<Activation, float32> ? 3 : 2;

using Rows = Fragments<bfloat16, kKeySize>;
constexpr int kKeyBlocks = Rows::kBlocks;

// Of a row's blocks. A large state leaves few registers for loads in flight.
constexpr int kLoadedTogether = kKeySize > 128 ? 8 / sizeof(Activation) : 8;

// A chunk's queries or keys, as they came.
struct TermRows {
  u8 terms[kInputTerms][kChunk * Rows::kRowBytes];

  // Two lanes share a row. Returns the sum of its squares. An absent row is zeros.
  INLINE float fill(const Activation* row, bool is_present) {
    const Rows to = Rows::by_halves(0, 0);
    float squares = 0;
#pragma unroll kLoadedTogether
    for (int block = 0; block < kKeyBlocks; ++block) {
      const int column = 16 * block + lane_index() / 16 * 8;
      const auto values = is_present && column < kKeySize ? load_floats<8>(row + column) : Vector<float, 8>{};
      Terms<kInputTerms> split;
#pragma unroll
      for (int i = 0; i < 8; ++i) squares += values[i] * values[i];
#pragma unroll
      for (int word = 0; word < 4; ++word) split.set(word, values[2 * word], values[2 * word + 1]);
#pragma unroll
      for (int term = 0; term < kInputTerms; ++term) store_shared(address(to, term, block), split.words[term]);
    }
    return squares + __shfl_xor_sync(kAllLanes, squares, 16);
  }

  INLINE u32 address(const Rows& rows, int term, int block) const {
    return rows.address(shared_address(terms[term]), 0, block);
  }

  // A block of columns as an operand: X in X B, X in A X^T, and X in A X.
  INLINE Terms<kInputTerms> left(int block) const { return load<false>(Rows::of_queries(0, 0), block); }
  INLINE Terms<kInputTerms> transposed(int block) const { return load<false>(Rows::of_keys(0, 0), block); }
  INLINE Terms<kInputTerms> right(int block) const { return load<true>(Rows::of_values(0, 0), block); }

  template <bool kSumsOverRows>
  INLINE Terms<kInputTerms> load(const Rows& rows, int block) const {
    Terms<kInputTerms> operand;
#pragma unroll
    for (int term = 0; term < kInputTerms; ++term) {
      const u32 from = address(rows, term, block);
      kSumsOverRows ? load_matrices_transposed(operand.words[term], from) : load_matrices(operand.words[term], from);
    }
    return operand;
  }
};

// A value for each pair of a chunk's tokens.
struct Square {
  float values[kChunk][24];  // the spare columns put a fragment's rows in different banks

  INLINE void store(const Sums& sums) {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float* pair = sums[word / 2] + word % 2 * 2;
      store_shared(shared_address(own(word % 2, word / 2)), pair[0], pair[1]);
    }
  }

  // As X in A X^T.
  INLINE Terms<kTerms> transposed() const {
    Terms<kTerms> operand;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const auto pair = Vector<float, 2>::load(own(word / 2, word % 2));
      operand.set(word, pair[0], pair[1]);
    }
    return operand;
  }

  INLINE const float* own(int row_half, int column_half) const {
    return &values[8 * row_half + lane_index() / 4][8 * column_half + lane_index() % 4 * 2];
  }
};

struct alignas(128) Chunk {
  TermRows queries, keys;
  Square solved, attention;
  float decays[kChunk], betas[kChunk];
  float query_norms[kChunk], key_norms[kChunk];  // inverses. The queries' include `scale`.
  float from_start[kChunk];                      // the product of the decays up to a token, with its own
  float to_end[kChunk];                          // that of the later ones, times the key's inverse norm

  // Tokens past `length` have no key and no decay, so they leave the state as it is.
  INLINE void prepare(const Params& p, const Head& head, int first_token, int length) {
    const int own = lane_index() % kChunk;
    const bool is_present = own < length;
    const int token = first_token + own;
    const float log_decay = is_present ? p.log_decay[head.gate(p, token)] : 0;
    const float beta = kDeltaRule && is_present ? p.beta[head.gate(p, token)] : 0;
    const float query_squares = queries.fill(p.query + head.key(p, token), is_present);
    const float key_squares = keys.fill(p.key + head.key(p, token), is_present);
    if (lane_index() < kChunk) {
      decays[own] = expf(log_decay);
      betas[own] = beta;
      query_norms[own] = p.scale * p.inverse_norm(query_squares);
      key_norms[own] = p.inverse_norm(key_squares);
    }
    __syncwarp();
    multiply_keys();
    __syncwarp();
    if (lane_index() < kChunk) apply_decays(own);
    if constexpr (kDeltaRule) solve(own);
  }

  INLINE void multiply_keys() {
    Sums by_queries = {}, by_keys = {};
#pragma unroll
    for (int block = 0; block < kKeyBlocks; ++block) {
      const auto right = keys.transposed(block);
      multiply_terms<3>(by_queries, queries.left(block), right);
      if constexpr (kDeltaRule) multiply_terms<3>(by_keys, keys.left(block), right);
    }
    attention.store(by_queries);
    if constexpr (kDeltaRule) solved.store(by_keys);
  }

  // Turns column j of the products into `attention` and L. Decays are multiplied, since differences of summed
  // logarithms lose precision after a very small decay, and are NaN after one of 0.
  INLINE void apply_decays(int j) {
    float until_j = 1, since_j = key_norms[j];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      until_j *= i <= j ? decays[i] : 1;
      since_j *= i > j ? decays[i] : 1;
      attention.values[i][j] = i >= j ? attention.values[i][j] * query_norms[i] * since_j : 0;
      if constexpr (kDeltaRule) solved.values[i][j] *= betas[i] * key_norms[i] * since_j;
    }
    from_start[j] = until_j;
    to_end[j] = since_j;
  }

  // Replaces L with `solved`, by forward substitution in column j.
  INLINE void solve(int j) {
    __syncwarp();
    float column[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      column[i] = i == j ? betas[i] : 0;
#pragma unroll
      for (int earlier = 0; earlier < i; ++earlier) column[i] -= solved.values[i][earlier] * column[earlier];
    }
    __syncwarp();
    if (lane_index() >= kChunk) return;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) solved.values[i][j] = column[i];
  }
};
