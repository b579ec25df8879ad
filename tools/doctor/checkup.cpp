#include "rondo/tools/doctor/checkup.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "rondo/core/check.h"
#include "rondo/core/context.h"
#include "rondo/core/device.h"
#include "rondo/core/elementwise.h"
#include "rondo/core/module.h"
#include "rondo/core/say.h"
#include "rondo/kernels/matmul.h"
#include "rondo/optim/adamw.h"
#include "rondo/optim/update.h"
#include "rondo/runtime/device_list.h"

namespace rondo {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;
// Beyond most processors' caches.
constexpr std::size_t kSweptBytes = 512 * kMebibyte;
constexpr std::size_t kStateBytesPerParameter = 14;

// How much work a device is measured with.
struct Effort {
  /// Of each measurement.
  double seconds;
  std::int64_t matrix_side;
  /// Queued between waits, so that the waits do not show.
  int repeats;
  std::size_t copied_bytes;

  // Room for three matrices, or for a copy each way, and for cuBLAS's workspace.
  std::size_t arena_bytes(DType widest) const {
    return std::max<std::size_t>(4 * size_of(widest) * matrix_side * matrix_side,
                                 2 * copied_bytes) +
           kMebibyte;
  }
};

constexpr Effort kCardEffort{0.08, 4096, 8, 32 * kMebibyte};
// For a card's bf16 rate, which speeds are set against: large enough to reach the peak, and long
// enough for the clock to meet its power limit.
constexpr Effort kSustainedEffort{1, 8192, 2, 0};
constexpr Effort kCpuEffort{0.15, 1024, 1, 32 * kMebibyte};
constexpr Effort kTokenEffort{0, 64, 1, kMebibyte / 16};

// The median rate of `work`, which does `amount` each time. The first time, which touches pages and
// loads kernels, does not count.
double rate_of(double amount, double seconds, const std::function<void()>& work) {
  work();
  std::vector<double> times;
  const double end = steady_seconds() + seconds;
  while (times.size() < 3 || steady_seconds() < end) {
    const double start = steady_seconds();
    work();
    times.push_back(steady_seconds() - start);
  }
  std::sort(times.begin(), times.end());
  return amount / times[times.size() / 2];
}

// In place, as the optimizer works: a copy would also read the lines that it overwrites.
double measure_host_memory(std::size_t bytes, double seconds) {
  const std::shared_ptr<Storage> pages = allocate_host_pages(bytes);
  auto* words = reinterpret_cast<std::uint64_t*>(pages->data());
  return rate_of(2 * static_cast<double>(bytes), seconds, [&] {
    parallel_for(static_cast<std::int64_t>(bytes / sizeof *words), kMebibyte / sizeof *words,
                 [words](std::int64_t begin, std::int64_t end) {
                   for (std::int64_t i = begin; i < end; ++i) ++words[i];
                 });
  });
}

struct Weights : Module {
  explicit Weights(std::int64_t count) : all(add_parameter("all", {count}, {.mean = 1})) {}
  Parameter all;
};

double measure_optimizer(std::size_t bytes, double seconds) {
  const auto count = static_cast<std::int64_t>(bytes / kStateBytesPerParameter);
  const auto weights = std::make_shared<Weights>(count);
  initialize({weights}, DType::bf16, 0);
  ParameterBlock& block = *state_of(weights->all).block();
  const Tensor gradient = block.gradient();
  // About 0.01. Pages that were never written would all be one page, in the cache.
  std::memset(address_of(gradient), 0x3C, gradient.bytes());
  AdamW optimizer(weights->parameters());
  return rate_of(static_cast<double>(count), seconds, [&] {
    const std::shared_ptr<Update> update = next_update(optimizer);
    update->prepare(block);
    update->apply({block, block.weights(), gradient, 1, block.weights()});
  });
}

// The values are random, since a card draws less power on zeros, and so runs faster.
double measure_matmul(Device& device, Stream& stream, DType dtype, const Effort& effort,
                      bool fp16_accumulation = false) {
  constexpr std::int64_t kRandomRows = 64;
  const std::int64_t side = effort.matrix_side;
  const Tensor normal = Tensor::zeros({kRandomRows, side}, DType::fp32);
  RandomKey().normal(0, normal.elements<float>());
  const Tensor rows = normal.to(dtype);

  const Context context(stream, device, {.fp16_accumulation = fp16_accumulation});
  const Tensor a = empty({side, side}, dtype);
  const Tensor b = empty({side, side}, dtype);
  const Tensor c = empty({side, side}, dtype);
  for (const Tensor& factor : {a, b}) {
    for (std::int64_t row = 0; row < side; row += kRandomRows)
      copy_into(view(factor, row * side, rows.shape()), rows, stream);
  }
  const Matmul product{dtype,
                       side,
                       side,
                       side,
                       {address_of(a), side},
                       {address_of(b), side, /*transposed=*/true},
                       address_of(c),
                       side,
                       dtype};
  return rate_of(effort.repeats * product.flops(), effort.seconds, [&] {
    for (int i = 0; i < effort.repeats; ++i) matmul(product);
    stream.synchronize();
  });
}

// One direction of a device's link.
class Lane {
 public:
  Lane(Device& device, Stream& stream, bool uploads, const Effort& effort)
      : stream_(stream),
        uploads_(uploads),
        effort_(effort),
        host_(allocate_host_pages(effort.copied_bytes)),
        on_device_(device.allocate(effort.copied_bytes, stream)) {
    std::memset(host_->data(), 1, effort.copied_bytes);
    stream.zero(on_device_->data(), effort.copied_bytes);
    host_->used_on(stream);
  }

