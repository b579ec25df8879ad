#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <optional>

#include "rondo/core/context.h"
#include "rondo/tests/kernels/cases.h"
#include "rondo/tests/support/devices.h"

namespace rondo::test {

using Floats = std::vector<float>;

constexpr DType kDtypes[] = {DType::fp32, DType::bf16, DType::fp16};

/// A device with one stream, whose new tensors are all NaN so that an element left unwritten shows.
class Bench : public Allocator {
 public:
  explicit Bench(const std::string& kind, int threads = 2)
      : device_(make_device(kind, threads)), stream_(device_->add_stream()) {}

  Stream& stream() const { return stream_; }
  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& stream) override;

 private:
  std::shared_ptr<Device> device_;
  Stream& stream_;
};

/// A test whose body runs in a context on each device.
class InContext : public OnEachDevice {
 protected:
  void SetUp() override;

  Tape& tape() const { return *Context::current().tape(); }
  /// Calls `body` once, or on the CPU once for each instruction set that it has.
  void on_each_instruction_set(const std::function<void()>& body) const;

 private:
  std::optional<Bench> bench_;
  std::shared_ptr<Tape> tape_;
  std::optional<Context> context_;
};

/// Makes the CPU kernels use each instruction set that this processor has, and calls `body`.
void for_each_instruction_set(const std::function<void()>& body);

/// Noise that `dtype` holds exactly.
Array random_array(const Input& input, DType dtype, std::uint64_t seed);
/// On the current context's device.
Tensor to_tensor(const Array& array, DType dtype);

Problem make_problem(const Case& test, DType dtype);

struct RunOptions {
  /// Weights are Parameters, whose gradients are added to fp32 sinks that hold `earlier_gradient`.
  /// Otherwise all inputs are leaves.
  bool sinks = false;
  /// The input that wants no gradient.
  std::optional<std::size_t> frozen;
};

Array earlier_gradient(const Shape& shape);

/// In host memory.
struct Results {
  Tensors outputs;
  Tensors gradients;
};

/// Forward and backward.
Results run(const Case& test, const Problem& problem, Bench& bench, const RunOptions& options = {});

/// The error that rounding explains in a result stored as `result_dtype`.
struct Tolerance {
  DType dtype;
  int inner_roundings = 0;

  double of(const Real& expected, DType result_dtype) const;
};

testing::AssertionResult is_close(const Tensor& actual, const Array& expected, Tolerance tolerance);
/// Whether two results for `expected` are no further apart than their tolerances allow.
testing::AssertionResult agree(const Tensor& a, const Tensor& b, const Array& expected,
                               Tolerance tolerance);
/// Of host tensors.
testing::AssertionResult same_bits(const Tensor& a, const Tensor& b);

}  // namespace rondo::test
