#pragma once

#include <cmath>

#include "rondo/core/numeric.h"
#include "rondo/kernels/delta_rule.h"

// The gated delta rule in chunks (arXiv 2412.06464), for the CPU and for CUDA alike. A chunk has
// unit queries Q and keys K, values V, and the state S from before it. With a the decay from its
// start to each token, e that from each token to its end, and D that between two of them:
//
//     A = beta D K K', below the diagonal          P = D Q K', up to the diagonal
//     N = (I + A)^-1 beta (V - a K S)              what each token writes
//     O = a Q S + P N                              S <- a_last S + K' (e N)
//
// All of it is in fp32. A Team does each step together, and the next sees its results:
//
//     each(rows, columns, f(r, c))          sums(rows, columns, term(r, c), use(r, sum))
//     multiply(m, n, k, a, b, c, adds)      solve(a, is_transposed, x, rows, columns)
//     load(from, dtype, stride, rows, columns, to), and store likewise

#ifdef __CUDACC__
#define RONDO_TEAM_STEP __device__ __forceinline__
#else
#define RONDO_TEAM_STEP inline
#endif

namespace rondo {

/// A row-major matrix, as a factor or as the transpose of one.
struct DeltaFactor {
  const float* data;
  int stride;
  bool is_transposed = false;

  constexpr DeltaFactor transposed() const { return {data, stride, true}; }
};

template <class Team>
class DeltaChunks {
 public:
  RONDO_TEAM_STEP DeltaChunks(const DeltaRule& op, Team& team, float* scratch, std::int64_t unit)
      : op_(op),
        team_(team),
        scratch_(scratch),
        dk_(op.heads.key_size),
        dv_(op.heads.value_size),
        sequence_(static_cast<int>(unit / op.heads.value)),
        head_(static_cast<int>(unit % op.heads.value)),
        begin_(op.offsets[sequence_]),
        length_(op.offsets[sequence_ + 1] - begin_) {}

  RONDO_TEAM_STEP void forward(const DeltaRuleForward& kernel) {
    float* state = own_state();
    if (kernel.carried != nullptr) state = head_of(kernel.carried, kernel.places[sequence_]);
    if (!kernel.continues) team_.each(dk_, dv_, [&](int r, int c) { state[r * dv_ + c] = 0; });
    for (int chunk = 0; chunk * kChunk < length_; ++chunk) {
      if (op_.chunk_states != nullptr)
        team_.load(state, DType::fp32, dv_, dk_, dv_, saved_state(chunk));
      begin_chunk(chunk, state);
      float* out = of_values(kOut);
      float* news = of_values(kNews);
      team_.multiply(n_, dv_, dk_, keys(kQ), {state, dv_}, out, false);
      team_.each(n_, dv_, [&](int i, int c) { out[i * dv_ + c] *= of_token(kFromStart)[i]; });
      team_.multiply(n_, dv_, n_, pairs(kP), values(kNews), out, true);
      store(out, dv_, kernel.out, op_.heads.value_width(), head_ * dv_);

      team_.each(n_, dv_, [&](int i, int c) { news[i * dv_ + c] *= of_token(kToEnd)[i]; });
      decay(state);
      team_.multiply(dk_, dv_, n_, keys(kK).transposed(), values(kNews), state, true);
    }
  }

  RONDO_TEAM_STEP void backward(const DeltaRuleBackward& kernel) {
    float* dstate = own_state();
    team_.each(dk_, dv_, [&](int r, int c) { dstate[r * dv_ + c] = 0; });
    for (int chunk = (length_ + kChunk - 1) / kChunk - 1; chunk >= 0; --chunk) {
      const float* state = saved_state(chunk);
      begin_chunk(chunk, state);
      load(kernel.dout, op_.heads.value_width(), head_ * dv_, dv_, of_values(kOut));
      back_to_news(dstate);
      back_through_pairs();
      back_to_values(kernel);
      back_through_state(state, dstate);
      back_to_keys(kernel);
      team_.each(1, n_, [&](int /*row*/, int i) {
        float sum = 0;
        for (int later = n_ - 1; later >= i; --later) sum += of_token(kDsum)[later];
        kernel.dlog_decays[gate_index(i)] = sum;
      });
    }
  }

 private:
  static constexpr int kChunk = DeltaRule::kChunk;
  // The scratch matrices, by their shapes. Backward's have a D in front. kOut holds the output's
  // gradient there, and kRecalled is K S.
  enum OfKeys { kQ, kK, kDq, kDk };
  enum OfValues { kV, kRecalled, kNews, kOut, kDnews, kSpare };
  enum OfPairs { kDecay, kDots, kA, kP, kDa, kDp };
  // kSum is the running sum of the log-decays.
  enum OfToken { kBeta, kSum, kFromStart, kToEnd, kInverseQ, kInverseK, kDsum, kDbeta };

