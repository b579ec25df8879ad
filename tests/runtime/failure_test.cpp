// An error on any thread reaches the caller, says where it happened, and costs no more than a step.

#include <gmock/gmock.h>

#include <atomic>

#include "rondo/core/elementwise.h"
#include "rondo/core/launch.h"
#include "rondo/optim/adamw.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tests/runtime/probe.h"
#include "rondo/tests/runtime/toy_model.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

struct OwnError {
  int code;
};

struct ThrowingKernel {
  static void cpu() { throw std::bad_alloc(); }
  static void cuda(CudaStream& /*stream*/) { throw std::bad_alloc(); }
};

// A model whose layer 3 does something on one of its runs.
struct Trial {
  Trial(const Runtime& runtime, UpdateMode update, std::optional<int> round_size = {}) {
    model.layers.insert(model.layers.begin() + 3, std::make_shared<Probe>([this] {
                          if (--runs_left == 0) fault();
                        }));
    pipeline.emplace(
        runtime, model.layers,
        PipelineOptions{update, {.plan = finest_plan(model.layers), .round_size = round_size}});
  }

  Future<double> call(const RunOptions& options = {}) {
    return pipeline->forward_backward(batch.inputs, batch.labels, model.loss, options);
  }
  Future<StepResult> step() { return pipeline->step(optimizer); }
  std::vector<std::vector<float>> state() const {
    auto all = weights_of(model);
    for (const Buffer& buffer : model.buffers) all.push_back(floats_of(buffer.read()));
    return all;
  }

  std::atomic<int> runs_left = 0;
  std::function<void()> fault = [] { throw std::runtime_error("the layer broke"); };
  ToyModel model{{.dtype = DType::bf16, .tied_head = true, .buffers = true}};
  std::mt19937 random{0};
  ToyBatch batch = ToyModel::draw_batch(random, 3);
  AdamW optimizer{model.parameters, {.lr = 0.01}};
  std::optional<Pipeline> pipeline;
};

class Failures : public OnEachDevice {
 protected:
  Runtime workers(const char* list = ":0,0") const { return Runtime({GetParam() + list, kMemory}); }
};

TEST_P(Failures, NameTheLayerAndMicroBatchAndLeaveTheModelAsItWas) {
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    Trial trial(workers(), update);
    const auto before = trial.state();
    for (int run = 0; run < 6; ++run) {  // each micro-batch's forward pass, then its recomputation
      trial.runs_left = run + 1;
      const auto loss = trial.call();
      const auto step = trial.step();
      const std::string expected = fmt::format("layer 3, micro-batch {}, {}: the layer broke",
                                               run % 3, run < 3 ? "forward" : "recomputation");
      EXPECT_EQ(error_of<Error>([&] { loss.get(); }), expected);
      EXPECT_EQ(error_of<Error>([&] { step.get(); }), expected);
      EXPECT_EQ(error_of<Error>([&] { trial.pipeline->synchronize(); }), expected);
      EXPECT_EQ(trial.state(), before);
    }
    Trial unbroken(workers(), update);
    for (Trial* each : {&trial, &unbroken, &trial, &unbroken}) {
      each->call();
      each->step();
    }
    EXPECT_EQ(trial.state(), unbroken.state());
    EXPECT_NO_THROW(trial.pipeline->synchronize());
  }
}

TEST_P(Failures, SpareTheStepThatIsQueuedBehind) {
  Trial unbroken(workers(), UpdateMode::exact);
  unbroken.call();
  unbroken.step();
  for (int run = 1; run <= 6; ++run) {
    Trial trial(workers(run % 2 == 0 ? ":0" : ":0,0,0"), UpdateMode::exact, 2);
    scheduler_of(*trial.pipeline).shelf = ShelfSize{1 << 20, 1 << 19};
    trial.runs_left = run;
    trial.call();
    const auto failed = trial.step();
    trial.call();
    trial.step();
    EXPECT_THROW(failed.get(), Error);
    EXPECT_EQ(trial.state(), unbroken.state());
  }
}

