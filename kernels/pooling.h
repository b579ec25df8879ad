#pragma once

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/stream.h"

namespace rondo {

struct Interval {
  int begin, end;
};

/// The windows along the height or the width. None is empty.
struct PoolAxis {
  int in, out;
  /// 0 for adaptive windows.
  int size = 0;
  int stride = 0, padding = 0;

  /// The inputs of an output, without the padding.
  constexpr Interval window(int output) const {
    if (size == 0) return scaled(output, in, out);
    return {std::max(start(output), 0), std::min(start(output) + size, in)};
  }
  /// The outputs whose windows hold an input.
  constexpr Interval users(int input) const {
    if (size == 0) return scaled(input, out, in);
    return {std::max(input + padding - size + stride, 0) / stride,
            std::min((input + padding) / stride + 1, out)};
  }
  constexpr int start(int output) const { return output * stride - padding; }

 private:
  static constexpr Interval scaled(std::int64_t index, int to, int from) {
    return {static_cast<int>(index * to / from),
            static_cast<int>(ceil_div((index + 1) * to, from))};
  }
};

enum class PoolKind { max, mean, mean_with_padding };

/// From x [images, height.in, width.in, channels] to y [images, height.out, width.out, channels].
struct Pool {
  DType dtype;
  PoolKind kind;
  std::int64_t images, channels;
  PoolAxis height, width;
  /// For `max`, of y's shape: the `place` of each largest element. fp32 needs no conversions.
  float* winners = nullptr;

  /// The number of an input pixel within an output's window.
  constexpr float place(int row, int column, int out_row, int out_column) const {
    return static_cast<float>((row - height.start(out_row)) * width.size + column -
                              width.start(out_column));
  }
  constexpr float divisor(int out_row, int out_column) const {
    if (kind == PoolKind::mean_with_padding) return static_cast<float>(height.size * width.size);
    const Interval rows = height.window(out_row);
    const Interval columns = width.window(out_column);
    return static_cast<float>(rows.end - rows.begin) *
           static_cast<float>(columns.end - columns.begin);
  }
};

struct PoolForward {
  Pool pool;
  const void* x;
  void* y;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// Each input gathers from its users, so that overlapping windows need no atomics.
struct PoolBackward {
  Pool pool;
  const void* dy;
  void* dx;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