  RONDO_TEAM_STEP float* of_keys(OfKeys which) const { return scratch_ + which * kChunk * dk_; }
  RONDO_TEAM_STEP float* of_values(OfValues which) const {
    return scratch_ + kChunk * (4 * dk_ + which * dv_);
  }
  RONDO_TEAM_STEP float* of_pairs(OfPairs which) const {
    return of_values(kV) + kChunk * (6 * dv_ + which * kChunk);
  }
  RONDO_TEAM_STEP float* of_token(OfToken which) const {
    return of_pairs(kDecay) + kChunk * (6 * kChunk + which);
  }
  RONDO_TEAM_STEP float* own_state() const { return of_token(kBeta) + 8 * kChunk; }
  RONDO_TEAM_STEP DeltaFactor keys(OfKeys which) const { return {of_keys(which), dk_}; }
  RONDO_TEAM_STEP DeltaFactor values(OfValues which) const { return {of_values(which), dv_}; }
  RONDO_TEAM_STEP DeltaFactor pairs(OfPairs which) const { return {of_pairs(which), n_}; }

  RONDO_TEAM_STEP float* head_of(float* states, std::int64_t row) const {
    return states + (row * op_.heads.value + head_) * dk_ * dv_;
  }
  RONDO_TEAM_STEP float* saved_state(int chunk) const {
    return head_of(op_.chunk_states, begin_ / kChunk + sequence_ + chunk);
  }
  RONDO_TEAM_STEP std::int64_t gate_index(int i) const {
    return (first_ + i) * op_.heads.value + head_;
  }
  RONDO_TEAM_STEP std::int64_t byte_of(std::int64_t stride, std::int64_t column) const {
    return (first_ * stride + column) * (op_.dtype == DType::fp32 ? 4 : 2);
  }
  RONDO_TEAM_STEP void load(const void* from, std::int64_t stride, std::int64_t column, int width,
                            float* to) {
    team_.load(static_cast<const char*>(from) + byte_of(stride, column), op_.dtype, stride, n_,
               width, to);
  }
  RONDO_TEAM_STEP void store(const float* from, int width, void* to, std::int64_t stride,
                             std::int64_t column) {
    team_.store(from, n_, width, static_cast<char*>(to) + byte_of(stride, column), op_.dtype,
                stride);
  }

  // Far below fp32's precision it is 0, which keeps slow subnormal numbers out of the products.
  RONDO_TEAM_STEP static float decay_of(float sum) { return sum < -40 ? 0 : expf(sum); }
  RONDO_TEAM_STEP void decay(float* state) {
    const float factor = of_token(kFromStart)[n_ - 1];
    team_.each(dk_, dv_, [&](int r, int c) { state[r * dv_ + c] *= factor; });
  }
  RONDO_TEAM_STEP float query_length() const { return 1 / sqrtf(static_cast<float>(dk_)); }

  RONDO_TEAM_STEP void normalize(float* rows, float* inverses, float length) {
    constexpr float kEps = 1e-6F;
    team_.sums(
        n_, dk_, [&](int i, int c) { return rows[i * dk_ + c] * rows[i * dk_ + c]; },
        [&](int i, float sum) { inverses[i] = 1 / sqrtf(sum + kEps); });
    team_.each(n_, dk_, [&](int i, int c) { rows[i * dk_ + c] *= inverses[i] * length; });
  }

