#include "rondo/runtime/pipeline.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/kernels/mean_loss.h"
#include "rondo/optim/update.h"
#include "rondo/runtime/intake.h"

namespace rondo {
namespace {

RunOptions with_defaults(RunOptions options, const RunOptions& defaults) {
  const auto fill = [&](auto... members) {
    ((options.*members = options.*members ? options.*members : defaults.*members), ...);
  };
  fill(&RunOptions::micro_batches, &RunOptions::split_inputs, &RunOptions::split_labels,
       &RunOptions::merge_outputs, &RunOptions::output_device, &RunOptions::plan,
       &RunOptions::backward_holds, &RunOptions::round_size, &RunOptions::accumulate,
       &RunOptions::training);
  return options;
}

// One call, from the caller's feeds to its futures and its place in the caller's graph.
class Submission {
 public:
  Submission(const std::shared_ptr<Scheduler>& scheduler, CallRequest request, const Feed& inputs,
             const Feed* labels)
      : scheduler_(scheduler),
        request_(std::move(request)),
        recording_(request_.kind == CallKind::inference ? nullptr : Recording::current()),
        host_(scheduler->workers().caller_device("host")) {
    RONDO_CHECK(labels == nullptr || request_.loss, "the loss is null");
    RunOptions& options = request_.options;
    options = with_defaults(std::move(options), scheduler->options().run);
    inputs_.emplace(inputs, options.split_inputs, *host_, recording_);
    if (labels != nullptr) labels_.emplace(*labels, options.split_labels, *host_, nullptr);
    request_.input_needs_gradient = inputs_->needs_gradient();
  }

  LossAndOutputs submit() {
    const std::shared_ptr<CallerDevice> device = output_device();
    if (request_.kind == CallKind::joined || request_.input_needs_gradient) {
      recording_->use_scaler(scheduler_->loss_scaler(request_.loss));
      if (request_.kind == CallKind::training) request_.terms = recording_->terms();
    }
    const Started started = split_and_start();
    const std::weak_ptr<Join> join = join_graph(started);
    if (!request_.returns_outputs) return {started.results.loss, {}};
    return {started.results.loss, make_outputs(std::make_shared<OutputsState>(OutputsState{
                                      started.results.outputs, started.output_shapes,
                                      request_.options.merge_outputs.value_or(Merger()), host_,
                                      device, started.suspended ? join : std::weak_ptr<Join>()}))};
  }

 private:
  std::shared_ptr<CallerDevice> output_device() const {
    const std::optional<std::string>& name = request_.options.output_device;
    if (!name) return Recording::current() != nullptr ? Recording::current()->device() : host_;
    std::shared_ptr<CallerDevice> device = scheduler_->workers().caller_device(*name);
    RONDO_CHECK(request_.kind != CallKind::joined || device == recording_->device(),
                "outputs that join a graph go to its device. Make the Graph with '{}'.", *name);
    return device;
  }

  Started start(int pieces) {
    request_.inputs = inputs_->take(pieces);
    try {
      if (labels_) request_.labels = labels_->take(pieces);
    } catch (const InputError& error) {
      fail("the labels cannot be split as the inputs are. Check that they have as many rows: {}",
           error.what());
    }
    const auto* mean = dynamic_cast<const MeanLoss*>(request_.loss.get());
    if (mean != nullptr && !request_.labels.outlet) {
      const CallerContext context(*host_);
      request_.labels = with_total_count(*mean, request_.labels.values);
    }
    return scheduler_->start(request_);
  }

  Started split_and_start() {
    std::optional<int> given = inputs_->size();
    if (!given && labels_) given = labels_->size();
    const std::optional<int> asked = request_.options.micro_batches;
    RONDO_CHECK(asked.value_or(1) > 0, "micro_batches must be at least 1, not {}", *asked);
    try {
      if (given || asked) return start(given ? *given : *asked);
    } catch (const LayerTooLarge& error) {
      throw LayerTooLarge(fmt::format("{}. Use more micro-batches{}.", error.what(),
                                      given ? ", here or in the call whose outputs these are" : ""),
                          error.needed());
    }
    const std::int64_t most = std::max<std::int64_t>(1, inputs_->most_pieces().value_or(1));
    const auto limited = [&](std::int64_t pieces) {
      return static_cast<int>(std::min(pieces, most));
    };
    const int usual = limited(scheduler_->default_micro_batches(request_.kind));
    for (int pieces = usual;; pieces = limited(2 * std::int64_t{pieces})) {
      try {
        Started started = start(pieces);
        if (pieces != usual) adopt(usual, pieces);
        return started;
      } catch (const LayerTooLarge&) {
        if (pieces == most) throw;
      }
    }
  }

  // The split decides how sums are rounded, so a change is worth a word, and then stays.
  void adopt(int usual, int pieces) const {
    scheduler_->default_micro_batches(request_.kind) = pieces;
    scheduler_->workers().warn(fmt::format(
        "{} micro-batches are too large for the device, so calls now use {}", usual, pieces));
  }

