#include "rondo/runtime/scheduler.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/runtime/hosts/exchange.h"
#include "rondo/runtime/profile.h"
#include "rondo/runtime/update_task.h"

namespace rondo {
namespace {

// Ready values are copied, so the caller may reuse its own.
void feed(const std::shared_ptr<Call>& call, const Source& source, Cargo cargo, int boundary) {
  const Outlet::Listener listener{[=](int index, const Parcel& parcel) {
                                    call->put({cargo, boundary, index}, parcel);
                                  },
                                  [=](const std::exception_ptr& error) { call->fail(error); }};
  if (source.outlet) {
    if (source.outlet->connect(listener)) return;
    if (const auto error = error_in(source.outlet->values())) return call->fail(error);
  }
  int index = 0;
  for (const Value& value : source.outlet ? peek(source.outlet->values()) : source.values)
    listener.on_parcel(index++, stage_in_pool(value, call->pool()));
}

// Put off, since only a call that is fed the outputs asks. The planner's own shapes would not do:
// they cover earlier calls too, and need not agree with that call's labels.
std::function<Value()> measuring(const LayerList& layers, const Source& inputs) {
  const Value shapes = shapes_of(Value::List(inputs.values.begin(), inputs.values.end()));
  return [layers, shapes] { return output_shapes(layers, shapes.list()); };
}

std::vector<const ParameterBlock*> blocks_of(const LayerList& layers) {
  std::vector<const ParameterBlock*> blocks;
  for (const ListedLayer& layer : layers.layers) {
    for (const BlockUse& use : layer.blocks) blocks.push_back(use.block.get());
  }
  return blocks;
}

void pin_arrays(const Call& call) {
  const LayerList& layers = call.layers();
  for (int layer = layers.host_layers; layer < layers.size(); ++layer) {
    for (const BlockUse& use : layers[layer].blocks) {
      const BlockBooking& booking = call.booking(use);
      for (const Tensor* array : {&booking.weights.weights, &booking.gradient.gradient}) {
        if (array->defined()) call.pool().pin(storage_of(*array));
      }
    }
  }
}

template <class T>
void end_as(std::promise<void>& ended, const Future<T>& result) {
  const std::exception_ptr error = error_in(result);
  error ? ended.set_exception(error) : ended.set_value();
}

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Workers> workers, Layers layers, PipelineOptions options)
    : workers_(std::move(workers)),
      layers_(std::move(layers)),
      options_(std::move(options)),
      planner_client_(workers_->planner().add_client()),
      random_key_(options_.seed.value_or(workers_->count_pipeline())) {
  RONDO_CHECK(!layers_.empty() && std::count(layers_.begin(), layers_.end(), nullptr) == 0,
              "a pipeline needs at least one layer, and none may be null");
}

Scheduler::~Scheduler() {
  for (InFlight& work : in_flight_) work.ended.wait();
  catch_up();
}

void Scheduler::join_hosts(Exchange& exchange) {
  exchange_ = &exchange;
  random_key_ = random_key_.child("host").child(exchange.cluster().rank());
}

void Scheduler::catch_up() {
  for (const auto& block : std::exchange(lagging_, {})) block->catch_up();
}

Tensor Scheduler::lag_behind(const std::shared_ptr<ParameterBlock>& block) {
  block->gradient();  // the array that the update writes over
  lagging_.insert(block);
  return block->book_update(/*lags=*/true, {}).weights;
}

const std::optional<LossScaler>& Scheduler::loss_scaler(const std::shared_ptr<const Loss>& loss) {
  if (options_.loss_scaler) return options_.loss_scaler;
  for (const ListedLayer& layer : list_layers(layers_, loss, false).layers) {
    for (const BlockUse& use : layer.blocks) {
      if (use.block->dtype() == DType::fp16) return options_.loss_scaler = LossScaler();
    }
  }
  return options_.loss_scaler;
}

LayerList Scheduler::list_layers_for(const CallRequest& request) const {
  LayerList layers = list_layers(layers_, request.loss, request.kind != CallKind::inference,
                                 request.input_needs_gradient);
  layers.is_training = request.options.training.value_or(layers.first_trained < layers.size());
  layers.fp16_accumulation = workers_->fp16_accumulation();
  layers.saves_attention = saves_attention_;
  return layers;
}

Schedule Scheduler::plan(const CallRequest& request) {
  LayerList layers = list_layers_for(request);
  return plan_to_fit(layers, request, false);
}

Schedule Scheduler::plan_to_fit(LayerList& layers, const CallRequest& request, bool will_run) {
  try {
    return plan(layers, request, will_run);
  } catch (const InputError&) {  // a layer, a user's stage or what is saved may be too large
    if (!layers.saves_attention || layers.first_trained == layers.size()) throw;
  }
  layers.saves_attention = false;
  Schedule schedule = plan(layers, request, will_run);
  saves_attention_ = false;
  return schedule;
}

void Scheduler::expect_optimizer(double bytes_per_weight) {
  const bool frees_memory =
      workers_->planner().expect_optimizer(*planner_client_, bytes_per_weight);
  if (frees_memory && weighs_host_) saves_attention_ = true;  // it may fit after all
}

Schedule Scheduler::plan(const LayerList& layers, const CallRequest& request, bool will_run) {
  const MicroBatches& inputs = request.inputs.values;
  const MicroBatches& labels = request.labels.values;
  const RunOptions& options = request.options;
  RONDO_CHECK(inputs.size() > 0, "a call needs at least one micro-batch");
  RONDO_CHECK(!request.loss || labels.size() == inputs.size(),
              "there are {} micro-batches of inputs, but {} of labels", inputs.size(),
              labels.size());
  RONDO_CHECK(options.round_size.value_or(1) > 0, "round_size must be at least 1, not {}",
              *options.round_size);
  const CallSettings settings{
      .kind = layers.first_trained < layers.size() ? request.kind : CallKind::inference,
      .update = options_.update,
      .backward_holds = options.backward_holds.value_or(BackwardHolds::stage),
      .plan = options.plan,
      .round_size = options.round_size.value_or(0),
      .returns_outputs = request.returns_outputs,
      .accumulates = options.accumulate.value_or(false),
      .is_training = layers.is_training,
      .shelf = shelf,
      .saves_attention = layers.saves_attention};
  Planner& planner = workers_->planner();
  if (weighs_host_ && layers.saves_attention && layers.first_trained < layers.size()) {
    RONDO_CHECK(planner.has_room_to_save(*planner_client_, layers, inputs, labels, settings),
                "host memory has no room for attention's results");
  }
  return planner.plan(*planner_client_, layers, inputs, labels, settings, will_run);
}

bool Scheduler::is_timed() const {
  return options_.keep_timings || is_sampling_ || workers_->trace() != nullptr ||
         workers_->planner().wants_timings(*planner_client_);
}

Started Scheduler::start(const CallRequest& request) {
  check_may_wait("a Pipeline");
  const auto order = std::make_shared<Order>();
  order->layers = list_layers_for(request);
  check_initialized(order->layers);
  order->schedule = plan_to_fit(order->layers, request, true);
  order->micro_batches = static_cast<int>(request.inputs.values.size());
  order->returns_outputs = request.returns_outputs;

  last_plan_ = plan_of(order->schedule);

  // Calls without gradients draw from another sequence, so they never change what training draws.
  const bool is_inference = request.kind == CallKind::inference;
  order->random_key = is_inference ? random_key_.child("inference").child(inferences_++)
                                   : random_key_.child(steps_).child(calls_in_step_++);
  const bool is_scaled = request.kind == CallKind::training;
  GradientTerms terms =
      request.terms ? *request.terms
                    : GradientTerms::next_of(is_scaled ? loss_scaler(request.loss) : std::nullopt);
  terms.accumulates = request.options.accumulate.value_or(false);

  // A call may be queued behind one other. That bounds the pinned memory.
  wait_until_calls_in_flight(1);
  workers_->pool().reserve(order->schedule.host_bytes);
  const bool is_trained = order->layers.first_trained < order->layers.size();
  const bool is_joined = request.kind == CallKind::joined && is_trained;
  const auto call = std::make_shared<Call>(order, is_joined ? Part::forward : Part::whole, terms,
                                           workers_->pool(), is_timed());
  feed(call, request.inputs, Cargo::activation, 0);
  if (request.loss) feed(call, request.labels, Cargo::labels, 0);
  launch(call, is_trained ? request.kind : CallKind::inference, nullptr);

  Started started{call->results()};
  if (request.returns_outputs) started.output_shapes = measuring(order->layers, request.inputs);
  if (is_joined) {
    started.suspended = Suspended{order, {}, terms.accumulates};
    for (const auto& [block, booking] : call->bookings)
      started.suspended->weight_versions[block] = booking.weights.version;
  }
  return started;
}

Call::Results Scheduler::resume(const Suspended& suspended, const Source& output_gradient,
                                GradientTerms terms) {
  terms.accumulates |= suspended.accumulates;
  wait_until_calls_in_flight(1);
  const auto call = std::make_shared<Call>(suspended.order, Part::backward, std::move(terms),
                                           workers_->pool(), is_timed());
  feed(call, output_gradient, Cargo::gradient, call->layers().size());
  launch(call, CallKind::joined, &suspended);
  return call->results();
}

void Scheduler::book(Call& call, const Suspended* suspended) {
  const LayerList& layers = call.layers();
  const bool is_trained = layers.first_trained < layers.size();
  const bool is_async = is_trained && options_.update == UpdateMode::async;
  for (int index = 0; index < layers.size(); ++index) {
    for (const BlockUse& use : layers[index].blocks) {
      const auto [entry, is_new] = call.bookings.try_emplace(use.block.get());
      // Of a frozen block, another pipeline may have made the last update, and never make the next.
      const bool may_lag = is_async && (use.needs_gradient || lagging_.contains(use.block));
      if (is_new) entry->second.weights = use.block->book_weights(may_lag, call.done());
      RONDO_CHECK(
          suspended == nullptr || index < layers.first_trained ||
              suspended->weight_versions.at(use.block.get()) == entry->second.weights.version,
          "the weights of layer {} have changed since the forward call that joined the "
          "graph. Call backward before the step.",
          index);
    }
  }
  if (is_trained) {
    pending_.drop_if(was_reported);
    call.makes_gradients() ? pending_.book(call, exchange_ != nullptr) : pending_.watch(call);
  }
  for (int index = 0; suspended == nullptr && index < layers.size(); ++index) {
    auto& relays = call.relays.emplace_back();
    for (const BufferUse& use : layers[index].buffers) {
      relays.push_back(
          BufferRelay::book(use.buffer, layers.is_training && !use.is_shared, call.done()));
    }
  }
}

void Scheduler::launch(const std::shared_ptr<Call>& call, CallKind kind,
                       const Suspended* suspended) {
  const auto ended = std::make_shared<std::promise<void>>();
  {
    const Workers::Lock lock = workers_->lock(blocks_of(call->layers()));
    try {
      book(*call, suspended);
      pin_arrays(*call);
    } catch (...) {  // whatever has been booked must be released, and the caller is told at once
      call->abandon(std::current_exception());
      throw;
    }
    in_flight_.push_back({true, ended->get_future()});
    workers_->start(lock, call, [this, call, ended, kind, step = steps_] {
      call->finish();
      call->pool().reclaim();
      pass_on_timings(call->timeline(), kind, step);
      end_as(*ended, call->results().loss);
    });
  }
  workers_->warn_once();
}

std::function<void()> Scheduler::join_update(const std::shared_ptr<UpdateTask>& task) {
  const bool lags = options_.update == UpdateMode::async;
  const GatheredGradients gradients = pending_.take();
  Timeline& timeline = task->book(gradients, lags, is_timed());
  for (const auto& gathered : gradients) {
    if (lags) lagging_.insert(gathered->block);
  }
  calls_in_step_ = 0;
  const auto ended = std::make_shared<std::promise<void>>();
  in_flight_.push_back({false, ended->get_future()});
  return [this, task, &timeline, ended, step = steps_++] {
    pass_on_timings(timeline, CallKind::training, step);
    end_as(*ended, task->result());
  };
}

Future<StepResult> Scheduler::step(const MakeUpdate& make_update, const StepOptions& options) {
  check_may_wait("a Pipeline");
  RONDO_CHECK(options.clip_norm >= 0, "clip_norm must be 0 or more, not {}", options.clip_norm);
  std::vector<Scheduler*> members = {this};
  for (Pipeline* other : options.with) {
    RONDO_CHECK(other != nullptr, "StepOptions::with holds a null pointer");
    if (std::count(members.begin(), members.end(), &scheduler_of(*other)) == 0)
      members.push_back(&scheduler_of(*other));
  }
  GatheredGradients all;
  std::vector<const ParameterBlock*> blocks;
  for (Scheduler* member : members) {
    for (const auto& gathered : member->pending_.gradients()) {
      gathered->block->reserve_update(member->options_.update == UpdateMode::async);
      blocks.push_back(all.emplace_back(gathered)->block.get());
    }
  }
  RONDO_CHECK(!all.empty(), "step needs gradients. Call forward_backward first.");
  const std::shared_ptr<Update> update = make_update(all);
  if (const std::optional<double> bytes = update->state_bytes_per_weight()) {
    for (Scheduler* member : members) member->expect_optimizer(*bytes);
  }
  const auto task = std::make_shared<UpdateTask>(update, options.clip_norm, exchange_);

  const Workers::Lock lock = workers_->lock(blocks);
  for (Scheduler* member : members) member->catch_up();  // also what has no gradient this time
  std::vector<std::function<void()>> reports;
  reports.reserve(members.size());
  for (Scheduler* member : members) reports.push_back(member->join_update(task));
  if (exchange_ != nullptr) exchange_->post([task] { task->exchange(); });
  workers_->post_update(lock, [task, reports] {
    task->run();
    for (const auto& report : reports) report();
  });
  return task->result();
}

void Scheduler::pass_on_timings(Timeline& timeline, CallKind kind, std::uint64_t step) noexcept {
  try {
    const std::vector<Timing> timings = timeline.collect();
    if (timings.empty()) return;
    workers_->planner().observe(*planner_client_, kind, timings);
    if (Trace* trace = workers_->trace()) trace->add(timings, options_.name, step + 1);
    const std::lock_guard lock(timings_mutex_);
    if (options_.keep_timings || (is_sampling_ && kind != CallKind::inference))
      timings_.insert(timings_.end(), timings.begin(), timings.end());
  } catch (...) {  // a device that has failed has no times, and the work itself reports that
  }
}

std::vector<Timing> Scheduler::take_timings() {
  const std::lock_guard lock(timings_mutex_);
  return std::exchange(timings_, {});
}

void Scheduler::collect(InFlight& work) {
  try {
    work.ended.get();
  } catch (...) {
    if (!first_error_) first_error_ = std::current_exception();
  }
}

// An update before those calls may still be running: in `async`, that is the point.
void Scheduler::wait_until_calls_in_flight(std::size_t most) {
  std::size_t calls = 0;
  for (auto work = in_flight_.rbegin(); work != in_flight_.rend(); ++work) {
    if (work->is_call && ++calls > most) work->ended.wait();
  }
  const auto has_ended = [](const InFlight& work) {
    return work.ended.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  for (; !in_flight_.empty() && has_ended(in_flight_.front()); in_flight_.pop_front())
    collect(in_flight_.front());
}

void Scheduler::synchronize() {
  check_may_wait("a Pipeline");
  for (; !in_flight_.empty(); in_flight_.pop_front()) collect(in_flight_.front());
  workers_->warn_once();
  if (!first_error_) return;
  pending_.drop_if([](const std::exception_ptr&) { return true; });
  note_reported(first_error_);
  std::rethrow_exception(std::exchange(first_error_, nullptr));
}

}  // namespace rondo