  // Up to N.
  RONDO_TEAM_STEP void begin_chunk(int chunk, const float* state) {
    first_ = begin_ + chunk * kChunk;
    n_ = length_ - chunk * kChunk < kChunk ? length_ - chunk * kChunk : kChunk;
    const DeltaHeads& heads = op_.heads;
    const int key_column = head_ / (heads.value / heads.key) * dk_;
    load(op_.qkv, heads.qkv_width(), key_column, dk_, of_keys(kQ));
    load(op_.qkv, heads.qkv_width(), heads.key_width() + key_column, dk_, of_keys(kK));
    load(op_.qkv, heads.qkv_width(), 2 * heads.key_width() + head_ * dv_, dv_, of_values(kV));
    normalize(of_keys(kQ), of_token(kInverseQ), query_length());
    normalize(of_keys(kK), of_token(kInverseK), 1);

    float* beta = of_token(kBeta);
    float* sums = of_token(kSum);
    float* from_start = of_token(kFromStart);
    team_.each(1, n_, [&](int /*row*/, int i) {
      float sum = 0;
      for (int earlier = 0; earlier <= i; ++earlier) sum += op_.log_decays[gate_index(earlier)];
      sums[i] = sum;
      from_start[i] = decay_of(sum);
      beta[i] = op_.betas[gate_index(i)];
    });
    team_.multiply(n_, n_, dk_, keys(kK), keys(kK).transposed(), of_pairs(kDots), false);
    team_.multiply(n_, n_, dk_, keys(kQ), keys(kK).transposed(), of_pairs(kP), false);
    team_.each(n_, n_, [&](int i, int j) {
      const int at = i * n_ + j;
      const float between = j <= i ? decay_of(sums[i] - sums[j]) : 0;
      of_pairs(kDecay)[at] = between;
      of_pairs(kP)[at] *= between;
      of_pairs(kA)[at] = j < i ? beta[i] * between * of_pairs(kDots)[at] : 0;
      if (i == n_ - 1) of_token(kToEnd)[j] = between;
    });

    const float* v = of_values(kV);
    float* recalled = of_values(kRecalled);
    float* news = of_values(kNews);
    team_.multiply(n_, dv_, dk_, keys(kK), {state, dv_}, recalled, false);
    team_.each(n_, dv_, [&](int i, int c) {
      news[i * dv_ + c] = beta[i] * (v[i * dv_ + c] - from_start[i] * recalled[i * dv_ + c]);
    });
    team_.solve(of_pairs(kA), false, news, n_, dv_);
  }

  // Leaves in kDnews the gradient of what was solved for, and starts kDsum.
  RONDO_TEAM_STEP void back_to_news(const float* dstate) {
    float* dnews = of_values(kDnews);
    const float* news = of_values(kNews);
    float* dsums = of_token(kDsum);
    team_.multiply(n_, dv_, dk_, keys(kK), {dstate, dv_}, dnews, false);
    team_.each(n_, dv_, [&](int i, int c) { dnews[i * dv_ + c] *= of_token(kToEnd)[i]; });
    team_.sums(
        n_, dv_, [&](int i, int c) { return dnews[i * dv_ + c] * news[i * dv_ + c]; },
        [&](int i, float sum) { dsums[i] = -sum; });
    team_.sums(
        1, n_ - 1, [&](int /*row*/, int i) { return dsums[i]; },
        [&](int /*row*/, float sum) { dsums[n_ - 1] = -sum; });
    team_.multiply(n_, dv_, n_, pairs(kP).transposed(), values(kOut), dnews, true);
    team_.solve(of_pairs(kA), true, dnews, n_, dv_);
  }

  // Leaves in kDp and kDa the gradients of Q K' and K K'.
  RONDO_TEAM_STEP void back_through_pairs() {
    float* da = of_pairs(kDa);  // negated, until the last step
    float* dp = of_pairs(kDp);
    const float* between = of_pairs(kDecay);
    team_.multiply(n_, n_, dv_, values(kOut), values(kNews).transposed(), dp, false);
    team_.multiply(n_, n_, dv_, values(kDnews), values(kNews).transposed(), da, false);
    const auto of_decay = [&](int at) {
      return dp[at] * of_pairs(kP)[at] - da[at] * of_pairs(kA)[at];
    };
    team_.sums(
        n_, n_, [&](int i, int j) { return of_decay(i * n_ + j) - of_decay(j * n_ + i); },
        [&](int i, float sum) { of_token(kDsum)[i] += sum; });
    team_.sums(
        n_, n_,
        [&](int i, int j) {
          return j < i ? da[i * n_ + j] * between[i * n_ + j] * of_pairs(kDots)[i * n_ + j] : 0;
        },
        [&](int i, float sum) { of_token(kDbeta)[i] = -sum; });
    team_.each(n_, n_, [&](int i, int j) {
      dp[i * n_ + j] *= between[i * n_ + j];
      da[i * n_ + j] *= j < i ? -of_token(kBeta)[i] * between[i * n_ + j] : 0;
    });
  }

