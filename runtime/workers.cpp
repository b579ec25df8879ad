#include "rondo/runtime/workers.h"

#include <algorithm>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/system.h"
#include "rondo/runtime/device_list.h"

namespace rondo {
namespace {

// What the pool and CPU devices hold already serves later calls too.
std::size_t free_host_memory(const std::vector<std::shared_ptr<Device>>& devices,
                             const HostPool& pool, std::size_t ram) {
  const std::size_t allowed = ram == 0 ? SIZE_MAX : ram - std::min(ram, resident_bytes());
  std::size_t bytes = std::min(available_host_memory(), allowed) + pool.size();
  for (const auto& device : devices) {
    if (device->kind() == DeviceKind::cpu) bytes += device->peak_bytes();
  }
  return bytes;
}

}  // namespace

std::vector<std::shared_ptr<Device>> open_devices(const RuntimeOptions& options,
                                                  const std::shared_ptr<ThreadPool>& threads,
                                                  const StreamHook& before_work) {
  RONDO_CHECK(options.threads >= 0, "the number of threads cannot be {}", options.threads);
  const DeviceList list = resolve_devices(options.devices);
  const auto pinning = std::make_shared<Pinning>(PinningOptions{
      options.host_memory, options.pinned_limit, Lanes::kStreams * list.indices.size()});
  std::vector<std::shared_ptr<Device>> devices;
  for (const int index : list.indices) {
    std::size_t memory = options.device_memory;
    if (list.kind == DeviceKind::cpu) {
      if (memory == 0) memory = available_host_memory() / 4 / list.indices.size();
      devices.push_back(
          make_cpu_device(index, {.memory = memory, .before_work = before_work}, threads));
    } else {
      const std::size_t share = make_cuda_device(index, {})->capacity() /
                                std::count(list.indices.begin(), list.indices.end(), index);
      devices.push_back(make_cuda_device(
          index, {.memory = memory == 0 ? share : std::min(memory, share), .pinning = pinning}));
    }
  }
  return devices;
}

Workers::Workers(const RuntimeOptions& options, const StreamHook& before_work)
    : log_(options.log),
      fp16_accumulation_(options.fp16_accumulation),
      trace_(options.trace.empty() ? nullptr : std::make_unique<Trace>(options.trace)),
      threads_(std::make_shared<ThreadPool>(options.threads)),
      devices_(open_devices(options, threads_, before_work)),
      pool_(std::make_shared<HostPool>(devices_.front())),
      planner_(typical_machine(devices_.front()->kind(), static_cast<int>(devices_.size()),
                               device_memory(), threads_->threads()),
               [this, ram = options.ram] { return free_host_memory(devices_, *pool_, ram); }),
      host_forward_("host layers forward", *threads_),
      host_backward_("host layers backward", *threads_) {
  std::map<std::string, int> seen;  // a device may be listed twice
  for (const auto& device : devices_) {
    const std::string name = device->name().substr(0, device->name().find(' '));
    const int before = seen[name]++;
    controllers_.emplace_back(device, before == 0 ? name : fmt::format("{}#{}", name, before + 1),
                              pool_, *threads_);
  }
  finishing_thread_ = serve(finishes_);
  update_thread_ = serve(updates_);
}

Workers::~Workers() {
  finishes_.close();
  updates_.close();
}

std::jthread Workers::serve(Tasks& tasks) {
  return std::jthread([this, &tasks] {
    const ThreadPool::Scope scope(*threads_);
    is_worker_thread = true;
    while (const auto task = tasks.pop()) (*task)();
  });
}

void Workers::warn(const std::string& message) const {
  if (!message.empty() && log_.warning) log_.warning(message);
}

std::shared_ptr<CallerDevice> Workers::caller_device(const std::string& name) {
  // A device's stream is for one thread, and the host has no queue.
  const std::thread::id thread = name == "host" ? std::thread::id() : std::this_thread::get_id();
  const std::lock_guard lock(caller_devices_mutex_);
  std::shared_ptr<CallerDevice>& device = caller_devices_[{name, thread}];
  if (!device) device = std::make_shared<CallerDevice>(name, threads_);
  return device;
}

void Workers::warn_once() {
  if (fp16_accumulation_ && devices_.front()->kind() == DeviceKind::cpu &&
      !has_warned_of_sums_.exchange(true))
    warn(kNoFp16AccumulationOnCpu);
  for (const std::string& warning : {pool_->take_warning(), trace_ ? trace_->take_warning() : ""}) {
    warn(warning);
  }
}

std::size_t Workers::device_memory() const {
  std::size_t least = SIZE_MAX;
  for (const auto& device : devices_) least = std::min(least, device->capacity());
  return least;
}

Workers::Lock Workers::lock(const std::vector<const ParameterBlock*>& blocks) {
  std::set<std::mutex*> in_order;
  for (const ParameterBlock* block : blocks) in_order.insert(&block->booking_mutex());
  Lock lock;
  lock.emplace_back(mutex_);
  for (std::mutex* mutex : in_order) lock.emplace_back(*mutex);
  return lock;
}

void Workers::start(const Lock& /*lock*/, const std::shared_ptr<Call>& call,
                    std::function<void()> finish) {
  constexpr std::size_t kHost = SIZE_MAX;
  std::vector<Visit> visits;
  std::vector<std::size_t> places;
  for (int round = 0; round < call->order().rounds(); ++round) {
    for (const Stage& stage : call->stages()) {
      visits.push_back({call, stage, round});
      if (!stage.on_host && !stage.same_device) ++turn_;
      places.push_back(stage.on_host ? kHost : (turn_ - 1) % controllers_.size());
    }
  }

  std::set<std::pair<std::size_t, int>> later;  // devices, and the layers that will come to them
  for (std::size_t i = visits.size(); i-- > 0;) {
    Visit& visit = visits[i];
    visit.hands_over =
        i + 1 < visits.size() && visits[i + 1].round == visit.round && places[i + 1] == places[i];
    for (int layer = visit.stage.begin; layer < visit.stage.end; ++layer)
      visit.comes_back.push_back(!later.emplace(places[i], layer).second);
  }

  for (std::size_t i = 0; i < visits.size(); ++i) {
    if (places[i] != kHost) {
      controllers_[places[i]].push(std::move(visits[i]));
    } else {
      const bool is_forward = visits[i].stage.kind == StageKind::forward;
      (is_forward ? host_forward_ : host_backward_).push(std::move(visits[i]));
    }
  }
  finishes_.push(std::move(finish));
}

}  // namespace rondo
