// The fp32 tiles that attention works on, and the three products between them.
#if defined(RONDO_KERNELS_CPU_ATTENTION_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef RONDO_KERNELS_CPU_ATTENTION_TILES_INL_H_
#undef RONDO_KERNELS_CPU_ATTENTION_TILES_INL_H_
#else
#define RONDO_KERNELS_CPU_ATTENTION_TILES_INL_H_
#endif

#include <algorithm>
#include <cmath>

#include "rondo/core/numeric.h"
#include "rondo/kernels/cpu/scratch.h"
#include "rondo/kernels/cpu/tile-inl.h"
#include "rondo/kernels/cpu/token_blocks.h"

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {

/// Tokens in a tile.
inline constexpr std::int64_t kTile = 64;
inline constexpr std::int64_t kTileStride = kTile + kRowPadding;
static_assert(kTile % kPanelColumns == 0);

// One head of some tokens, in an array that is laid out like `qkv` or like `out`.

template <class Void>
Submatrix<Void> query_heads(const Attention& op, Void* qkv, int head, Tokens tokens) {
  const std::int64_t stride = op.heads.qkv_width();
  const std::int64_t first = tokens.begin * stride + head * op.heads.size;
  return {qkv, op.dtype, first, stride, tokens.size(), op.heads.size};
}

template <class Void>
Submatrix<Void> key_heads(const Attention& op, Void* qkv, int head, Tokens tokens) {
  return query_heads(op, qkv, op.heads.query + head, tokens);
}

template <class Void>
Submatrix<Void> value_heads(const Attention& op, Void* qkv, int head, Tokens tokens) {
  return key_heads(op, qkv, op.heads.key_value + head, tokens);
}

template <class Void>
Submatrix<Void> out_heads(const Attention& op, Void* out, int head, Tokens tokens) {
  const std::int64_t stride = op.heads.query * op.heads.size;
  const std::int64_t first = tokens.begin * stride + head * op.heads.size;
  return {out, op.dtype, first, stride, tokens.size(), op.heads.size};
}

/// Memory for `count` tiles of any of the kinds below.
class TileMemory {
 public:
  TileMemory(const Attention& op, std::int64_t count)
      : head_size_(op.heads.size), scratch_(count * tile_elements()) {}

  std::int64_t head_size() const { return head_size_; }
  float* take() { return scratch_.take(tile_elements()); }

 private:
  std::int64_t tile_elements() const { return round_up(head_size_, kTile) * kTileStride; }

  std::int64_t head_size_;
  Scratch scratch_;
};

/// [token, element of a head].
struct HeadRows {
  explicit HeadRows(TileMemory& memory)
      : size(memory.head_size()),
        stride(round_up(size, kPanelColumns) + kRowPadding),
        data(memory.take()) {}

  void clear() const { std::fill_n(data, kTile * stride, 0.0F); }
  void widen_from(const Submatrix<const void>& heads) const { widen(heads, data, stride); }
  void narrow_into(const Submatrix<void>& heads) const { narrow(data, stride, heads); }

  std::int64_t size, stride;
  float* data;
};

/// [element of a head, token].
struct HeadColumns {
  HeadColumns(std::int64_t head_size, float* elements) : size(head_size), data(elements) {}
  explicit HeadColumns(TileMemory& memory) : HeadColumns(memory.head_size(), memory.take()) {}

  void clear() const { std::fill_n(data, size * kTileStride, 0.0F); }

  void transpose_from(const HeadRows& rows, Tokens tokens) const {
    if (tokens.size() < kTile) clear();
    transpose(rows.data, rows.stride, tokens.size(), size, data, kTileStride);
  }

  void transpose_into(const HeadRows& rows, Tokens tokens) const {
    transpose(data, kTileStride, size, tokens.size(), rows.data, rows.stride);
  }

  /// Multiplies a vector's worth of tokens, from `lane` on.
  HWY_INLINE void scale_lanes(std::int64_t lane, Floats factors) const {
    float* lanes = data + lane;
    for (std::int64_t i = size; i > 0; --i, lanes += kTileStride)
      store(lanes, load(lanes) * factors);
  }

  std::int64_t size;
  float* data;
};

struct KeyTile {
  static constexpr int kTiles = 2;

  explicit KeyTile(TileMemory& memory) : keys(memory), values(memory) {}

  void read(const Attention& op, Tokens range, int head) {
    tokens = range;
    keys.widen_from(key_heads(op, op.qkv, head, tokens));
    values.widen_from(value_heads(op, op.qkv, head, tokens));
  }

  Tokens tokens;
  HeadRows keys, values;
};

/// [key, query]: a number for each pair of tokens in two tiles.
class Scores {
 public:
  explicit Scores(TileMemory& memory) : data_(memory.take()) {}

  Tokens keys() const { return keys_; }
  float* of_key(std::int64_t key) const { return data_ + key * kTileStride; }

  /// Each pair's dot product.
  void compute(const HeadRows& of_keys, Tokens keys, const HeadColumns& of_queries,
               Tokens queries) {
    keys_ = keys;
    queries_ = queries;
    multiply({keys.size(), queries.size(), of_keys.size, of_keys.data, of_keys.stride, 1,
              of_queries.data, kTileStride, of_key(0), kTileStride});
  }

  /// Sets to minus infinity the scores of keys that come after their query, or before its window.
  void mask(std::int64_t window) const {
    for (std::int64_t key = 1; keys_.begin == queries_.begin && key < keys_.size(); ++key)
      std::fill_n(of_key(key), key, -HUGE_VALF);
    for (std::int64_t key = 0; key < keys_.size(); ++key) {
      const std::int64_t seeing = keys_.begin + key + window - queries_.begin;
      if (seeing >= queries_.size()) break;
      std::fill(of_key(key) + std::max<std::int64_t>(seeing, 0), of_key(key) + kTile, -HUGE_VALF);
    }
  }

  /// Adds to each query's sum the keys' rows, weighted by these numbers.
  void add_over_keys(const HeadRows& of_keys, const HeadColumns& sums) const {
    multiply({sums.size, queries_.size(), keys_.size(), of_keys.data, 1, of_keys.stride, of_key(0),
              kTileStride, sums.data, kTileStride, true});
  }

  /// Adds to each key's sum the queries' rows, weighted by these numbers.
  void add_over_queries(const HeadRows& of_queries, const HeadRows& sums) const {
    multiply({keys_.size(), sums.size, queries_.size(), of_key(0), kTileStride, 1, of_queries.data,
              of_queries.stride, sums.data, sums.stride, true});
  }

 private:
  float* data_;
  Tokens keys_, queries_;
};

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