  // Leaves in kDnews and kOut the gradients of K S and Q S, and e N in kNews.
  RONDO_TEAM_STEP void back_to_values(const DeltaRuleBackward& kernel) {
    float* dnews = of_values(kDnews);
    const float* recalled = of_values(kRecalled);
    const float* from_start = of_token(kFromStart);
    team_.sums(
        n_, dv_,
        [&](int i, int c) {
          const int at = i * dv_ + c;
          return dnews[at] * (of_values(kV)[at] - from_start[i] * recalled[at]);
        },
        [&](int i, float sum) { kernel.dbetas[gate_index(i)] = of_token(kDbeta)[i] + sum; });
    team_.each(n_, dv_, [&](int i, int c) {
      const int at = i * dv_ + c;
      const float dv = of_values(kSpare)[at] = dnews[at] * of_token(kBeta)[i];
      dnews[at] = -from_start[i] * dv;
      of_values(kOut)[at] *= from_start[i];
      of_values(kNews)[at] *= of_token(kToEnd)[i];
    });
    store(of_values(kSpare), dv_, kernel.dv, op_.heads.value_width(), head_ * dv_);
    team_.sums(
        n_, dv_, [&](int i, int c) { return dnews[i * dv_ + c] * recalled[i * dv_ + c]; },
        [&](int i, float sum) { of_token(kDsum)[i] += sum; });
  }

  // Starts kDq and kDk, and takes `dstate` back to before the chunk.
  RONDO_TEAM_STEP void back_through_state(const float* state, float* dstate) {
    const DeltaFactor before{state, dv_, true};
    team_.multiply(n_, dk_, dv_, values(kOut), before, of_keys(kDq), false);
    team_.multiply(n_, dk_, dv_, values(kDnews), before, of_keys(kDk), false);
    team_.multiply(n_, dk_, dv_, values(kNews), {dstate, dv_, true}, of_keys(kDk), true);
    team_.sums(
        n_, dk_, [&](int i, int c) { return of_keys(kDq)[i * dk_ + c] * of_keys(kQ)[i * dk_ + c]; },
        [&](int i, float sum) { of_token(kDsum)[i] += sum; });

    decay(dstate);
    float* of_rows = of_pairs(kDecay);  // it has served
    team_.sums(
        dk_, dv_, [&](int r, int c) { return dstate[r * dv_ + c] * state[r * dv_ + c]; },
        [&](int r, float sum) { of_rows[r] = sum; });
    team_.sums(
        1, dk_, [&](int /*row*/, int r) { return of_rows[r]; },
        [&](int /*row*/, float sum) { of_token(kDsum)[n_ - 1] += sum; });
    team_.multiply(dk_, dv_, n_, keys(kQ).transposed(), values(kOut), dstate, true);
    team_.multiply(dk_, dv_, n_, keys(kK).transposed(), values(kDnews), dstate, true);
  }

  RONDO_TEAM_STEP void back_through_norm(OfKeys unit, OfKeys gradient, OfToken inverse,
                                         float length) {
    const float* rows = of_keys(unit);
    float* drows = of_keys(gradient);
    float* along = of_token(kDbeta);  // it has served
    team_.sums(
        n_, dk_, [&](int i, int c) { return drows[i * dk_ + c] * rows[i * dk_ + c]; },
        [&](int i, float sum) { along[i] = sum / (length * length); });
    team_.each(n_, dk_, [&](int i, int c) {
      const int at = i * dk_ + c;
      drows[at] = (drows[at] - along[i] * rows[at]) * (of_token(inverse)[i] * length);
    });
  }

  RONDO_TEAM_STEP void back_to_keys(const DeltaRuleBackward& kernel) {
    team_.multiply(n_, dk_, n_, pairs(kDp), keys(kK), of_keys(kDq), true);
    team_.multiply(n_, dk_, n_, pairs(kDp).transposed(), keys(kQ), of_keys(kDk), true);
    team_.each(n_, n_, [&](int i, int j) {
      of_pairs(kDots)[i * n_ + j] = of_pairs(kDa)[i * n_ + j] + of_pairs(kDa)[j * n_ + i];
    });
    team_.multiply(n_, dk_, n_, pairs(kDots), keys(kK), of_keys(kDk), true);
    back_through_norm(kQ, kDq, kInverseQ, query_length());
    back_through_norm(kK, kDk, kInverseK, 1);
    const std::int64_t width = std::int64_t{op_.heads.value} * dk_;
    store(of_keys(kDq), dk_, kernel.dqk, 2 * width, head_ * dk_);
    store(of_keys(kDk), dk_, kernel.dqk, 2 * width, width + head_ * dk_);
  }

  const DeltaRule& op_;
  Team& team_;
  float* scratch_;
  int dk_, dv_;
  int sequence_, head_;
  int begin_, length_;
  // Of the chunk: its first token, and how many it has.
  std::int64_t first_ = 0;
  int n_ = 0;
};

}  // namespace rondo
