// What a call moves, what a layer may do in a pass, and the corners of both.

#include <set>
#include <thread>

#include "rondo/kernels/attention.h"
#include "rondo/optim/adamw.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tests/runtime/dense_net.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

// The layers that had some activity in a step, once for each time.
std::vector<int> layers_with(const std::vector<Timing>& timings, Activity activity) {
  std::vector<int> layers;
  for (const Timing& timing : timings) {
    if (timing.activity == activity) layers.push_back(timing.layer);
  }
  std::sort(layers.begin(), layers.end());
  return layers;
}

class Traffic : public testing::Test {
 protected:
  std::vector<Timing> second_step(const char* devices, const char* plan, ShelfSize shelf,
                                  BackwardHolds holds = BackwardHolds::stage) {
    Pipeline pipeline(
        Runtime({devices, kMemory}), net_.layers,
        {.run = {.plan = parse_plan(plan), .backward_holds = holds}, .keep_timings = true});
    scheduler_of(pipeline).shelf = shelf;
    const Tensor row = Tensor::zeros({1, kWidth}, DType::fp32);
    for (int step = 0; step < 2; ++step) {
      pipeline.take_timings();
      pipeline.forward_backward(row, row, std::make_shared<SquaredError>());
      pipeline.step(descend);
      pipeline.synchronize();
    }
    return pipeline.take_timings();
  }

  Net net_{4, 1};
};

