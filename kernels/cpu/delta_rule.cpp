#include "rondo/kernels/delta_rule.h"

#include <array>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/scratch.h"
#include "rondo/kernels/delta_chunks.h"
#include "rondo/kernels/matmul.h"

namespace rondo {
namespace {

// A team of one thread. The products take most of the time, and have SIMD of their own.
struct Thread {
  template <class Step>
  static void each(int rows, int columns, const Step& step) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) step(row, column);
    }
  }

  template <class Term, class Use>
  static void sums(int rows, int columns, const Term& term, const Use& use) {
    constexpr int kLanes = 8;
    for (int row = 0; row < rows; ++row) {
      std::array<float, kLanes> lanes{};
      int column = 0;
      for (; column + kLanes <= columns; column += kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(row, column + lane);
      }
      float sum = 0;
      for (; column < columns; ++column) sum += term(row, column);
      for (const float lane : lanes) sum += lane;
      use(row, sum);
    }
  }

  static void multiply(int m, int n, int k, DeltaFactor a, DeltaFactor b, float* c, bool adds) {
    multiply_on_this_thread({DType::fp32,
                             m,
                             n,
                             k,
                             {a.data, a.stride, a.is_transposed},
                             {b.data, b.stride, b.is_transposed},
                             c,
                             n,
                             DType::fp32,
                             adds});
  }

  static void solve(const float* a, bool is_transposed, float* x, int rows, int columns) {
    for (int step = 1; step < rows; ++step) {
      const int i = is_transposed ? rows - 1 - step : step;
      float* __restrict row = x + std::int64_t{i} * columns;
      for (int done = 0; done < step; ++done) {
        const int j = is_transposed ? rows - 1 - done : done;
        const float factor = is_transposed ? a[j * rows + i] : a[i * rows + j];
        const float* __restrict known = x + std::int64_t{j} * columns;
        for (int column = 0; column < columns; ++column) row[column] -= factor * known[column];
      }
    }
  }

  static void load(const void* from, DType dtype, std::int64_t stride, int rows, int columns,
                   float* to) {
    for (std::int64_t row = 0; row < rows; ++row)
      convert(element_at(from, dtype, row * stride), dtype, to + row * columns, DType::fp32,
              columns);
  }
  static void store(const float* from, int rows, int columns, void* to, DType dtype,
                    std::int64_t stride) {
    for (std::int64_t row = 0; row < rows; ++row)
      convert(from + row * columns, DType::fp32, element_at(to, dtype, row * stride), dtype,
              columns);
  }
};

template <class Run>
void for_each_unit(const DeltaRule& op, const Run& run) {
  parallel_for(op.units(), 1, [&](std::int64_t unit, std::int64_t /*end*/) {
    Thread thread;
    Scratch scratch(op.team_floats());
    run(DeltaChunks(op, thread, scratch.take(op.team_floats()), unit));
  });
}

}  // namespace

void DeltaRuleForward::cpu() const {
  for_each_unit(op, [&](DeltaChunks<Thread> chunks) { chunks.forward(*this); });
}

void DeltaRuleBackward::cpu() const {
  for_each_unit(op, [&](DeltaChunks<Thread> chunks) { chunks.backward(*this); });
}

}  // namespace rondo
