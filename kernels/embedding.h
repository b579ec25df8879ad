#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

/// out[i] = table[ids[i]], or NaN where the id is out of range.
struct GatherRows {
  DType dtype;
  const void* table;  // [table_rows, width]
  const std::int32_t* ids;
  void* out;  // [count, width]
  std::int64_t count, table_rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// table[ids[i]] = rows[i], for distinct ids. Those out of range are passed over.
struct ScatterRows {
  DType dtype;
  const void* rows;  // [count, width]
  const std::int32_t* ids;
  void* table;  // [table_rows, width]
  std::int64_t count, table_rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

/// dtable[ids[i]] += dy[i], in the order of i. The padding id and ids out of range are passed over.
struct EmbeddingBackward {
  DType dtype;
  const void* dy;  // [count, width]
  const std::int32_t* ids;
  float* dtable;  // [table_rows, width]
  std::int64_t count, table_rows, width;
  std::int32_t padding_id = -1;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
