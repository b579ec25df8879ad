#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "rondo/core/device.h"
#include "rondo/core/tensor.h"

namespace rondo::test {

/// Ample for a toy model on one device.
constexpr std::size_t kMemory = 8 << 20;

/// Runs each test on "cpu" and on "cuda". The latter is skipped where there is no CUDA device.
class OnEachDevice : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  bool on_cuda() const { return GetParam() == "cuda"; }
};

/// The first device of `kind`, "cpu" or "cuda", with a small arena. `threads` is for the CPU.
std::shared_ptr<Device> make_device(const std::string& kind, int threads = 2);

/// A copy of a host tensor on the current context's device. No tensor gives no tensor.
Tensor upload(const Tensor& tensor);
/// The reverse, once the current context's stream has finished its work.
Tensor download(const Tensor& tensor);
/// The elements of a tensor of a compute dtype, on the host or on the current context's device.
std::vector<float> floats_of(const Tensor& tensor);

}  // namespace rondo::test

/// Instantiates the TEST_Ps of a class derived from OnEachDevice, as SUITE.TEST/cpu and /cuda.
#define INSTANTIATE_ON_EACH_DEVICE(suite)                           \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& device) { return device.param; })
