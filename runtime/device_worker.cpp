#include "rondo/runtime/device_worker.h"

#include <deque>
#include <map>

#include "rondo/runtime/courier.h"
#include "rondo/runtime/stage_weights.h"

namespace rondo {
namespace {

// A controller queues the next micro-batch once no more than so many are unfinished. That keeps the
// device fed. Any further ahead, it would take host memory long before it is needed, and would ask
// too early what can be prefetched.
constexpr std::size_t kMicroBatchesAhead = 2;

// What one visit leaves for the next.
struct Legacy {
  explicit Legacy(Lanes& lanes) : shelf(lanes) {}

  Shelf shelf;
  End end = End::high;
  std::unique_ptr<StageWeights> prefetched;
  std::map<int, Value> handed;  // by micro-batch
  std::deque<Event> unfinished;
};

class DeviceSite final : public Site {
 public:
  DeviceSite(const Visit& visit, Lanes& lanes, WorkQueue<Visit>& queue, Legacy& legacy)
      : visit_(visit),
        lanes_(lanes),
        queue_(queue),
        legacy_(legacy),
        handed_(std::exchange(legacy.handed, {})),
        weights_(std::move(legacy.prefetched)) {}

  Stream& stream() override { return lanes_.compute; }
  const std::string& track() override { return lanes_.compute_track; }
  Allocator& allocator() override { return *allocator_; }

  // Visits alternate ends, so that none waits for the memory of the one before. A CPU device that
  // has prefetched nothing goes back to the low end: pages that stay untouched cost no memory.
  void begin() override {
    if (!weights_ || !weights_->has_prefetched()) {
      weights_.reset();
      legacy_.shelf.resize(visit_.call->order().schedule.shelf_bytes);
      const End end = lanes_.device->kind() == DeviceKind::cpu ? End::low : opposite(legacy_.end);
      weights_ = std::make_unique<StageWeights>(visit_, lanes_, legacy_.shelf, end);
    }
    legacy_.end = weights_->end();
    allocator_.emplace(*lanes_.device, legacy_.end);
    courier_.emplace(lanes_, *allocator_, visit_.stage.inbox_bytes, visit_.call->timeline());
    weights_->allocate();
  }

  std::optional<Parcel> take_handed(int micro_batch) override {
    auto entry = handed_.extract(micro_batch);
    return entry ? std::optional(Parcel{std::move(entry.mapped())}) : std::nullopt;
  }
  std::vector<Value> receive(int micro_batch, std::vector<Parcel> parcels) override {
    return courier_->receive(parcels, visit_.stage.begin, micro_batch,
                             micro_batch + 1 < visit_.end());
  }
  std::span<const Binding> bindings(int layer) override { return weights_->bindings(layer); }
  void end_pass() override { courier_->release_sent(); }
  Parcel send(const Value& value, int layer) override { return courier_->send(value, layer); }
  bool hand_over(int micro_batch, const Value& value) override {
    std::optional<Value> copy = legacy_.shelf.copy(value);
    if (copy) legacy_.handed.emplace(micro_batch, std::move(*copy));
    return copy.has_value();
  }
  void send_gradients(int layer) override { weights_->send_gradients(layer); }

  void end_micro_batch(int micro_batch) override {
    courier_->end_micro_batch();
    std::deque<Event>& unfinished = legacy_.unfinished;
    unfinished.push_back(lanes_.compute.record(Waiter::host));
    if (unfinished.size() > kMicroBatchesAhead) {
      const Event oldest = std::move(unfinished.front());
      unfinished.pop_front();
      oldest.synchronize();
    }
    prefetch(visit_.end() - micro_batch);
  }

 private:
  bool is_lone() const {
    return std::ranges::count(visit_.call->order().schedule.stages, false, &Stage::on_host) == 1;
  }

  // The link is shared with the activations, which are on the critical path. So the next visit's
  // weights go up a share at a time, each after a micro-batch's own upload.
  void prefetch(int shares) {
    std::unique_ptr<StageWeights>& next = legacy_.prefetched;
    if (!next) {
      const std::optional<Visit> upcoming = queue_.peek();
      if (!upcoming || upcoming->call->order().schedule.shelf_bytes != legacy_.shelf.size()) return;
      next =
          std::make_unique<StageWeights>(*upcoming, lanes_, legacy_.shelf, opposite(legacy_.end));
    }
    // Fetching a lone visit's frozen weights early would double the memory that a CPU touches.
    if (lanes_.device->kind() == DeviceKind::cpu && is_lone() && next->waits_for_update()) return;
    const std::size_t capacity = lanes_.device->capacity();
    const std::size_t taken = aligned_size(legacy_.shelf.size()) + visit_.stage.device_bytes;
    next->prefetch(capacity - std::min(capacity, taken), shares, courier_->uploaded());
  }

  const Visit& visit_;
  Lanes& lanes_;
  WorkQueue<Visit>& queue_;
  Legacy& legacy_;
  std::map<int, Value> handed_;
  std::unique_ptr<StageWeights> weights_;
  std::optional<EndAllocator> allocator_;
  std::optional<Courier> courier_;
};

}  // namespace

DeviceWorker::DeviceWorker(std::shared_ptr<Device> device, const std::string& name,
                           std::shared_ptr<HostPool> pool, ThreadPool& threads)
    : lanes_(std::move(device), name, std::move(pool)),
      thread_([this, &threads] { serve(threads); }) {}

void DeviceWorker::serve(ThreadPool& threads) {
  const ThreadPool::Scope scope(threads);
  is_worker_thread = true;
  lanes_.device->attract_this_thread();
  Legacy legacy(lanes_);
  while (const std::optional<Visit> visit = visits_.pop()) {
    Whereabouts last;
    {
      DeviceSite site(*visit, lanes_, visits_, legacy);
      last = run_visit(*visit, site);
    }
    // A visit that failed halfway may have left work on any stream.
    EventSet done;
    for (Stream* stream :
         {&lanes_.weights_up, &lanes_.activations_up, &lanes_.compute, &lanes_.down}) {
      try {
        done.add(stream->record(Waiter::host));
      } catch (...) {
        visit->call->fail(locate(std::current_exception(), last));
      }
    }
    visit->call->end_visit(visit->round, done, last);
  }
}

}  // namespace rondo
