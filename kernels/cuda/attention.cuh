#pragma once

#include "rondo/core/cuda/launch.cuh"
#include "rondo/kernels/attention.h"
#include "rondo/kernels/cuda/strided_rows.cuh"

// What the attention kernels share: which keys a query sees, which tile a block owns, and where a
// head's rows lie. Queries and keys are numbered from the start of their sequence.

namespace rondo {

// Two implementations. Each `backward` needs `delta` filled in.

/// On tensor cores: bf16 and fp16, heads of 64 and 128, and matrices aligned to 16 bytes.
namespace flash {
void forward(CudaStream& stream, const Attention& op);
void backward(CudaStream& stream, const AttentionBackward& kernel);
}  // namespace flash

/// For everything else.
namespace plain {
void forward(CudaStream& stream, const Attention& op);
void backward(CudaStream& stream, const AttentionBackward& kernel);
}  // namespace plain

struct Range {
  int begin;
  int end;

  __device__ static Range of(int first, int count) { return {first, first + count}; }
};

/// The only place that knows which keys a query sees.
struct Mask {
  int length;  // of the sequence
  int window;  // at most that

  /// Rows past the sequence's end are loaded as zeros, and need no masking.
  __device__ bool sees(int query, int key) const {
    return static_cast<unsigned>(query - key) < static_cast<unsigned>(window);
  }
  __device__ bool sees_all(Range queries, Range keys) const {
    return keys.end - 1 <= queries.begin && min(queries.end, length) - 1 - keys.begin < window;
  }
  __device__ bool sees_any(Range queries, Range keys) const {
    return queries.begin < length && keys.begin < queries.end &&
           queries.begin - (keys.end - 1) < window;
  }
  __device__ Range keys_seen_by(Range queries) const {
    return {max(queries.begin - (window - 1), 0), min(queries.end, length)};
  }
  __device__ Range queries_seeing(Range keys) const {
    return {keys.begin, min(keys.end - 1, length - window) + window};
  }
};

/// Blocks start roughly in the order of their index, and the longest should be first: the last
/// tiles of queries, and the first tiles of keys.
enum class TileOf { queries, keys };

/// The rows of one sequence and head that a block owns.
///
/// The lengths are on the device, so the grid has a slot for every tile that there might be:
/// sequence s has those from offsets[s] / tile_rows + s. That wastes at most one for each sequence,
/// however much their lengths differ.
class Tile {
 public:
  static std::int64_t blocks(const Attention& op, TileOf kind, int tile_rows) {
    return op.tokens == 0 ? 0 : (op.tokens / tile_rows + op.sequences) * heads_of(op, kind);
  }

  __device__ Tile(const Attention& op, TileOf kind, int tile_rows) : op_(op) {
    const unsigned block = kind == TileOf::keys ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const int slot = block / heads_of(op, kind);
    const auto first_slot = [&](int sequence) {
      return op.offsets[sequence] / tile_rows + sequence;
    };
    int sequence = 0;
    for (int end = op.sequences; end - sequence > 1;) {
      const int middle = sequence + (end - sequence) / 2;
      (first_slot(middle) <= slot ? sequence : end) = middle;
    }
    head = block % heads_of(op, kind);
    first_token_ = op.offsets[sequence];
    const int length = op.offsets[sequence + 1] - first_token_;
    mask = {length, min(length, op.window)};
    rows = Range::of((slot - first_slot(sequence)) * tile_rows, tile_rows);
  }

  __device__ bool is_empty() const { return rows.begin >= mask.length; }
  /// Query heads for each key and value head.
  __device__ int group() const { return op_.heads.query / op_.heads.key_value; }

  /// In `qkv` or its gradient.
  template <class T>
  __device__ StridedRows<T> queries(T* qkv, int query_head) const {
    return rows_in(qkv, op_.heads.qkv_width(), query_head);
  }
  template <class T>
  __device__ StridedRows<T> keys(T* qkv, int key_head) const {
    return queries(qkv, op_.heads.query + key_head);
  }
  template <class T>
  __device__ StridedRows<T> values(T* qkv, int key_head) const {
    return keys(qkv, op_.heads.key_value + key_head);
  }
  /// In `out` or its gradient.
  template <class T>
  __device__ StridedRows<T> outputs(T* out, int query_head) const {
    return rows_in(out, std::int64_t{op_.heads.query} * op_.heads.size, query_head);
  }
  /// In `log_sum_exp` or `delta`.
  __device__ float* statistics(float* all, int query_head) const {
    return all + query_head * op_.tokens + first_token_;
  }

  int head;    // a query head, or a key and value head
  Range rows;  // may run past the sequence's end
  Mask mask;

 private:
  __host__ __device__ static int heads_of(const Attention& op, TileOf kind) {
    return kind == TileOf::keys ? op.heads.key_value : op.heads.query;
  }

  template <class T>
  __device__ StridedRows<T> rows_in(T* matrix, std::int64_t width, int index) const {
    return {matrix + first_token_ * width + index * op_.heads.size, width, mask.length};
  }

  const Attention& op_;
  int first_token_;
};

}  // namespace rondo