  bool pin(Device& device) { return host_->pin(device); }
  void queue() {
    std::byte* to = (uploads_ ? on_device_ : host_)->data();
    stream_.copy(to, (uploads_ ? host_ : on_device_)->data(), effort_.copied_bytes);
  }
  void wait() { stream_.synchronize(); }

 private:
  Stream& stream_;
  bool uploads_;
  Effort effort_;
  std::shared_ptr<Storage> host_;
  std::shared_ptr<Storage> on_device_;
};

CopyRates measure_copies(Lane& up, Lane& down, const Effort& effort) {
  const auto rate = [&](std::initializer_list<Lane*> lanes) {
    return rate_of(static_cast<double>(effort.repeats * effort.copied_bytes), effort.seconds, [&] {
      for (int i = 0; i < effort.repeats; ++i) {
        for (Lane* lane : lanes) lane->queue();
      }
      for (Lane* lane : lanes) lane->wait();
    });
  };
  return {rate({&up}), rate({&down}), rate({&up, &down})};
}

void measure(Device& device, const Effort& effort, const Effort& in_bf16, DeviceCheckup& found) {
  Stream& first = device.add_stream();
  Stream& second = device.add_stream();
  for (const DType dtype : {DType::bf16, DType::fp16, DType::fp32})
    found.matmul_rates[dtype] =
        measure_matmul(device, first, dtype, dtype == DType::bf16 ? in_bf16 : effort);
  const bool is_card = found.kind == DeviceKind::cuda;
  if (is_card)
    found.fp16_accumulation_rate = measure_matmul(device, first, DType::fp16, effort, true);
  Lane up(device, first, /*uploads=*/true, effort);
  Lane down(device, second, /*uploads=*/false, effort);
  (is_card ? found.staged : found.plain) = measure_copies(up, down, effort);
  if (is_card && up.pin(device) && down.pin(device))
    found.pinned = measure_copies(up, down, effort);
}

bool is_simulated() {
  const char* setting = std::getenv("CUDASIM");
  return setting != nullptr && std::string_view(setting) == "1";
}

DeviceCheckup check_device(DeviceKind kind, int index, const Effort& effort,
                           const std::shared_ptr<ThreadPool>& threads) {
  const bool is_card = kind == DeviceKind::cuda;
  DeviceCheckup bare{kind, index, fmt::format("{}:{}", is_card ? "cuda" : "cpu", index)};
  DeviceOptions options{.memory = effort.arena_bytes(DType::fp32),
                        .pinning = std::make_shared<Pinning>(PinningOptions{.streams = 2})};
  try {
    DeviceCheckup found = bare;
    if (is_card) {
      const std::shared_ptr<Device> whole = make_cuda_device(index, {});  // reserves nothing yet
      found.name = bare.name = whole->name();
      found.memory = whole->capacity();
      found.numa_node = numa_node_of_card(index);
      RONDO_CHECK(found.memory >= options.memory,
                  "only {} of it is free. Stop the programs that use it.",
                  format_bytes(found.memory));
    }
    const std::size_t sustained_bytes = kSustainedEffort.arena_bytes(DType::bf16);
    const bool sustains = is_card && !is_simulated() && found.memory >= sustained_bytes;
    if (sustains) options.memory = std::max(options.memory, sustained_bytes);
    measure(
        *(is_card ? make_cuda_device(index, options) : make_cpu_device(index, options, threads)),
        effort, sustains ? kSustainedEffort : effort, found);
    return found;
  } catch (const Error& error) {
    bare.problem = error.what();
    return bare;
  }
}

}  // namespace

Checkup check_machine(const CheckupOptions& options, const Log& log) {
  const auto threads = std::make_shared<ThreadPool>(options.threads);
  const ThreadPool::Scope scope(*threads);
  Checkup checkup{.is_simulated = is_simulated(),
                  .processor = processor_name(),
                  .simd = simd_level(),
                  .threads = threads->threads(),
                  .limits = process_limits(),
                  .available_memory = available_host_memory(),
                  .numa_nodes = Topology::of_this_machine().nodes()};
  std::vector<DeviceList> lists;
  if (options.devices == "auto") {
    const CudaDevices cuda = find_cuda_devices();
    checkup.cuda_problem = cuda.problem;
    checkup.has_card = cuda.count > 0 || has_nvidia_card();
    lists = {{DeviceKind::cuda, std::vector<int>(cuda.count)}, {DeviceKind::cpu, {0}}};
    std::iota(lists[0].indices.begin(), lists[0].indices.end(), 0);
  } else {
    lists = {resolve_devices(options.devices)};
  }

  say(log.info, "measuring host memory and the optimizer");
  const Effort& host = checkup.is_simulated ? kTokenEffort : kCpuEffort;
  const std::size_t swept = checkup.is_simulated
                                ? kMebibyte
                                : std::clamp(checkup.available_memory / 4, kMebibyte, kSweptBytes);
  checkup.host_memory_rate = measure_host_memory(swept, host.seconds);
  checkup.optimizer_rate = measure_optimizer(swept, host.seconds);
  for (DeviceList& list : lists) {
    const bool is_card = list.kind == DeviceKind::cuda;
    std::sort(list.indices.begin(), list.indices.end());
    list.indices.erase(std::unique(list.indices.begin(), list.indices.end()), list.indices.end());
    for (const int index : list.indices) {
      say(log.info, "measuring {}:{}", is_card ? "cuda" : "cpu", index);
      checkup.devices.push_back(check_device(
          list.kind, index, is_card && !checkup.is_simulated ? kCardEffort : host, threads));
    }
  }
  return checkup;
}

}  // namespace rondo
