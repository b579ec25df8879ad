#include "rondo/kernels/cuda/partial_sums.cuh"
#include "rondo/kernels/normalization.h"

// For ChannelNorm, a block takes one share of a sample's rows, over a strip of at most a warp of
// packs. A thread keeps its pack's channels, and so their statistics, while it goes down the rows.
// For LayerNorm a block takes a row, which it reads again from the cache; the weights' gradients
// are summed by strips.

namespace rondo {
namespace {

template <class T>
constexpr unsigned lanes_for(std::int64_t width) {
  return std::bit_ceil<unsigned>(std::min<std::int64_t>(ceil_div(width, kPackSize<T>), kWarpSize));
}

template <class T>
Grid grid_of_strips(std::int64_t shares, std::int64_t width) {
  const unsigned lanes = lanes_for<T>(width);
  return {shares * ceil_div(width, lanes * kPackSize<T>), dim3(lanes, kDefaultThreads / lanes)};
}

// A thread's place in such a grid.
template <class T>
struct Strip {
  static constexpr int N = kPackSize<T>;

  __device__ explicit Strip(std::int64_t row_width) : width(row_width) {
    const auto strips = static_cast<unsigned>(ceil_div(width, blockDim.x * N));
    share = blockIdx.x / strips;
    column = (std::int64_t{blockIdx.x % strips} * blockDim.x + threadIdx.x) * N;
  }

  __device__ Pack<T> load(const void* matrix, std::int64_t row) const {
    if (matrix == nullptr) return {};
    return Pack<T>::load(row_of<T>(matrix, row, width), column, width);
  }
  __device__ void store(void* matrix, std::int64_t row, const float (&values)[N]) const {
    Pack<T>::rounded(values).store(row_of<T>(matrix, row, width), column, width);
  }
  __device__ void load(const float* matrix, std::int64_t row, float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i)
      values[i] = column + i < width ? matrix[row * width + column + i] : 0;
  }
  __device__ void write_sums(float* two_rows, const float (&first)[N],
                             const float (&second)[N]) const {
    write_partial_sums(first, two_rows, column, width);
    write_partial_sums(second, two_rows + width, column, width);
  }

  std::int64_t width, column;
  unsigned share;
};

template <class T>
struct ChannelStrip : Strip<T> {
  __device__ explicit ChannelStrip(const ChannelNorm& norm) : Strip<T>(norm.channels) {
    // Shares are numbered as in `partials`, with the samples inside.
    const auto samples = static_cast<unsigned>(norm.samples);
    sample = this->share % samples;
    const std::int64_t first = this->share / samples * norm.rows_per_share();
    begin = sample * norm.rows + first + threadIdx.y;
    end = sample * norm.rows + std::min(first + norm.rows_per_share(), norm.rows);
    partials = norm.partials + this->share * 2 * norm.channels;
  }

  std::int64_t sample, begin, end;
  float* partials;
};

template <class T>
__global__ void sum_distances(const ChannelNorm norm) {
  constexpr int N = kPackSize<T>;
  const ChannelStrip<T> strip(norm);
  const Pack<T> a = strip.load(norm.x, norm.probe_row(strip.sample, 0));
  const Pack<T> b = strip.load(norm.x, norm.probe_row(strip.sample, 1));
  const Pack<T> c = strip.load(norm.x, norm.probe_row(strip.sample, 2));
  float origin[N];
#pragma unroll
  for (int i = 0; i < N; ++i) origin[i] = fmaxf(fminf(a[i], b[i]), fminf(fmaxf(a[i], b[i]), c[i]));
  float sums[N] = {};
  float squares[N] = {};
  for (std::int64_t row = strip.begin; row < strip.end; row += blockDim.y) {
    const Pack<T> x = strip.load(norm.x, row);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] += x[i] - origin[i];
      squares[i] += (x[i] - origin[i]) * (x[i] - origin[i]);
    }
  }
  strip.write_sums(strip.partials, sums, squares);
  if (strip.begin != strip.sample * norm.rows) return;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (strip.column + i < norm.channels)
      norm.mean[strip.sample * norm.channels + strip.column + i] = origin[i];
  }
}