TEST_P(Failures, OfMemoryAreOutOfMemoryOnAnyThread) {
  const std::function<void()> faults[] = {[] { empty({1 << 30}, DType::fp32); },
                                          [] { throw std::bad_alloc(); },
                                          [] { launch(ThrowingKernel{}); }};
  Trial trial(workers(), UpdateMode::exact);
  const auto before = trial.state();
  for (const auto& fault : faults) {
    trial.fault = fault;
    trial.runs_left = 2;
    EXPECT_THAT(error_of<OutOfMemory>([&] { trial.call().get(); }),
                HasSubstr("layer 3, micro-batch 1"));
    EXPECT_EQ(trial.state(), before);
  }
  trial.call();
  EXPECT_FALSE(trial.step().get().skipped);
}

INSTANTIATE_ON_EACH_DEVICE(Failures);

// In a process of its own, since the fault ends all use of the card.
TEST(Failure, OfAKernelIsADeviceError_cuda) {
  if (find_cuda_devices().count == 0) GTEST_SKIP() << "no CUDA device";
  const auto run = [] {
    {
      Trial trial(Runtime({"cuda:0,0", kMemory}), UpdateMode::async);
      const auto before = weights_of(trial.model);
      trial.fault = [] { launch(Fill{DType::fp32, nullptr, 1, 1000}); };
      trial.runs_left = 2;
      for (int step = 0; step < 3; ++step) {
        trial.call();
        trial.step();
      }
      std::cerr << error_of<DeviceError>([&] { trial.pipeline->synchronize(); }) << '\n';
      if (weights_of(trial.model) != before) std::_Exit(1);
    }
    std::_Exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run(), testing::ExitedWithCode(0), "layer ., micro-batch ., .*CUDA");
}

TEST(Failure, KeepsTheLayersOwnException) {
  Trial trial(Runtime({"cpu", kMemory}), UpdateMode::exact);
  trial.fault = [] { throw OwnError{7}; };
  trial.runs_left = 3;
  int code = 0;
  try {
    trial.call().get();
  } catch (const Error& error) {
    EXPECT_EQ(std::pair(error.layer(), error.micro_batch()), std::pair(3, 2));
    try {
      std::rethrow_if_nested(error);
    } catch (const OwnError& own) {
      code = own.code;
    }
  }
  EXPECT_EQ(code, 7);
}

TEST(Failure, OfOneCallSpoilsItsStepUntilTheCallerKnows) {
  const Runtime runtime({"cpu:0,1", kMemory});
  Trial trial(runtime, UpdateMode::exact);
  const auto before = weights_of(trial.model);
  trial.runs_left = 1;
  trial.call().wait();
  trial.call();
  EXPECT_THROW(trial.step().get(), Error);
  EXPECT_EQ(weights_of(trial.model), before);

  trial.call().get();
  trial.runs_left = 1;
  EXPECT_THROW(trial.call().get(), Error);
  Trial fresh(runtime, UpdateMode::exact);
  for (std::size_t i = 0; i < fresh.model.buffers.size(); ++i)
    fresh.model.buffers[i].write(trial.model.buffers[i].read());
  for (Trial* each : {&trial, &fresh}) {
    each->call();
    each->step();
  }
  EXPECT_EQ(trial.state(), fresh.state());
}

TEST(Failure, ReachesTheCallsThatWereFedByIt) {
  const Runtime runtime({"cpu:0,1", kMemory});
  Trial trial(runtime, UpdateMode::exact);
  Pipeline first(runtime, trial.model.layers);
  Pipeline second(runtime, {std::make_shared<Probe>([] {})});
  trial.runs_left = 2;
  const Outputs outputs = first.forward(trial.batch.inputs);
  for (int time = 0; time < 2; ++time) {  // while the first call runs, and after it has ended
    const Outputs fed = second.forward(outputs);
    EXPECT_THAT(error_of<Error>([&] { fed.get(); }), HasSubstr("the layer broke"));
  }

  trial.runs_left = 5;  // a recomputation
  Graph graph(runtime);
  second.forward_backward(first.forward(graph, trial.batch.inputs), trial.batch.labels,
                          trial.model.loss);
  graph.backward();
  const auto before = weights_of(trial.model);
  EXPECT_THAT(error_of<Error>([&] { second.step(trial.optimizer, {.with = {&first}}).get(); }),
              HasSubstr("micro-batch 1, recomputation"));
  EXPECT_EQ(weights_of(trial.model), before);
}

