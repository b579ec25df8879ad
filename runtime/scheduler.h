#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "rondo/runtime/pending_gradients.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/runtime/planner.h"
#include "rondo/runtime/workers.h"

namespace rondo {

class Exchange;
class Update;
class UpdateTask;

/// Micro-batches for a call: ready ones, or another call's.
struct Source {
  Source() = default;
  Source(MicroBatches ready) : values(std::move(ready)) {}
  /// `largest`: a value with no data that is as large as any of them.
  Source(std::shared_ptr<Outlet> coming, const Value& largest)
      : values(std::vector<Value>(coming->size(), largest)), outlet(std::move(coming)) {}

  MicroBatches values;
  std::shared_ptr<Outlet> outlet;
};

struct CallRequest {
  CallKind kind = CallKind::inference;
  Source inputs;
  Source labels;
  std::shared_ptr<const Loss> loss;
  /// With the pipeline's defaults filled in.
  RunOptions options;
  bool returns_outputs = false;
  bool input_needs_gradient = false;
  /// In place of the pipeline's own, for a call that is fed from a graph.
  std::optional<GradientTerms> terms;
};

/// What a joined forward call leaves for its backward call.
struct Suspended {
  std::shared_ptr<Order> order;
  std::unordered_map<const ParameterBlock*, std::shared_ptr<const void>> weight_versions;
  bool accumulates = false;
};

struct Started {
  Call::Results results;
  /// Gives a value with no data that is as large as any output of this call.
  std::function<Value()> output_shapes;
  /// If it is a joined call through which a gradient is to flow.
  std::optional<Suspended> suspended;
};

/// A Pipeline's inside: turns requests into calls and updates for the workers.
class Scheduler {
 public:
  Scheduler(std::shared_ptr<Workers> workers, Layers layers, PipelineOptions options);
  ~Scheduler();

  Workers& workers() const { return *workers_; }
  const PipelineOptions& options() const { return options_; }
  /// The user's, or else one that it gets once it is seen to have fp16 weights.
  const std::optional<LossScaler>& loss_scaler(const std::shared_ptr<const Loss>& loss);

  /// Plans for the request without running it, or allocating anything. Its tensors need no data.
  /// Calls that are no larger then need no measuring. Throws LayerTooLarge.
  Schedule plan(const CallRequest& request);
  const Plan& last_plan() const { return last_plan_; }
  /// The default for whole values. It rises when their pieces do not fit, apart for calls without
  /// gradients, which must never change training.
  int& default_micro_batches(CallKind kind) {
    return default_micro_batches_[kind == CallKind::inference ? 0 : 1];
  }
  /// See CallSettings::shelf.
  std::optional<ShelfSize> shelf;
  /// See LayerList. For a caller that has weighed host memory itself. Otherwise it is on, and stays
  /// off once the host has no room for it. Either way, it gives way to a device that has none.
  void choose_to_save_attention(bool saves) {
    saves_attention_ = saves;
    weighs_host_ = false;
  }
  /// See Planner::expect_optimizer. Each step calls it.
  void expect_optimizer(double bytes_per_weight);

  /// Before any call: each step updates with the sum of all hosts' gradients. All must then ask for
  /// the same steps. The exchange must outlive this.
  void join_hosts(Exchange& exchange);

  Started start(const CallRequest& request);
  Call::Results resume(const Suspended& suspended, const Source& output_gradient,
                       GradientTerms terms);

  using MakeUpdate = std::function<std::shared_ptr<Update>(const GatheredGradients&)>;
  Future<StepResult> step(const MakeUpdate& make_update, const StepOptions& options);
  void discard_gradients() { pending_.drop(); }
  void synchronize();

  /// While it is on, training keeps its timings whatever the options say.
  void sample_timings(bool is_on) { is_sampling_ = is_on; }
  std::vector<Timing> take_timings();

  /// How many have been asked for. The random numbers of training depend on it.
  std::uint64_t steps() const { return steps_; }
  void set_steps(std::uint64_t steps) { steps_ = steps; }
  /// While idle: leaves the block as an `async` update does, and returns the array that training
  /// now reads. The caller fills both that and the block's `weights()`.
  Tensor lag_behind(const std::shared_ptr<ParameterBlock>& block);

 private:
  /// A call or an update.
  struct InFlight {
    bool is_call;
    /// Its timings have been passed on too. Holds its error.
    std::future<void> ended;
  };

  LayerList list_layers_for(const CallRequest& request) const;
  Schedule plan(const LayerList& layers, const CallRequest& request, bool will_run);
  /// The same, but gives up `saves_attention` if that is what it takes.
  Schedule plan_to_fit(LayerList& layers, const CallRequest& request, bool will_run);
  bool is_timed() const;
  void catch_up();
  /// Gives the task this pipeline's gradients. Returns what to call once the task has run.
  std::function<void()> join_update(const std::shared_ptr<UpdateTask>& task);
  void book(Call& call, const Suspended* suspended);
  void launch(const std::shared_ptr<Call>& call, CallKind kind, const Suspended* suspended);
  void pass_on_timings(Timeline& timeline, CallKind kind, std::uint64_t step) noexcept;
  void wait_until_calls_in_flight(std::size_t most);
  void collect(InFlight& work);

  std::shared_ptr<Workers> workers_;
  Layers layers_;
  PipelineOptions options_;
  std::shared_ptr<Planner::Client> planner_client_;
  Exchange* exchange_ = nullptr;
  Plan last_plan_;
  bool saves_attention_ = true;
  bool weighs_host_ = true;
  int default_micro_batches_[2] = {8, 8};
  RandomKey random_key_;
  std::uint64_t steps_ = 0;
  std::uint64_t calls_in_step_ = 0;
  std::uint64_t inferences_ = 0;
  PendingGradients pending_;
  /// Those whose last update training does not see yet.
  std::unordered_set<std::shared_ptr<ParameterBlock>> lagging_;
  std::deque<InFlight> in_flight_;
  std::exception_ptr first_error_;

  std::atomic<bool> is_sampling_ = false;
  std::mutex timings_mutex_;
  std::vector<Timing> timings_;
};

Scheduler& scheduler_of(Pipeline& pipeline);

}  // namespace rondo