__global__ void finish_groups(const ChannelNormForward op) {
  if (thread_index() < op.norm.samples * op.norm.groups) op.finish_group(thread_index());
}

template <class T>
__global__ void normalize_channels(const ChannelNormForward op) {
  constexpr int N = kPackSize<T>;
  const ChannelNorm& norm = op.norm;
  const ChannelStrip<T> strip(norm);
  const Pack<T> weight = strip.load(norm.weight, 0);
  const Pack<T> bias = strip.load(op.bias, 0);
  float mean[N], scale[N];
  strip.load(norm.mean, strip.sample, mean);
  strip.load(norm.inverse_std, strip.sample, scale);
#pragma unroll
  for (int i = 0; i < N; ++i) scale[i] *= norm.weight != nullptr ? weight[i] : 1;
  for (std::int64_t row = strip.begin; row < strip.end; row += blockDim.y) {
    const Pack<T> x = strip.load(norm.x, row);
    const Pack<T> residual = strip.load(op.residual, row);
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      y[i] = (x[i] - mean[i]) * scale[i] + bias[i] + residual[i];
      if (op.relu && y[i] < 0) y[i] = 0;
    }
    strip.store(op.y, row, y);
  }
}

template <class T, int N>
__device__ void load_masked_dy(const ChannelNormBackward& op, const Strip<T>& strip,
                               std::int64_t row, float (&masked)[N]) {
  const Pack<T> dy = strip.load(op.dy, row);
  const Pack<T> y = strip.load(op.y, row);
#pragma unroll
  for (int i = 0; i < N; ++i) masked[i] = op.y != nullptr && y[i] <= 0 ? 0 : dy[i];
}

template <class T>
__global__ void sum_gradients(const ChannelNormBackward op) {
  constexpr int N = kPackSize<T>;
  const ChannelStrip<T> strip(op.norm);
  float mean[N], dy[N], inverse_std[N];
  strip.load(op.norm.mean, strip.sample, mean);
  float sums[N] = {};
  float dots[N] = {};
  for (std::int64_t row = strip.begin; row < strip.end; row += blockDim.y) {
    const Pack<T> x = strip.load(op.norm.x, row);
    load_masked_dy(op, strip, row, dy);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] += dy[i];
      dots[i] += dy[i] * (x[i] - mean[i]);
    }
  }
  strip.load(op.norm.inverse_std, strip.sample, inverse_std);
#pragma unroll
  for (int i = 0; i < N; ++i) dots[i] *= inverse_std[i];
  strip.write_sums(strip.partials, sums, dots);
}

template <class T>
__global__ void finish_groups_backward(const ChannelNormBackward op) {
  if (thread_index() >= op.norm.samples * op.norm.groups) return;
  const auto* weight = static_cast<const T*>(op.norm.weight);
  op.finish_group(thread_index(), [&](std::int64_t channel) {
    return weight != nullptr ? static_cast<float>(weight[channel]) : 1.0F;
  });
}

template <class T>
__global__ void normalize_channels_backward(const ChannelNormBackward op) {
  constexpr int N = kPackSize<T>;
  const ChannelNorm& norm = op.norm;
  const ChannelStrip<T> strip(norm);
  const Pack<T> weight = strip.load(norm.weight, 0);
  float mean[N], scale[N], offset[N], slope[N];
  strip.load(norm.mean, strip.sample, mean);
  strip.load(norm.inverse_std, strip.sample, scale);
  strip.load(op.means, 2 * strip.sample, offset);
  strip.load(op.means, 2 * strip.sample + 1, slope);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    offset[i] *= scale[i];
    slope[i] *= scale[i] * scale[i];
    scale[i] *= norm.weight != nullptr ? weight[i] : 1;
  }
  for (std::int64_t row = strip.begin; row < strip.end; row += blockDim.y) {
    const Pack<T> x = strip.load(norm.x, row);
    float dy[N], dx[N];
    load_masked_dy(op, strip, row, dy);
#pragma unroll
    for (int i = 0; i < N; ++i)
      dx[i] = dy[i] * scale[i] - ((x[i] - mean[i]) * slope[i] + offset[i]);
    strip.store(op.dx, row, dx);
    if (op.masked_dy != nullptr) strip.store(op.masked_dy, row, dy);
  }
}