TEST(Failure, InAGraphIsOverForEveryPipelineOnceTheCallerKnows) {
  const Runtime runtime({"cpu:0,1", kMemory});
  Trial trial(runtime, UpdateMode::exact);
  Pipeline front(runtime, {trial.model.layers.begin(), trial.model.layers.begin() + 2});
  Pipeline back(runtime, {trial.model.layers.begin() + 2, trial.model.layers.end()});
  const auto pass = [&] {
    Graph graph(runtime);
    const auto loss = back.forward_backward(front.forward(graph, trial.batch.inputs),
                                            trial.batch.labels, trial.model.loss);
    graph.backward();
    loss.get();
  };
  pass();
  const std::vector<float> once = floats_of(trial.model.parameters[1].gradient());
  trial.runs_left = 1;
  EXPECT_THROW(pass(), Error);
  for (const Buffer& buffer : trial.model.buffers)
    buffer.write(Tensor::zeros(buffer.shape(), DType::bf16));
  pass();
  EXPECT_EQ(floats_of(trial.model.parameters[1].gradient()), once);

  trial.runs_left = 1;
  Graph graph(runtime);
  EXPECT_THROW(back.forward(graph, front.forward(trial.batch.inputs)).get(), Error);
  back.forward(graph, front.forward(trial.batch.inputs));
  EXPECT_THAT(floats_of(trial.model.parameters[7].gradient()), testing::Each(0));
  EXPECT_FALSE(front.step(trial.optimizer).get().skipped);
}

TEST(Failure, OfAStepFunctionLeavesTheOtherBlocksAsTheyWere) {
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    Trial trial(Runtime({"cpu", kMemory}), update);
    const auto before = weights_of(trial.model);
    trial.call();
    const auto step = trial.pipeline->step([](std::span<const ParameterView> block) {
      block[0].weights[0] = 100;
      throw std::runtime_error("no");
    });
    EXPECT_EQ(error_of<Error>([&] { step.get(); }), "layer 0, updating it: no");
    EXPECT_EQ(weights_of(trial.model), before);
    trial.call();
    EXPECT_FALSE(trial.step().get().skipped);
  }
}

TEST(Failure, ToGetMemoryForAStepLosesNeitherWeightsNorGradients) {
  const Runtime runtime({"cpu", kMemory});
  Trial trial(runtime, UpdateMode::async);
  Trial unbroken(runtime, UpdateMode::async);
  for (Trial* each : {&trial, &unbroken}) each->call({.accumulate = true}).get();
  ParameterBlock& block = *state_of(trial.model.parameters.back()).block();
  const TempDir folder;
  block.map_in(folder / "absent");
  EXPECT_THROW(trial.step(), Error);
  EXPECT_EQ(trial.state(), unbroken.state());
  block.map_in({});
  for (Trial* each : {&trial, &unbroken}) each->step();
  EXPECT_EQ(trial.state(), unbroken.state());
}

// As a GPU does after a fault, the device refuses all work from some point on.
TEST(Failure, OfADeviceNeverHangs) {
  for (int works = 0; works < 1500; works += 53) {
    const auto left = std::make_shared<std::atomic<int>>(works);
    // One stream or all. With no arena, the one might be a stream that only frees memory.
    const bool spreads = works % 3 == 0 || arena_is_switched_off();
    const auto workers =
        std::make_shared<Workers>(RuntimeOptions{"cpu:0,1,2", kMemory}, [=](std::size_t) {
          if (const int at = (*left)--; spreads ? at <= 0 : at == 0)
            throw DeviceError("the card fell off the bus");
        });
    Trial trial(runtime_of(workers), works % 2 == 0 ? UpdateMode::exact : UpdateMode::async, 2);
    for (int step = 0; step < 4; ++step) {
      trial.call();
      trial.step();
    }
    EXPECT_THAT(error_of<DeviceError>([&] { trial.pipeline->synchronize(); }),
                testing::ContainsRegex("layer ., micro-batch ., .*fell off the bus"));
    for (const auto& weights : weights_of(trial.model))
      EXPECT_THAT(weights, testing::Each(testing::AllOf(testing::Gt(-2), testing::Lt(2))));
  }
}

}  // namespace
}  // namespace rondo::test
