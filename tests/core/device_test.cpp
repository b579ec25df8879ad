#include "rondo/core/device.h"

#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <future>
#include <thread>

#include "rondo/core/host_pool.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::AllOf;
using testing::Each;
using testing::HasSubstr;

constexpr std::int64_t kElements = 1024;
constexpr std::size_t kBytes = kElements * sizeof(float);

std::shared_ptr<Device> small_device(const std::string& kind, const DeviceOptions& options) {
  if (kind == "cuda") return make_cuda_device(find_cuda_devices().count - 1, options);
  return make_cpu_device(0, options, std::make_shared<ThreadPool>(1));
}

/// Makes a stream fall behind, so that a missing wait shows. The simulator does that by itself.
void delay(Stream& stream) {
  if (stream.kind() != DeviceKind::cpu) return;
  static_cast<CpuStream&>(stream).run(
      [] { std::this_thread::sleep_for(std::chrono::milliseconds(10)); });
}

/// Holds a CPU stream back for as long as it lives.
class Gate {
 public:
  explicit Gate(Stream& stream) {
    static_cast<CpuStream&>(stream).run([opened = open_.get_future().share()] { opened.wait(); });
  }

 private:
  std::promise<void> open_;  // breaking it ends the wait
};

class Devices : public OnEachDevice {
 protected:
  /// Pinned, so that copies are asynchronous.
  static Tensor host_tensor(Device& device, float value) {
    Tensor tensor = allocate_page_tensor(kElements, DType::fp32);
    EXPECT_TRUE(storage_of(tensor).pin(device));
    std::fill_n(address_of<float>(tensor), kElements, value);
    return tensor;
  }
};
INSTANTIATE_ON_EACH_DEVICE(Devices);

TEST_P(Devices, AStreamRunsInOrderAndOthersWaitForItsEvents) {
  const auto device = make_device(GetParam());
  Stream &up = device->add_stream(), &down = device->add_stream();
  const Tensor from = host_tensor(*device, 5), to = host_tensor(*device, -1);
  const auto block = device->allocate(kBytes, up);
  EXPECT_EQ(block->device(), device.get());
  delay(up);
  up.copy(block->data(), address_of(from), kBytes);
  up.zero(block->data(), sizeof(float));
  up.copy(block->data(), address_of(from), 0);
  down.wait(Event());
  down.wait(up.record(Waiter::stream));
  down.copy(address_of(to), block->data(), kBytes);
  const Event done = down.record(Waiter::host);
  std::async(std::launch::async, [&] { done.synchronize(); }).get();

  EXPECT_TRUE(done.is_complete());
  std::vector<float> expected(kElements, 5);
  expected[0] = 0;
  EXPECT_EQ(floats_of(to), expected);
}

TEST_P(Devices, AStreamWaitsForAnotherDevice) {
  for (const std::string& other_kind : {GetParam(), std::string("cpu")}) {
    const auto first = make_device(other_kind), second = small_device(GetParam(), {kBytes});
    Stream &writer = first->add_stream(), &reader = second->add_stream();
    const Tensor staged = host_tensor(*second, 1), result = host_tensor(*second, 2);
    const auto there = first->allocate(kBytes, writer), here = second->allocate(kBytes, reader);
    delay(writer);
    writer.zero(there->data(), kBytes);
    writer.copy(address_of(staged), there->data(), kBytes);
    reader.wait(writer.record(Waiter::stream));
    reader.copy(here->data(), address_of(staged), kBytes);
    reader.copy(address_of(result), here->data(), kBytes);
    reader.synchronize();
    EXPECT_THAT(floats_of(result), Each(0));
  }
}

TEST_P(Devices, ADroppedBlockIsReusedOnlyAfterEveryStreamThatUsedIt) {
  for (const bool bypass : {false, true}) {
    for (const bool by_event : {false, true}) {
      const auto device = small_device(GetParam(), {kBytes, bypass});
      Stream &owner = device->add_stream(), &reader = device->add_stream();
      Stream& next = device->add_stream();
      const Tensor from = host_tensor(*device, 5), to = host_tensor(*device, -1);
      auto block = device->allocate(kBytes, owner);
      const std::byte* address = block->data();
      owner.copy(block->data(), address_of(from), kBytes);
      reader.wait(owner.record(Waiter::stream));
      delay(reader);
      reader.copy(address_of(to), block->data(), kBytes);
      by_event ? block->used_until(reader.record(Waiter::stream)) : block->used_on(reader);
      block.reset();

      block = device->allocate(kBytes, next);
      EXPECT_TRUE(bypass || block->data() == address);
      next.zero(block->data(), kBytes);
      next.synchronize();
      reader.synchronize();
      EXPECT_THAT(floats_of(to), Each(5));
    }
  }
}

TEST_P(Devices, RunOutOfMemoryAtTheirCapAndRecover) {
  for (const bool bypass : {false, true}) {
    const auto device = small_device(GetParam(), {3 * kBytes, bypass});
    Stream& stream = device->add_stream();
    auto low = device->allocate(kBytes - 1, stream);
    auto high = device->allocate(kBytes, stream, End::high);
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(high->data()) % kAlignment, 0);
    EXPECT_TRUE(bypass || high->data() == low->data() + 2 * kBytes);
    EXPECT_THAT(error_of<OutOfMemory>([&] { device->allocate(2 * kBytes, stream); }),
                AllOf(HasSubstr(device->name()), HasSubstr("8.0 KiB of its 12.0 KiB")));
    low.reset();
    EXPECT_EQ(device->bytes_in_use(), kBytes);
    EXPECT_NE(device->allocate(2 * kBytes, stream), nullptr);
    EXPECT_EQ(device->peak_bytes(), 3 * kBytes);
  }
}

