// The real runtime on CPU devices whose layers, copies and optimizer only sleep, so that a small
// machine can show how well eight devices are kept busy, and how well the planner predicts a step.
//
//     bench_schedule [CASE...]
//
// The model has the proportions of an 8B transformer on a consumer GPU, at 4,096 tokens a
// micro-batch. Its layers declare no FLOPs, so the planner has only its own measurements.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <mutex>
#include <thread>

#include "rondo/core/autograd.h"
#include "rondo/core/elementwise.h"
#include "rondo/core/launch.h"
#include "rondo/runtime/scheduler.h"

namespace rondo {
namespace {

// A block's weights are 12 times one micro-batch's activations.
constexpr std::int64_t kActivationElements = 2048;
constexpr std::int64_t kBlockElements = 12 * kActivationElements;
constexpr double kBlockBytes = kBlockElements * sizeof(float);
constexpr double kForwardSeconds = 6e-3;
constexpr double kHeadInBlocks = 3.3;
// The planner has settled by the end of the warm-up. Any turn comes round in the steps measured.
constexpr int kWarmUpSteps = 10;

struct Case {
  std::string_view name;
  int devices = 8;
  int blocks = 36;
  int micro_batches = 16;
  /// For a block's weights.
  double copy_seconds = 8e-3;
  double update_seconds = 20e-3;
  /// In blocks' weights.
  int device_memory = 24;
  int round_size = 0;
  int frozen_blocks = 0;
  /// Of a second model, whose outputs are the labels.
  int teacher_blocks = 0;
  /// Of a second model that trains, whose outputs are the inputs.
  int encoder_blocks = 0;
};

constexpr Case kCases[] = {
    {.name = "eight"},
    {.name = "three", .devices = 3, .blocks = 18, .micro_batches = 8},
    {.name = "one", .devices = 1, .blocks = 14, .micro_batches = 4, .update_seconds = 10e-3},
    {.name = "slow-link", .blocks = 24, .micro_batches = 12, .copy_seconds = 100e-3},
    {.name = "slow-update", .blocks = 24, .micro_batches = 12, .update_seconds = 60e-3},
    {.name = "rounds", .blocks = 18, .micro_batches = 30, .round_size = 10},
    {.name = "frozen", .blocks = 24, .micro_batches = 12, .frozen_blocks = 12},
    {.name = "teacher", .blocks = 16, .teacher_blocks = 36},
    {.name = "chained", .blocks = 12, .encoder_blocks = 16},
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void sleep_for(double seconds) {
  std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
}

// When devices computed. It is kept apart from the runtime's timings, which the planner uses.
class Meter {
 public:
  void add(double begin, double end) {
    const std::lock_guard lock(mutex_);
    spans_.emplace_back(begin, end);
  }
  double seconds_between(double from, double to) const {
    const std::lock_guard lock(mutex_);
    double seconds = 0;
    for (const auto& [begin, end] : spans_)
      seconds += std::max(0.0, std::min(end, to) - std::max(begin, from));
    return seconds;
  }

 private:
  mutable std::mutex mutex_;
  std::vector<std::pair<double, double>> spans_;
};

struct Sleep {
  double seconds;
  Meter* meter;

  void cpu() const {
    const double begin = now();
    sleep_for(seconds);
    if (meter != nullptr) meter->add(begin, now());
  }
  void cuda(CudaStream& /*stream*/) const {}
};

// Backward takes twice as long as forward.
Tensor sleeping_op(const Tensor& input, const Tensor& weights, const Shape& output_shape,
                   const Sleep& forward) {
  Tensor output = zeros(output_shape, DType::fp32);
  launch(forward);
  record({&input, &weights}, {&output}, [forward, shape = input.shape()](Gradients& gradients) {
    launch(Sleep{2 * forward.seconds, forward.meter});
    if (gradients.wants(0)) gradients.add(0, zeros(shape, DType::fp32));
  });
  return output;
}

class SleepingLayer final : public Layer {
 public:
  /// With no meter, it runs on the host.
  SleepingLayer(double blocks, const Sleep& sleep)
      : sleep_(sleep),
        weights_(
            add_parameter("weights", {static_cast<std::int64_t>(blocks * kBlockElements)}, {})) {}

  bool runs_on_host() const override { return sleep_.meter == nullptr; }
  Value forward(const Value& input) const override {
    return sleeping_op(input.tensor(), weights_, {kActivationElements}, sleep_);
  }

 private:
  Sleep sleep_;
  Parameter weights_;
};

class SleepingHead final : public Loss {
 public:
  explicit SleepingHead(Meter& meter) : sleep_{kHeadInBlocks * kForwardSeconds, &meter} {}

  Tensor forward(const Value& output, const Value& /*labels*/) const override {
    return sleeping_op(output.tensor(), weights_, {}, sleep_);
  }

 private:
  Sleep sleep_;
  Parameter weights_ =
      add_parameter("head", {static_cast<std::int64_t>(kHeadInBlocks * kBlockElements)}, {});
};

// An embedding on the host, blocks of which every fourth is a third slower, a light norm, a head.
struct Model {
  Model(int blocks, int frozen_blocks, Meter& meter) : loss(std::make_shared<SleepingHead>(meter)) {
    const auto add = [&](double size, const Sleep& sleep) {
      layers.push_back(std::make_shared<SleepingLayer>(size, sleep));
    };
    add(kHeadInBlocks, {kForwardSeconds / 20, nullptr});
    for (int block = 0; block < blocks; ++block)
      add(1, {kForwardSeconds * (block % 4 == 3 ? 4.0 / 3 : 1), &meter});
    add(0.01, {kForwardSeconds / 20, &meter});
    for (int layer = 0; frozen_blocks > 0 && layer <= frozen_blocks; ++layer)
      layers[layer]->parameters().front().set_trainable(false);
    Modules modules(layers.begin(), layers.end());
    modules.push_back(loss);
    initialize(modules, DType::fp32, 0);
  }

  Layers layers;
  std::shared_ptr<const Loss> loss;
};

// One direction of a device's link. Its streams take turns in short slices.
class Link {
 public:
  explicit Link(double seconds_per_byte) : seconds_per_byte_(seconds_per_byte) {}

  void carry(std::size_t bytes) {
    constexpr double kSliceSeconds = 4e-3;
    double end = now();
    for (double left = static_cast<double>(bytes) * seconds_per_byte_; left > 0;
         left -= kSliceSeconds) {
      end = reserve(end, std::min(left, kSliceSeconds));
      sleep_for(end - now());
    }
  }

  /// That of the stream whose thread this is, if any.
  static Link*& of_this_thread() {
    thread_local Link* link = nullptr;
    return link;
  }

 private:
  double reserve(double from, double seconds) {
    const std::lock_guard lock(mutex_);
    return free_ = std::max(free_, from) + seconds;
  }

  double seconds_per_byte_;
  std::mutex mutex_;
  double free_ = 0;
};

Runtime sleeping_runtime(const Case& shape, std::deque<Link>& links) {
  RuntimeOptions options{"cpu:0", static_cast<std::size_t>(shape.device_memory * kBlockBytes)};
  for (int i = 1; i < shape.devices; ++i) options.devices += fmt::format(",{}", i);
  const auto workers = std::make_shared<Workers>(options, [](std::size_t copied_bytes) {
    if (Link* link = Link::of_this_thread()) link->carry(copied_bytes);
  });
  for (const DeviceWorker& controller : workers->controllers()) {
    const auto connect = [&](Stream& stream) {
      static_cast<CpuStream&>(stream).run(
          [link = &links.back()] { Link::of_this_thread() = link; });
    };
    links.emplace_back(shape.copy_seconds / kBlockBytes);
    connect(controller.lanes().weights_up);
    connect(controller.lanes().activations_up);
    links.emplace_back(shape.copy_seconds / kBlockBytes);
    connect(controller.lanes().down);
  }
  return runtime_of(workers);
}

MicroBatches micro_batches_of(int count, std::int64_t elements) {
  return MicroBatches(std::vector<Value>(count, Tensor::zeros({elements}, DType::fp32)));
}

void run(const Case& shape, UpdateMode mode) {
  Meter meter;
  std::deque<Link> links;
  const Runtime runtime = sleeping_runtime(shape, links);
  const Model model(shape.blocks, shape.frozen_blocks, meter);
  const Model other(shape.teacher_blocks + shape.encoder_blocks, shape.teacher_blocks, meter);
  RunOptions options;
  if (shape.round_size > 0) options.round_size = shape.round_size;
  Pipeline pipeline(runtime, model.layers, {.update = mode, .run = options});
  Pipeline feeder(runtime, other.layers, {.update = mode});
  const bool is_chained = shape.encoder_blocks > 0;
  const MicroBatches inputs =
      micro_batches_of(shape.micro_batches, is_chained ? kActivationElements : 16);
  const MicroBatches labels =
      micro_batches_of(shape.micro_batches, shape.teacher_blocks > 0 ? kActivationElements : 16);

  // A step is measured from the start of one update to the start of the next.
  std::vector<double> starts;
  const auto step = [&](std::size_t index) {
    const StepFunction update = [&, index](std::span<const ParameterView> block) {
      if (starts.size() == index) starts.push_back(now());
      sleep_for(shape.update_seconds * static_cast<double>(block.front().weights.size()) /
                kBlockElements);
    };
    if (is_chained) {
      Graph graph(runtime);
      pipeline.forward_backward(feeder.forward(graph, inputs), labels, model.loss);
      graph.backward();
      feeder.step(update);
    } else if (shape.teacher_blocks > 0) {
      pipeline.forward_backward(inputs, feeder.forward(inputs), model.loss);
    } else {
      pipeline.forward_backward(inputs, labels, model.loss);
    }
    pipeline.step(update);
  };
  const int measured = shape.devices == 3 ? 6 : 8;
  int index = 0;
  while (index < kWarmUpSteps) step(index++);
  const Schedule schedule = scheduler_of(pipeline).plan(
      {CallKind::training, inputs, labels, model.loss, options, false, is_chained});
  // Two more keep the devices as busy in the last step that is measured as in any other.
  while (index <= kWarmUpSteps + measured + 2) step(index++);
  pipeline.synchronize();

  const double from = starts[kWarmUpSteps];
  const double to = starts[kWarmUpSteps + measured];
  const double seconds = (to - from) / measured;
  fmt::print("{:<12} {:<6} {:>7} {:>5.1f}% {:>8.3f} s {:>8.3f} s {:>+5.1f}%  {}\n", shape.name,
             mode == UpdateMode::async ? "async" : "exact", shape.devices,
             100 * meter.seconds_between(from, to) / (to - from) / shape.devices, seconds,
             schedule.seconds, 100 * (schedule.seconds / seconds - 1), to_string(pipeline.plan()));
  std::fflush(stdout);
}

// What planning itself costs, for a deep model in little memory, which has the most stages.
void time_planning() {
  constexpr int kBlocks = 94;
  constexpr int kCalls = 1000;
  Meter meter;
  const Model model(kBlocks, 0, meter);
  const LayerList layers = list_layers(model.layers, model.loss, true);
  const MicroBatches batch = micro_batches_of(32, 16);
  Planner planner(
      typical_machine(DeviceKind::cuda, 8, static_cast<std::size_t>(8 * kBlockBytes), 8));
  const std::shared_ptr<Planner::Client> client = planner.add_client();
  const auto time_calls = [&](int calls) {
    const double begin = now();
    for (int call = 0; call < calls; ++call) planner.plan(*client, layers, batch, batch, {}, true);
    return (now() - begin) / calls;
  };
  const double first = time_calls(1);
  fmt::print(
      "planning {} blocks on 8 devices: {:.0f} ms for the first call, {:.0f} µs for each after "
      "it\n",
      kBlocks, 1e3 * first, 1e6 * time_calls(kCalls));
}

int run_cases(const std::vector<std::string_view>& names) {
  const auto is_wanted = [&](std::string_view name) {
    return names.empty() || std::find(names.begin(), names.end(), name) != names.end();
  };
  std::vector<std::string_view> known = {"planning"};
  for (const Case& shape : kCases) known.push_back(shape.name);
  for (const std::string_view name : names) {
    if (std::find(known.begin(), known.end(), name) != known.end()) continue;
    fmt::print(stderr, "usage: bench_schedule [CASE...]\ncases:");
    for (const std::string_view each : known) fmt::print(stderr, " {}", each);
    fmt::print(stderr, "\n");
    return 2;
  }
  if (is_wanted("planning")) time_planning();
  fmt::print("case         update devices   busy   measured  predicted  error  plan\n");
  for (const Case& shape : kCases) {
    if (!is_wanted(shape.name)) continue;
    for (const UpdateMode mode : {UpdateMode::exact, UpdateMode::async}) run(shape, mode);
  }
  return 0;
}

}  // namespace
}  // namespace rondo

int main(int argc, char** argv) {
  try {
    return rondo::run_cases({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