// Calls `body(column, x)` for this thread's packs of a row.
template <class T, class Body>
__device__ void for_each_pack(const T* row, std::int64_t width, const Body& body) {
  constexpr int N = kPackSize<T>;
  for (std::int64_t column = threadIdx.x * N; column < width; column += blockDim.x * N)
    body(column, Pack<T>::load(row, column, width));
}

template <class T>
__device__ Pack<T> load_or_zeros(const void* row, std::int64_t column, std::int64_t width) {
  return Pack<T>::load(static_cast<const T*>(row), column, row != nullptr ? width : 0);
}

template <class T>
__global__ void layer_norm_forward(const LayerNormForward op) {
  constexpr int N = kPackSize<T>;
  const std::int64_t row = blockIdx.x;
  const T* input = row_of<T>(op.x, row, op.width);
  float sum = 0;
  for_each_pack(input, op.width, [&](std::int64_t, const Pack<T>& x) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum += x[i];
  });
  const float mean = reduce_along_x(sum, Add{}) / op.width;
  float squares = 0;
  for_each_pack(input, op.width, [&](std::int64_t column, const Pack<T>& x) {
    const int count = Pack<T>::inside(column, op.width);
#pragma unroll
    for (int i = 0; i < N; ++i) squares += i < count ? (x[i] - mean) * (x[i] - mean) : 0;
  });
  const float scale = 1 / sqrtf(reduce_along_x(squares, Add{}) / op.width + op.eps);
  for_each_pack(input, op.width, [&](std::int64_t column, const Pack<T>& x) {
    const Pack<T> weight = load_or_zeros<T>(op.weight, column, op.width);
    const Pack<T> bias = load_or_zeros<T>(op.bias, column, op.width);
    float y[N];
#pragma unroll
    for (int i = 0; i < N; ++i)
      y[i] = (x[i] - mean) * scale * (op.weight != nullptr ? weight[i] : 1) + bias[i];
    Pack<T>::rounded(y).store(row_of<T>(op.y, row, op.width), column, op.width);
  });
  if (threadIdx.x != 0) return;
  op.statistics[2 * row] = mean;
  op.statistics[2 * row + 1] = scale;
}

template <class T>
__global__ void layer_norm_backward(const LayerNormBackward op) {
  constexpr int N = kPackSize<T>;
  const std::int64_t row = blockIdx.x;
  const T* input = row_of<T>(op.x, row, op.width);
  const float mean = op.statistics[2 * row];
  const float scale = op.statistics[2 * row + 1];
  float weighted[N];
  const auto load_weighted = [&](std::int64_t column) {
    const auto dy = Pack<T>::load(row_of<T>(op.dy, row, op.width), column, op.width);
    const Pack<T> weight = load_or_zeros<T>(op.weight, column, op.width);
#pragma unroll
    for (int i = 0; i < N; ++i) weighted[i] = dy[i] * (op.weight != nullptr ? weight[i] : 1);
  };
  float sum = 0;
  float dot = 0;
  for_each_pack(input, op.width, [&](std::int64_t column, const Pack<T>& x) {
    load_weighted(column);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sum += weighted[i];
      dot += weighted[i] * (x[i] - mean);
    }
  });
  const float offset = reduce_along_x(sum, Add{}) / op.width;
  const float slope = reduce_along_x(dot, Add{}) / op.width * scale * scale;
  for_each_pack(input, op.width, [&](std::int64_t column, const Pack<T>& x) {
    load_weighted(column);
    float dx[N];
#pragma unroll
    for (int i = 0; i < N; ++i) dx[i] = (weighted[i] - ((x[i] - mean) * slope + offset)) * scale;
    Pack<T>::rounded(dx).store(row_of<T>(op.dx, row, op.width), column, op.width);
  });
}