TEST_P(Devices, StorageKeepsItsDeviceAndEventsOutliveIt) {
  auto device = make_device(GetParam());
  const std::weak_ptr<Device> watch = device;
  Stream& stream = device->add_stream();
  auto block = device->allocate(kBytes, stream);
  device.reset();
  delay(stream);
  stream.zero(block->data(), kBytes);
  const Event event = stream.record(Waiter::host);
  EXPECT_FALSE(watch.expired());
  block.reset();
  EXPECT_TRUE(watch.expired());
  EXPECT_TRUE(event.is_complete());
}

TEST_P(Devices, HostMemoryOutlivesTheCopiesThatItWasToldOf) {
  const auto device = make_device(GetParam());
  Stream& stream = device->add_stream();
  const auto block = device->allocate(kBytes, stream);
  const auto pool = std::make_shared<HostPool>(device);
  const Tensor result = host_tensor(*device, -1);
  for (const bool from_pool : {false, true}) {
    Tensor from = from_pool ? allocate_tensor(*pool, stream, {kElements}, DType::fp32)
                            : host_tensor(*device, 0);
    std::fill_n(address_of<float>(from), kElements, 5 + from_pool);
    delay(stream);
    stream.copy(block->data(), address_of(from), kBytes);
    storage_of(from).used_until(stream.record(Waiter::stream));
    from = {};
    pool->reclaim();
    std::fill_n(pool->allocate(kBytes, End::low)->data(), kBytes, std::byte{0});
    stream.copy(address_of(result), block->data(), kBytes);
    stream.synchronize();
    EXPECT_THAT(floats_of(result), Each(5 + from_pool));
  }
  EXPECT_EQ(pool->take_warning(), "");
}

TEST(HostPool, GrowsOnlyWhileCopiesHoldItsPieces) {
  constexpr std::size_t kSlab = 3 << 20;
  const auto device = make_device("cpu");
  Stream& stream = device->add_stream();
  const auto pool = std::make_shared<HostPool>(device);
  pool->reserve(kSlab);
  pool->reserve(kSlab);
  for (int i = 0; i < 3; ++i) pool->allocate(kSlab, stream);
  EXPECT_EQ(pool->size(), kSlab);
  {
    const Gate gate(stream);
    for (int i = 0; i < 2; ++i) {
      pool->allocate(kSlab, stream)->used_until(stream.record(Waiter::stream));
    }
    EXPECT_EQ(pool->size(), 2 * kSlab);
  }
  stream.synchronize();
  const auto first = pool->allocate(kSlab, stream), second = pool->allocate(kSlab, stream);
  EXPECT_NE(first->data(), second->data());
  EXPECT_EQ(pool->size(), 2 * kSlab);
}

TEST(CpuDevice, AllocatingNeverWaitsAndNeighboursDoNotHoldAStreamBack) {
  const auto device = small_device("cpu", {2 * kBytes, false});
  Stream &stuck = device->add_stream(), &idle = device->add_stream();
  Stream& heir = device->add_stream();
  const Gate gate(stuck);
  device->allocate(kBytes, stuck, End::high);
  const auto neighbour = device->allocate(kBytes, idle);
  idle.synchronize();
  const auto inherited = device->allocate(kBytes, heir);
  EXPECT_FALSE(heir.record(Waiter::host).is_complete());
}

TEST(CpuDevice, AFailureStopsItsStreamAndThoseThatWaitForIt) {
  const auto device = make_device("cpu");
  auto& failing = static_cast<CpuStream&>(device->add_stream());
  auto& waiting = static_cast<CpuStream&>(device->add_stream());
  failing.run([] { throw DeviceError("broken"); });
  failing.run([] { ADD_FAILURE(); });
  waiting.wait(failing.record(Waiter::stream));
  waiting.run([] { ADD_FAILURE(); });
  EXPECT_EQ(error_of<DeviceError>([&] { waiting.synchronize(); }), "broken");
  EXPECT_EQ(error_of<DeviceError>([&] { failing.synchronize(); }), "broken");
}

TEST(CpuDevice, WithTheArenaOffNewBlocksHoldNaN) {
  const bool was_off = arena_is_switched_off();
  ::setenv("RONDO_ARENA", "off", 1);
  const auto device = make_device("cpu");
  if (!was_off) ::unsetenv("RONDO_ARENA");
  Stream& stream = device->add_stream();
  for (int i = 0; i < 2; ++i) {
    const Tensor tensor = allocate_tensor(*device, stream, {kElements}, DType::fp32);
    EXPECT_TRUE(std::isnan(address_of<float>(tensor)[kElements - 1]));
    stream.zero(address_of(tensor), kBytes);
    stream.synchronize();
  }
}

TEST(ShapeOnlyDevice, MeasuresMoreThanTheMachineHas) {
  const auto device = make_shape_only_device();
  Stream& stream = device->add_stream();
  const Tensor kept = allocate_tensor(*device, stream, {1 << 20, 1 << 20}, DType::bf16);
  stream.zero(address_of(kept), kept.bytes());
  for (int i = 0; i < 2; ++i) device->allocate(kept.bytes(), stream);
  EXPECT_EQ(device->peak_bytes(), std::size_t{4} << 40);
  EXPECT_THAT(error_of([&] { kept.to(DType::fp32); }), HasSubstr("host memory"));
}

}  // namespace
}  // namespace rondo::test
