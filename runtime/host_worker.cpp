#include "rondo/runtime/host_worker.h"

#include <map>

namespace rondo {
namespace {

class HostSite final : public Site {
 public:
  // Clears gradients now, while the devices are still busy and the update is not yet waiting.
  HostSite(const Visit& visit, HostPool& pool) : pool_(pool) {
    const bool backward = visit.stage.kind == StageKind::backward;
    for (int layer = visit.stage.begin; layer < visit.stage.end; ++layer) {
      const std::vector<BlockUse>& uses = visit.call->layers()[layer].blocks;
      std::vector<Binding>& bindings = bindings_[layer];
      for (std::size_t i = 0; i < uses.size(); ++i) {
        ParameterBlock& block = *uses[i].block;
        uses[i].wait_for_update();
        bindings.emplace_back(uses[i].binding()).weights = block.weights();
        if (!backward || !uses[i].needs_gradient) continue;
        bindings.back().sparse_gradient = &visit.call->share(layer, i).sparse;
        if (uses[i].writes_gradient)
          stream_.zero(address_of(block.gradient()), block.gradient().bytes());
      }
    }
  }

  Stream& stream() override { return stream_; }
  Allocator& allocator() override { return pool_; }

  std::vector<Value> receive(std::vector<Parcel> parcels) override {
    std::vector<Value> values;
    for (Parcel& parcel : parcels) {
      parcel.ready.synchronize();
      values.push_back(std::move(parcel.value));
    }
    return values;
  }
  std::span<const Binding> bindings(int layer) override { return bindings_.at(layer); }
  Parcel send(const Value& value) override { return {value, {}}; }
  // Backward has added them to the call's shares directly.
  void send_gradients(int /*layer*/) override {}

 private:
  HostPool& pool_;
  HostStream stream_;
  std::map<int, std::vector<Binding>> bindings_;
};

}  // namespace

HostWorker::HostWorker(std::shared_ptr<HostPool> pool, ThreadPool& threads)
    : pool_(std::move(pool)), thread_([this, &threads] { serve(threads); }) {}

void HostWorker::serve(ThreadPool& threads) {
  const ThreadPool::Scope scope(threads);
  while (const std::optional<Visit> visit = visits_.pop()) {
    std::exception_ptr error;
    try {
      HostSite site(*visit, *pool_);
      run_visit(*visit, site);
    } catch (...) {
      error = std::current_exception();
    }
    visit->call->end_visit({}, error);
  }
}

}  // namespace rondo
