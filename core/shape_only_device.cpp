#include "rondo/core/device.h"

namespace rondo {
namespace {

constexpr std::size_t kCapacity = std::size_t{1} << 56;

class ShapeOnlyStream final : public Stream {
 public:
  explicit ShapeOnlyStream(const Device& device) : Stream(DeviceKind::shape_only, &device) {}

  Event record(Waiter /*waiter*/) override { return {}; }
  void wait(const Event& /*event*/) override {}
  void copy(void* /*to*/, const void* /*from*/, std::size_t /*bytes*/) override {}
  void zero(void* /*data*/, std::size_t /*bytes*/) override {}
};

class ShapeOnlyDevice final : public Device {
 public:
  ShapeOnlyDevice()
      : Device(DeviceKind::shape_only, "shape-only", {.memory = kCapacity, .bypass_arena = false}) {
  }

 private:
  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<ShapeOnlyStream>(*this);
  }

  // Addresses that no process can map: they compare as real ones do, and fault if read.
  std::byte* reserve() override {
    return reinterpret_cast<std::byte*>(4 * kCapacity);  // NOLINT(performance-no-int-to-ptr)
  }
  std::byte* allocate_alone(std::size_t /*bytes*/, Stream& /*stream*/) override { return nullptr; }
  void free_alone(std::byte* /*data*/, Stream& /*stream*/) override {}
};

}  // namespace

std::shared_ptr<Device> make_shape_only_device() { return std::make_shared<ShapeOnlyDevice>(); }

}  // namespace rondo