template <class T>
__global__ void layer_norm_sums(const LayerNormBackward op, std::int64_t shares) {
  constexpr int N = kPackSize<T>;
  const Strip<T> strip(op.width);
  float sums[N] = {};
  float dots[N] = {};
  const std::int64_t step = shares * blockDim.y;
  for (std::int64_t row = strip.share * blockDim.y + threadIdx.y; row < op.rows; row += step) {
    const Pack<T> x = strip.load(op.x, row);
    const Pack<T> dy = strip.load(op.dy, row);
    const float mean = op.statistics[2 * row];
    const float scale = op.statistics[2 * row + 1];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      sums[i] += dy[i];
      dots[i] += dy[i] * (x[i] - mean) * scale;
    }
  }
  strip.write_sums(op.partials + strip.share * 2 * op.width, sums, dots);
}

template <class T>
Grid grid_of(const ChannelNorm& norm) {
  return grid_of_strips<T>(norm.shares() * norm.samples, norm.channels);
}

template <class T>
Grid grid_of_rows(std::int64_t rows, std::int64_t width) {
  return {rows, threads_for(ceil_div(width, 2 * kPackSize<T>), kDefaultThreads)};
}

void add_shares(CudaStream& stream, const ChannelNorm& norm) {
  const std::int64_t size = norm.share_size();
  if (norm.shares() > 1)
    add_partial_sums(stream, norm.partials + size, norm.shares() - 1, size, norm.partials, size);
}

// From `count` pairs of rows.
void add_to_gradients(CudaStream& stream, const float* sums, std::int64_t count, std::int64_t width,
                      float* dbias, float* dweight) {
  if (dbias != nullptr) add_partial_sums(stream, sums, count, 2 * width, dbias, width);
  if (dweight != nullptr) add_partial_sums(stream, sums + width, count, 2 * width, dweight, width);
}

}  // namespace

void ChannelNormForward::cuda(CudaStream& stream) const {
  constexpr const char* kWhat = "a batch or group norm";
  with_cuda_type(norm.dtype, [&]<class T>(T) {
    if (!norm.uses_running) {
      launch_grid(stream, kWhat, sum_distances<T>, grid_of<T>(norm), norm);
      add_shares(stream, norm);
    }
    launch_grid(stream, kWhat, finish_groups, grid_of_threads(norm.samples * norm.groups), *this);
    launch_grid(stream, kWhat, normalize_channels<T>, grid_of<T>(norm), *this);
  });
}

void ChannelNormBackward::cuda(CudaStream& stream) const {
  constexpr const char* kWhat = "a batch or group norm's backward";
  with_cuda_type(norm.dtype, [&]<class T>(T) {
    launch_grid(stream, kWhat, sum_gradients<T>, grid_of<T>(norm), *this);
    add_shares(stream, norm);
    launch_grid(stream, kWhat, finish_groups_backward<T>,
                grid_of_threads(norm.samples * norm.groups), *this);
    launch_grid(stream, kWhat, normalize_channels_backward<T>, grid_of<T>(norm), *this);
  });
  add_to_gradients(stream, norm.partials, norm.samples, norm.channels, dbias, dweight);
}

void LayerNormForward::cuda(CudaStream& stream) const {
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, "layer_norm", layer_norm_forward<T>, grid_of_rows<T>(rows, width), *this);
  });
}

void LayerNormBackward::cuda(CudaStream& stream) const {
  if (rows == 0) return;
  constexpr const char* kWhat = "layer_norm backward";
  const std::int64_t shares = partial_sums(ceil_div(rows, 4));
  with_cuda_type(dtype, [&]<class T>(T) {
    launch_grid(stream, kWhat, layer_norm_backward<T>, grid_of_rows<T>(rows, width), *this);
    if (dweight != nullptr || dbias != nullptr)
      launch_grid(stream, kWhat, layer_norm_sums<T>, grid_of_strips<T>(shares, width), *this,
                  shares);
  });
  add_to_gradients(stream, partials, shares, width, dbias, dweight);
}

}  // namespace rondo
