#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "rondo/runtime/caller_device.h"
#include "rondo/runtime/device_worker.h"
#include "rondo/runtime/host_worker.h"
#include "rondo/runtime/planner.h"
#include "rondo/runtime/runtime.h"
#include "rondo/runtime/trace.h"

namespace rondo {

/// A runtime's threads: a controller for each device, two for the host's layers, one that finishes
/// calls, and the update thread. Each takes its work in the order given, and work waits only for
/// what was given earlier, so they cannot deadlock. Thread-safe.
class Workers {
 public:
  /// Held from booking some work until it is queued, so that both happen in one order.
  using Lock = std::vector<std::unique_lock<std::mutex>>;

  /// `before_work` is for CPU devices; see DeviceOptions.
  explicit Workers(const RuntimeOptions& options, const StreamHook& before_work = {});
  /// Finishes the work that is queued.
  ~Workers();

  const std::vector<std::shared_ptr<Device>>& devices() const { return devices_; }
  const std::deque<DeviceWorker>& controllers() const { return controllers_; }
  /// Of the smallest device.
  std::size_t device_memory() const;
  HostPool& pool() const { return *pool_; }
  ThreadPool& threads() const { return *threads_; }
  Planner& planner() { return planner_; }
  bool fp16_accumulation() const { return fp16_accumulation_; }
  /// Null unless the options name a file.
  Trace* trace() const { return trace_.get(); }
  /// Passes to the log the warnings that it has not had yet. For the thread that called the
  /// library.
  void warn_once();

  void warn(const std::string& message) const;
  /// This thread's; see CallerDevice.
  std::shared_ptr<CallerDevice> caller_device(const std::string& name);
  /// How many there have been before this one.
  std::uint64_t count_pipeline() { return pipelines_++; }
  std::uint64_t count_graph() { return graphs_++; }

  /// For work on those blocks, which other runtimes may use too.
  Lock lock(const std::vector<const ParameterBlock*>& blocks);
  /// Hands the call's stages to the devices in turn, which carries on from the last call, round
  /// after round. `finish` is run after that of every call before. It must not throw.
  void start(const Lock& lock, const std::shared_ptr<Call>& call, std::function<void()> finish);
  /// Runs `task` on the update thread. It must not throw.
  void post_update(const Lock& /*lock*/, std::function<void()> task) {
    updates_.push(std::move(task));
  }

 private:
  using Tasks = WorkQueue<std::function<void()>>;

  std::jthread serve(Tasks& tasks);

  Log log_;
  bool fp16_accumulation_;
  std::atomic<bool> has_warned_of_sums_ = false;
  std::unique_ptr<Trace> trace_;
  std::shared_ptr<ThreadPool> threads_;
  std::vector<std::shared_ptr<Device>> devices_;
  std::shared_ptr<HostPool> pool_;
  Planner planner_;
  std::deque<DeviceWorker> controllers_;
  // Apart, since the next step's forward must not wait behind this one's backward.
  HostWorker host_forward_;
  HostWorker host_backward_;
  std::mutex mutex_;
  std::size_t turn_ = 0;
  std::atomic<std::uint64_t> pipelines_ = 0;
  std::atomic<std::uint64_t> graphs_ = 0;
  std::mutex caller_devices_mutex_;
  std::map<std::pair<std::string, std::thread::id>, std::shared_ptr<CallerDevice>> caller_devices_;
  Tasks finishes_;
  Tasks updates_;
  std::jthread finishing_thread_;
  std::jthread update_thread_;
};

const std::shared_ptr<Workers>& workers_of(const Runtime& runtime);
Runtime runtime_of(std::shared_ptr<Workers> workers);

/// Those that the options name, with their caps.
std::vector<std::shared_ptr<Device>> open_devices(const RuntimeOptions& options,
                                                  const std::shared_ptr<ThreadPool>& threads,
                                                  const StreamHook& before_work);

}  // namespace rondo