  std::weak_ptr<Join> join_graph(const Started& started) const {
    if (const auto& made = started.results.input_gradient) {
      return Join::add(*recording_, inputs_->origin(), nullptr,
                       [made](const std::optional<Source>&) { return made; });
    }
    if (!started.suspended) return {};
    recording_->count_call(*scheduler_);
    return Join::add(
        *recording_, inputs_->origin(), started.results.outputs,
        [weak = std::weak_ptr(scheduler_), suspended = *started.suspended,
         recording = recording_](const std::optional<Source>& gradient) -> std::shared_ptr<Outlet> {
          if (!gradient) return nullptr;
          const std::shared_ptr<Scheduler> scheduler = weak.lock();
          RONDO_CHECK(scheduler, "backward: a pipeline that joined the graph no longer exists");
          GradientTerms terms = recording->terms();
          terms.accumulates = recording->calls_of(*scheduler) > 1;
          return scheduler->resume(suspended, *gradient, terms).input_gradient;
        });
  }

  const std::shared_ptr<Scheduler>& scheduler_;
  CallRequest request_;
  Recording* recording_;
  std::shared_ptr<CallerDevice> host_;
  std::optional<Intake> inputs_;
  std::optional<Intake> labels_;
};

CallRequest request_of(CallKind kind, std::shared_ptr<const Loss> loss, const RunOptions& options,
                       bool returns_outputs) {
  return {.kind = kind,
          .loss = std::move(loss),
          .options = options,
          .returns_outputs = returns_outputs};
}

}  // namespace

Pipeline::Pipeline(const Runtime& runtime, Layers layers, PipelineOptions options)
    : scheduler_(std::make_shared<Scheduler>(workers_of(runtime), std::move(layers),
                                             std::move(options))) {}

Pipeline::Pipeline(Pipeline&& other) noexcept = default;
Pipeline& Pipeline::operator=(Pipeline&& other) noexcept = default;
Pipeline::~Pipeline() = default;

Future<double> Pipeline::forward_backward(const Feed& inputs, const Feed& labels,
                                          std::shared_ptr<const Loss> loss,
                                          const RunOptions& options) {
  CallRequest request = request_of(CallKind::training, std::move(loss), options, false);
  return Submission(scheduler_, std::move(request), inputs, &labels).submit().loss;
}

LossAndOutputs Pipeline::forward_backward_with_outputs(const Feed& inputs, const Feed& labels,
                                                       std::shared_ptr<const Loss> loss,
                                                       const RunOptions& options) {
  CallRequest request = request_of(CallKind::training, std::move(loss), options, true);
  return Submission(scheduler_, std::move(request), inputs, &labels).submit();
}

Future<double> Pipeline::evaluate(const Feed& inputs, const Feed& labels,
                                  std::shared_ptr<const Loss> loss, const RunOptions& options) {
  CallRequest request = request_of(CallKind::inference, std::move(loss), options, false);
  return Submission(scheduler_, std::move(request), inputs, &labels).submit().loss;
}

Outputs Pipeline::forward(const Feed& inputs, const RunOptions& options) {
  CallRequest request = request_of(CallKind::inference, nullptr, options, true);
  return Submission(scheduler_, std::move(request), inputs, nullptr).submit().outputs;
}

Outputs Pipeline::forward(Graph& graph, const Feed& inputs, const RunOptions& options) {
  RONDO_CHECK(graph.recording_.get() == Recording::current(),
              "forward: the graph is not the innermost one of this thread");
  CallRequest request = request_of(CallKind::joined, nullptr, options, true);
  return Submission(scheduler_, std::move(request), inputs, nullptr).submit().outputs;
}

Future<StepResult> Pipeline::step(Optimizer& optimizer, const StepOptions& options) {
  const auto make_update = [&](const GatheredGradients& gradients) {
    std::shared_ptr<Update> update = next_update(optimizer);
    RONDO_CHECK(std::any_of(gradients.begin(), gradients.end(),
                            [&](const auto& gathered) { return update->knows(*gathered->block); }),
                "step: the optimizer has none of the parameters that have gradients. Make it from "
                "this model's.");
    return update;
  };
  return scheduler_->step(make_update, options);
}

Future<StepResult> Pipeline::step(StepFunction function, const StepOptions& options) {
  RONDO_CHECK(function, "step: the function is empty");
  const auto make_update = [&](const GatheredGradients& gradients) {
    std::vector<Parameter> parameters;
    for (const auto& gathered : gradients)
      parameters.insert(parameters.end(), gathered->parameters.begin(), gathered->parameters.end());
    return function_update(std::move(function), std::move(parameters));
  };
  return scheduler_->step(make_update, options);
}

void Pipeline::discard_gradients() { scheduler_->discard_gradients(); }

void Pipeline::synchronize() { scheduler_->synchronize(); }

Plan Pipeline::plan() const { return scheduler_->last_plan(); }

std::vector<Timing> Pipeline::take_timings() { return scheduler_->take_timings(); }

Scheduler& scheduler_of(Pipeline& pipeline) { return *pipeline.scheduler_; }

}  // namespace rondo
