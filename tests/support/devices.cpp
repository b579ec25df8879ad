#include "rondo/tests/support/devices.h"

#include "rondo/core/context.h"

namespace rondo::test {
namespace {

void copy_and_wait(const Tensor& to, const Tensor& from) {
  Stream& stream = Context::current().stream();
  if (from.bytes() > 0) stream.copy(address_of(to), address_of(from), from.bytes());
  stream.synchronize();
}

}  // namespace

void OnEachDevice::SetUp() {
  if (!on_cuda()) return;
  const CudaDevices devices = find_cuda_devices();
  if (devices.count == 0) GTEST_SKIP() << "no CUDA device: " << devices.problem;
}

std::shared_ptr<Device> make_device(const std::string& kind, int threads) {
  const DeviceOptions options{.memory = std::size_t{64} << 20};
  if (kind == "cuda") return make_cuda_device(0, options);
  return make_cpu_device(0, options, std::make_shared<ThreadPool>(threads));
}

Tensor upload(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  Tensor copy = empty(tensor.shape(), tensor.dtype());
  copy_and_wait(copy, tensor);
  return copy;
}

Tensor download(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  Tensor copy = Tensor::zeros(tensor.shape(), tensor.dtype());
  copy_and_wait(copy, tensor);
  return copy;
}

std::vector<float> floats_of(const Tensor& tensor) {
  const Tensor widened = (tensor.on_host() ? tensor : download(tensor)).to(DType::fp32);
  const std::span<const float> elements = widened.elements<float>();
  return {elements.begin(), elements.end()};
}

}  // namespace rondo::test
