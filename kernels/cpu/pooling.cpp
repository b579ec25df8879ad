#include "rondo/kernels/pooling.h"

#include <limits>

#include "rondo/core/parallel.h"
#include "rondo/kernels/cpu/rows.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/pooling.cpp"
#include <hwy/foreach_target.h>

#include "rondo/core/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

// One line of one image of y.
void pool_forward(const PoolForward op, std::int64_t line) {
  const Pool& pool = op.pool;
  const std::int64_t channels = pool.channels;
  const std::int64_t image = line / pool.height.out;
  const auto out_row = static_cast<int>(line % pool.height.out);
  const Interval rows = pool.height.window(out_row);
  for (int out_column = 0; out_column < pool.width.out; ++out_column) {
    const Interval columns = pool.width.window(out_column);
    const std::int64_t out = (line * pool.width.out + out_column) * channels;
    const OutputRow y(op.y, pool.dtype, out, channels);
    const OutputRow winners(pool.winners, DType::fp32, out, channels);
    for (std::int64_t i = 0; i < channels; i += kLanes) {
      Floats result = splat(winners ? -std::numeric_limits<float>::infinity() : 0);
      Floats winner =
          splat(winners ? pool.place(rows.begin, columns.begin, out_row, out_column) : 0);
      for (int row = rows.begin; row < rows.end; ++row) {
        const std::int64_t first = (image * pool.height.in + row) * pool.width.in;
        for (int column = columns.begin; column < columns.end; ++column) {
          const Floats x =
              InputRow(op.x, pool.dtype, (first + column) * channels, channels).load(i);
          if (winners) {
            const auto wins = hn::Or(x > result, hn::Not(hn::Eq(x, x)));
            result = hn::IfThenElse(wins, x, result);
            winner =
                hn::IfThenElse(wins, splat(pool.place(row, column, out_row, out_column)), winner);
          } else {
            result += x;
          }
        }
      }
      if (winners) winners.store(i, winner);
      y.store(i, winners ? result : result / splat(pool.divisor(out_row, out_column)));
    }
  }
}

// One line of one image of dx.
void pool_backward(const PoolBackward op, std::int64_t line) {
  const Pool& pool = op.pool;
  const std::int64_t channels = pool.channels;
  const std::int64_t image = line / pool.height.in;
  const auto row = static_cast<int>(line % pool.height.in);
  const Interval rows = pool.height.users(row);
  for (int column = 0; column < pool.width.in; ++column) {
    const Interval columns = pool.width.users(column);
    const OutputRow dx(op.dx, pool.dtype, (line * pool.width.in + column) * channels, channels);
    for (std::int64_t i = 0; i < channels; i += kLanes) {
      Floats sum = splat(0);
      for (int out_row = rows.begin; out_row < rows.end; ++out_row) {
        const std::int64_t first = (image * pool.height.out + out_row) * pool.width.out;
        for (int out_column = columns.begin; out_column < columns.end; ++out_column) {
          const std::int64_t out = (first + out_column) * channels;
          const Floats dy = InputRow(op.dy, pool.dtype, out, channels).load(i);
          if (const InputRow winners(pool.winners, DType::fp32, out, channels); winners) {
            const Floats place = splat(pool.place(row, column, out_row, out_column));
            sum += hn::IfThenElseZero(hn::Eq(winners.load(i), place), dy);
          } else {
            sum += dy / splat(pool.divisor(out_row, out_column));
          }
        }
      }
      dx.store(i, sum);
    }
  }
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {

HWY_EXPORT(pool_forward);
HWY_EXPORT(pool_backward);

void PoolForward::cpu() const {
  const std::int64_t read =
      pool.channels * pool.width.in * ceil_div(pool.height.in, pool.height.out);
  parallel_for(pool.images * pool.height.out, rows_per_piece(read), [&](auto begin, auto end) {
    for (std::int64_t line = begin; line < end; ++line)
      HWY_DYNAMIC_DISPATCH(pool_forward)(*this, line);
  });
}

void PoolBackward::cpu() const {
  const std::int64_t written = pool.channels * pool.width.in;
  parallel_for(pool.images * pool.height.in, rows_per_piece(written), [&](auto begin, auto end) {
    for (std::int64_t line = begin; line < end; ++line)
      HWY_DYNAMIC_DISPATCH(pool_backward)(*this, line);
  });
}

}  // namespace rondo
#endif
