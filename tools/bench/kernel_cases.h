#pragma once

#include <algorithm>

#include "rondo/core/launch.h"
#include "rondo/kernels/head_layout.h"
#include "rondo/kernels/matmul.h"
#include "rondo/tools/bench/roofline.h"

// What the cases of bench_kernels are written in.

namespace rondo::bench {

struct Model {
  std::string_view name;
  std::int64_t hidden, intermediate;
  Heads heads;
  std::int64_t vocabulary;
};

/// One micro-batch of a model.
struct Shapes : Model {
  std::int64_t row, tokens;

  std::int64_t attended() const { return std::int64_t{heads.query} * heads.size; }
  /// What linear_cross_entropy takes at a time.
  std::int64_t logit_rows() const { return std::min({tokens, hidden, std::int64_t{2048}}); }
};

/// One set of a kernel's arguments. Asking for them counts the kernel's work.
class Operands {
 public:
  explicit Operands(Rig& rig) : dtype(rig.dtype()), rig_(rig) {}

  void* in(std::int64_t count) { return add(count, dtype, 1, 0); }
  void* out(std::int64_t count) { return add(count, dtype, 0, 1); }
  void* in_out(std::int64_t count) { return add(count, dtype, 1, 1); }
  float* floats_in(std::int64_t count) { return floats(count, 1, 0); }
  float* floats_out(std::int64_t count) { return floats(count, 0, 1); }
  float* sums(std::int64_t count) { return floats(count, 1, 1); }
  template <class T>
  T* workspace(std::int64_t count) {
    return address_of<T>(tensors_.emplace_back(empty({count}, dtype_of<T>())));
  }
  const float* constants(std::int64_t count, float value) {
    work.read += count * sizeof(float);
    return address_of<float>(
        tensors_.emplace_back(copy_here(Tensor::from(std::vector(count, value)))));
  }
  /// 0, step, 2 step, ..., modulo `limit`.
  const std::int32_t* indices(std::int64_t count, std::int64_t step, std::int64_t limit) {
    std::vector<std::int32_t> values(count);
    for (std::int64_t i = 0; i < count; ++i) values[i] = i * step % limit;
    work.read += count * sizeof(std::int32_t);
    return address_of<std::int32_t>(tensors_.emplace_back(copy_here(Tensor::from(values))));
  }

  template <class Kernel>
  void time(const Kernel& kernel) {
    if constexpr (requires { kernel.flops(); }) work.flops = kernel.flops();
    if constexpr (std::is_same_v<Kernel, Matmul>) {
      queue = [kernel] { matmul(kernel); };
    } else {
      queue = [kernel] { launch(kernel); };
    }
  }

  DType dtype;
  Work work;
  std::size_t bytes = 0;
  std::function<void()> queue;

 private:
  void* add(std::int64_t count, DType type, int reads, int writes) {
    const Tensor& tensor = tensors_.emplace_back(rig_.random(count, type));
    bytes += tensor.bytes();
    work.read += reads * tensor.bytes();
    work.written += writes * tensor.bytes();
    return address_of(tensor);
  }
  float* floats(std::int64_t count, int reads, int writes) {
    return static_cast<float*>(add(count, DType::fp32, reads, writes));
  }

  Rig& rig_;
  std::vector<Tensor> tensors_;
};

/// Its name begins with the kernel's, which is how the tests see that none is left out.
struct Case {
  std::string name;
  std::function<void(Operands&)> prepare;
};
using Cases = std::vector<Case>;

/// The kernels under the general ops: broadcasting, reductions, softmax and the like.
void add_op_cases(Cases& cases, const Shapes& shapes);
/// Mixtures of experts, packed weights, DeltaNets and decoding.
void add_expert_cases(Cases& cases, const Shapes& shapes);
/// Convolution, normalisation and pooling. Call it while the Rig lives.
void add_layer_cases(Cases& cases, const Shapes& shapes);

}  // namespace rondo::bench