TEST_F(Traffic, IsNoneForTheGradientsOfFrozenLayers) {
  for (const int layer : {0, 2}) net_.dense[layer]->weight.set_trainable(false);
  const auto timings = second_step("cpu:0,1", "F 0-2, FB 3-4, B 1-2", {});
  EXPECT_THAT(layers_with(timings, Activity::backward), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(layers_with(timings, Activity::gradients_down),
              ElementsAre(1, 1, 3, 3));  // and norms
  EXPECT_THAT(layers_with(timings, Activity::update), ElementsAre(1, 3));
}

TEST_F(Traffic, FallsWhereTheShelfHasRoom) {
  net_.dense[1]->weight.set_trainable(false);
  constexpr const char* kPlan = "F 0-2, FB 3-4, B 2, B 0-1";
  const auto without = second_step("cpu", kPlan, {});
  EXPECT_THAT(layers_with(without, Activity::weights_up), ElementsAre(0, 0, 1, 1, 2, 2, 3));
  EXPECT_THAT(layers_with(without, Activity::activations_down), ElementsAre(0, 1, 2, 2, 3, 4));
  const auto with = second_step("cpu", kPlan, {1 << 16, 1 << 15});
  EXPECT_THAT(layers_with(with, Activity::weights_up), ElementsAre(0, 2, 3));
  EXPECT_THAT(layers_with(with, Activity::activations_down), ElementsAre(0, 1, 4));
}

TEST_F(Traffic, StaysOnOneDeviceForAStageThatHoldsALayerAtATime) {
  std::set<std::string> tracks;
  for (const Timing& timing :
       second_step("cpu:0,1,2", "F 0-2, FB 3-4, B 0-2", {}, BackwardHolds::layer)) {
    if (timing.activity == Activity::recompute) tracks.insert(timing.track);
  }
  EXPECT_THAT(tracks, ElementsAre("cpu:2 compute"));
}

TEST(Splitting, GetsFinerByItselfWhenMicroBatchesDoNotFit) {
  const Net net(2, 1);
  std::vector<std::string> warnings;
  const Runtime runtime(
      {.devices = "cpu", .device_memory = 1 << 17, .log = {.warning = [&](std::string_view text) {
                                                     warnings.emplace_back(text);
                                                   }}});
  Pipeline pipeline(runtime, net.layers);
  const Tensor x = Tensor::zeros({25'000, kWidth}, DType::fp32);
  EXPECT_THROW(pipeline.forward(x, {.micro_batches = 8}), LayerTooLarge);
  for (int time = 0; time < 2; ++time)
    EXPECT_EQ(pipeline.forward(x).merged().tensor().shape(), x.shape());
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("8 micro-batches are too large")));
  const Tensor few = Tensor::zeros({100, kWidth}, DType::fp32);
  EXPECT_EQ(pipeline.forward_backward_with_outputs(few, few, std::make_shared<SquaredError>())
                .outputs.get()
                .size(),
            8U);
}

// Attention with one head, on rows that are said to be long. They are short, to be quick.
class LongAttention final : public Layer {
 public:
  static constexpr int kHead = 8;
  // Another attention before it, which a recomputation does not run.
  enum class Extra { none, saved, skipped };

  explicit LongAttention(Extra extra) : extra_(extra) {}

  Value forward(const Value& input) const override {
    const auto attend = [&](const Tensor& qkv) {
      return attention(qkv, input["offsets"].tensor(), input["length"].integer(), {1, 1, kHead});
    };
    Tensor qkv = linear(input["x"].tensor(), weight);
    const auto other = [&] { return attend(mul(detach(qkv), 3)); };
    if (extra_ == Extra::saved) this_pass::save_for_recompute(other);
    if (extra_ == Extra::skipped && !this_pass::is_recomputing()) other();
    return dropout(attend(qkv), 0.5);
  }

  const Parameter weight = add_parameter("weight", {3 * kHead, kHead}, {.stddev = 0.4F});

 private:
  Extra extra_;
};

class LongRows : public testing::Test {
 protected:
  using Extra = LongAttention::Extra;
  static constexpr const char* kRecomputes = "F 0, FB 1, B 0";

  // Returns the weight's gradient.
  Doubles run(const char* plan, Extra extra, std::int64_t length = kLongRow,
              std::size_t memory = kMemory) {
    const auto layer = std::make_shared<LongAttention>(extra);
    initialize({layer}, DType::fp32, 0);
    std::vector<Value> inputs;
    std::vector<Value> labels;
    for (const int tokens : tokens_) {
      const Tensor x = Tensor::zeros({tokens, LongAttention::kHead}, DType::fp32);
      RandomKey(inputs.size()).normal(0, x.elements<float>());
      std::vector<std::int32_t> offsets;
      for (int offset = 0; offset <= tokens; offset += 64) offsets.push_back(offset);
      inputs.emplace_back(Value::Map{{"x", x},
                                     {"offsets", Tensor::from(offsets)},
                                     {"length", std::min<std::int64_t>(length, tokens)}});
      labels.emplace_back(x);
    }
    Pipeline pipeline(Runtime({.devices = devices_, .device_memory = memory, .ram = ram_}), {layer},
                      {.run = {.plan = parse_plan(plan)}, .keep_timings = true});
    pipeline.forward_backward(MicroBatches(inputs), MicroBatches(labels),
                              std::make_shared<SquaredError>());
    pipeline.synchronize();
    attends_again_.assign(tokens_.size(), false);
    for (const Timing& timing : pipeline.take_timings()) {
      if (timing.activity != Activity::recompute) continue;
      constexpr double kLinear = 2.0 * 3 * LongAttention::kHead * LongAttention::kHead;
      attends_again_.at(timing.micro_batch) =
          timing.flops > kLinear * tokens_.at(timing.micro_batch);
    }
    return doubles_of(layer->weight.gradient());
  }

  std::string devices_ = "cpu";
  std::size_t ram_ = 0;
  // Of each micro-batch.
  std::vector<int> tokens_ = {kLongRow};
  std::vector<bool> attends_again_;
};

TEST_F(LongRows, SaveAttentionForTheRecomputationWithTheSameBits) {
  for (const Extra extra : {Extra::none, Extra::saved, Extra::skipped}) {
    const Doubles kept = run("FB 0-1", extra);
    EXPECT_EQ(run(kRecomputes, extra), kept);
    EXPECT_THAT(attends_again_, ElementsAre(extra == Extra::skipped));
  }
  run(kRecomputes, Extra::none, kLongRow - 1);
  EXPECT_THAT(attends_again_, ElementsAre(true));
}

TEST_F(LongRows, AreRecomputedOnADeviceWithNoRoomForMore) {
  const Doubles expected = run(kRecomputes, Extra::none);
  std::size_t least = 0;
  try {
    run(kRecomputes, Extra::none, kLongRow, 1 << 16);
  } catch (const LayerTooLarge& error) {
    least = error.needed();
  }
  ASSERT_GT(least, 0U);
  EXPECT_EQ(run(kRecomputes, Extra::none, kLongRow, least), expected);
  EXPECT_THAT(attends_again_, ElementsAre(true));
}

TEST_F(LongRows, AreRecomputedOnAHostWithNoRoomForMore) {
  const Doubles expected = run(kRecomputes, Extra::none);
  ram_ = 1;
  EXPECT_EQ(run(kRecomputes, Extra::none), expected);
  EXPECT_THAT(attends_again_, ElementsAre(true));
}

TEST_F(LongRows, MixWithShortOnesOnSeveralDevices) {
  tokens_ = {128, kLongRow, 64, kLongRow + 64, 192};
  const Doubles kept = run("FB 0-1", Extra::saved);
  for (const char* devices : {"cpu:0,1", "cpu:0,1,2"}) {
    devices_ = devices;
    EXPECT_EQ(run(kRecomputes, Extra::saved), kept);
    EXPECT_THAT(attends_again_, ElementsAre(true, false, true, false, true));
  }
}

TEST(HostBudget, FollowsTheOptimizerThatAStepBrings) {
  const Net net(4, 1);
  Pipeline pipeline(Runtime({"cpu", kMemory}), net.layers);
  const MicroBatches rows(std::vector<Value>(8, Tensor::zeros({1000, kWidth}, DType::fp32)));
  const auto loss = std::make_shared<SquaredError>();
  const auto round_size = [&] {
    const RunOptions options{.plan = parse_plan("F 0-2, FB 3-4, B 0-2")};
    return scheduler_of(pipeline).plan({CallKind::training, rows, rows, loss, options}).round_size;
  };
  scheduler_of(pipeline).expect_optimizer(1e13);  // far more than any machine has
  EXPECT_EQ(round_size(), 1);
  AdamW optimizer(std::vector{net.dense[0]->weight}, {.moments = MomentPrecision::int8});
  pipeline.forward_backward(rows, rows, loss);
  pipeline.step(optimizer);
  EXPECT_EQ(round_size(), 8);
  scheduler_of(pipeline).expect_optimizer(1e13);
  EXPECT_EQ(round_size(), 1);
}

// Runs a function of its input and of a counter that it owns.
class Counting final : public Layer {
 public:
  using Body = std::function<Value(const Tensor&, const Buffer&)>;
  explicit Counting(Body body) : body_(std::move(body)) {}
  Value forward(const Value& x) const override { return body_(x.tensor(), count); }

  const Buffer count = add_buffer("count", Tensor::from<float>({1}));

 private:
  Body body_;
};

TEST(Recomputation, IsKnownToTheLayerAndChangesNoBuffer) {
  std::string log;
  const auto layer = std::make_shared<Counting>([&](const Tensor& x, const Buffer& count) {
    const bool has_data = Context::current().stream().kind() != DeviceKind::shape_only;
    if (has_data) log += this_pass::is_recomputing() ? "R" : this_pass::is_training() ? "F" : "E";
    const Value index = this_pass::save_for_recompute([&] {
      if (has_data) log += 's';
      return this_pass::micro_batch();
    });
    if (has_data) log += std::to_string(index.integer());
    count.set(add(count, count));
    return mul(x, x);
  });
  Net net(1, 1);
  net.layers.push_back(layer);
  Pipeline pipeline(Runtime({"cpu", kMemory}), net.layers,
                    {.run = {.plan = parse_plan("F 0-1, FB 2, B 0-1")}});
  const Tensor x = Tensor::zeros({2, kWidth}, DType::fp32);
  pipeline.forward_backward(x, x, std::make_shared<SquaredError>());
  pipeline.forward(x);
  EXPECT_THAT(floats_of(layer->count.read()), ElementsAre(4));
  EXPECT_EQ(log, "Fs0Fs1R0R1Es0Es1");
  layer->count.write(Tensor::from<float>({3}));
  pipeline.forward(x, {.training = true});
  EXPECT_THAT(floats_of(layer->count.read()), ElementsAre(12));
  EXPECT_THAT(error_of([&] {
                Pipeline(Runtime({"cpu"}), {layer, layer}).forward(x, {.training = true});
              }),
              HasSubstr("belongs to several layers"));
}

// A layer that is one function.
class Custom final : public Layer {
 public:
  using Body = std::function<Value(const Tensor& x, const Parameter& weight)>;
  explicit Custom(Body body, DType dtype = DType::fp32) : body_(std::move(body)) {
    initialize({{Modules::value_type(), this}}, dtype, 0);
  }
  Value forward(const Value& x) const override { return body_(x.tensor(), weight); }

  const Parameter weight = add_parameter("weight", {kWidth, kWidth}, {.stddev = 0.4F});

 private:
  Body body_;
};

class Corners : public testing::Test {
 protected:
  Runtime runtime_{{"cpu:0,1", kMemory}};
  Tensor x_ = Tensor::from<float>({1, 2, -1, 0.5, 3}, {1, kWidth});
  std::shared_ptr<const Loss> loss_ = std::make_shared<SquaredError>();
};

TEST_F(Corners, ALayerMayLookAtWhatItHasComputed) {
  const auto layer = std::make_shared<Custom>([](const Tensor& x, const Parameter& weight) {
    const Tensor y = linear(x, weight);
    return mul(y, 1 + mean(y).to_host().elements<float>()[0]);
  });
  std::vector<Doubles> gradients;
  for (const char* plan : {"FB 0-1", "F 0, FB 1, B 0"}) {
    Pipeline(Runtime({"cpu:0,1,2", kMemory}), {layer})
        .forward_backward(x_, x_, loss_, {.plan = parse_plan(plan)});
    gradients.push_back(doubles_of(layer->weight.gradient()));
  }
  EXPECT_EQ(gradients[0], gradients[1]);
}

TEST_F(Corners, ALayerMayReturnItsWeights) {
  const auto layer = std::make_shared<Custom>(
      [](const Tensor&, const Parameter& weight) { return Tensor(weight); }, DType::bf16);
  const Runtime runtime({"cpu", kMemory});
  static_cast<CpuStream&>(workers_of(runtime)->controllers()[0].lanes().down).run([] {
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
  });
  const Tensor zeros = Tensor::zeros({kWidth, kWidth}, DType::bf16);
  const LossAndOutputs results =
      Pipeline(runtime, {layer})
          .forward_backward_with_outputs(zeros, zeros, loss_, {.micro_batches = 1});
  EXPECT_THAT(doubles_of(results.outputs.merged().tensor()),
              near(doubles_of(layer->weight.read()), 0.01));
}

TEST_F(Corners, AFrozenBlockIsNeverStaleBecauseOfAnotherPipeline) {
  const Net net(2, 1);
  Pipeline earlier(runtime_, net.layers, {UpdateMode::async});
  earlier.forward_backward(x_, x_, loss_);
  earlier.step(descend);
  net.dense[0]->weight.set_trainable(false);
  Pipeline later(runtime_, net.layers, {UpdateMode::async});
  const double newest = later.evaluate(x_, x_, loss_).get();
  Pipeline beside(runtime_, {net.layers[0], Net(1, 2).layers[0]}, {UpdateMode::async});
  EXPECT_EQ(beside.forward_backward(x_, x_, loss_).get(), beside.evaluate(x_, x_, loss_).get());
  earlier = Pipeline(runtime_, net.layers);
  EXPECT_EQ(later.forward_backward(x_, x_, loss_).get(), newest);
}

TEST_F(Corners, AFrozenFp16ModelsScalerHearsOfOverflowsUpstream) {
  const Net adapter(1, 1);
  const Net base(1, 2, DType::fp16);
  base.dense[0]->weight.set_trainable(false);
  Pipeline front(runtime_, adapter.layers);
  Pipeline back(runtime_, base.layers);
  std::vector<bool> skipped;
  for (int step = 0; step < 12; ++step) {
    Graph graph(runtime_);
    const Tensor middle = to_dtype(front.forward(graph, x_).merged().tensor(), DType::fp16);
    graph.backward(loss_->forward(back.forward(graph, middle).merged(), x_.to(DType::fp16)));
    skipped.push_back(front.step(descend).get().skipped);
  }
  EXPECT_TRUE(skipped.front());
  EXPECT_FALSE(skipped.back());
}

TEST_F(Corners, TwoThreadsMayUseOneModelOnTwoRuntimes) {
  const Net net(30, 1);
  std::atomic<bool> is_done = false;
  const std::jthread evaluation([&] {
    Pipeline pipeline(Runtime({"cpu", kMemory}), net.layers);
    while (!is_done) pipeline.evaluate(x_, x_, loss_);
  });
  Pipeline pipeline(runtime_, net.layers);
  for (int step = 0; step < 60; ++step) {
    pipeline.forward_backward(x_, x_, loss_);
    pipeline.step(descend, {.clip_norm = 1});
  }
  EXPECT_NO_THROW(pipeline.synchronize());
  is_done = true;
}

TEST_F(Corners, CallsNeedNotSuitEachOthersLabels) {
  struct Flat final : Loss {
    Tensor forward(const Value& output, const Value& labels) const override {
      RONDO_CHECK(output.tensor().numel() == labels.tensor().numel(), "the sizes differ");
      return sum(labels.tensor());
    }
  };
  Pipeline pipeline(runtime_, Net(1, 1).layers, {.run = {.micro_batches = 1}});
  const auto loss = std::make_shared<Flat>();
  const Tensor labels = Tensor::from(std::vector<float>(16 * kWidth, 1));
  for (const Shape& shape : {Shape{2, 8, kWidth}, Shape{8, 2, kWidth}})
    EXPECT_EQ(pipeline.evaluate(Tensor::zeros(shape, DType::fp32), labels, loss).get(), 80);
}

TEST_F(Corners, NothingTrainsByMistakeOrFailsToInSilence) {
  const auto layer = std::make_shared<Custom>([](const Tensor& x, const Parameter& weight) {
    return this_pass::is_training() ? linear(x, weight) : x;
  });
  Pipeline pipeline(runtime_, {layer});
  pipeline.forward_backward(x_, x_, loss_);
  AdamW other({Net(1, 1).dense[0]->weight});
  EXPECT_THAT(error_of([&] { pipeline.step(other); }), HasSubstr("none of the parameters"));
  pipeline.discard_gradients();
  EXPECT_THAT(doubles_of(layer->weight.gradient()), testing::Each(0));

  layer->weight.set_trainable(false);
  Graph graph(runtime_);
  for (const Value& output : pipeline.forward(graph, x_).get())
    EXPECT_EQ(doubles_of(output.tensor()), doubles_of(x_));
}

}  // namespace
}  // namespace rondo::test
