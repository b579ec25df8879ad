#pragma once

#include "rondo/core/dtype.h"
#include "rondo/core/stream.h"

namespace rondo {

struct SwigluForward {
  DType dtype;
  const void* gate_up;  // [rows, 2 * width]
  void* y;              // [rows, width]
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

struct SwigluBackward {
  DType dtype;
  const void* gate_up;
  const void* dy;
  void* dgate_up;
  std::int64_t rows, width;

  void cpu() const;
  void cuda(CudaStream& stream) const;
};

}  // namespace rondo
