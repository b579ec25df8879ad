#include "rondo/runtime/pipeline.h"

#include <gmock/gmock.h>

#include <atomic>
#include <cmath>
#include <set>

#include "rondo/core/context.h"
#include "rondo/kernels/ops.h"
#include "rondo/optim/adamw.h"
#include "rondo/runtime/profile.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/tests/runtime/probe.h"
#include "rondo/tests/runtime/toy_model.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

class Pipelines : public OnEachDevice {
 protected:
  Runtime two_workers() const { return Runtime({GetParam() + ":0,0", kMemory}); }

  std::mt19937 random_{0};
  ToyModel model_{{}};
  ToyBatch batch_ = ToyModel::draw_batch(random_, 3);
  AdamW optimizer_{model_.parameters, {.lr = 0.01}};
};

TEST_P(Pipelines, LowerTheLoss) {
  Pipeline pipeline(two_workers(), model_.layers);
  const double before = pipeline.evaluate(batch_.inputs, batch_.labels, model_.loss).get();
  for (int step = 0; step < 5; ++step) {
    const auto loss = pipeline.forward_backward(batch_.inputs, batch_.labels, model_.loss);
    pipeline.step(optimizer_);
    if (step == 0) {
      EXPECT_EQ(loss.get(), before);
    }
  }
  EXPECT_LT(pipeline.evaluate(batch_.inputs, batch_.labels, model_.loss).get(), 0.7 * before);
}

TEST_P(Pipelines, ReturnWholeValuesFromForward) {
  const MicroBatches outputs = Pipeline(two_workers(), model_.layers).forward(batch_.inputs).get();
  ASSERT_EQ(outputs.size(), 3U);
  const std::vector<float> table = floats_of(model_.parameters[0].read());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Value::List& extras = outputs[i]["extras"].list();
    const std::span<std::int32_t> ids = batch_.inputs[i].tensor().elements<std::int32_t>();
    EXPECT_THAT(ids, testing::ElementsAreArray(extras[1].tensor().elements<std::int32_t>().data(),
                                               ids.size()));
    EXPECT_EQ(floats_of(extras[0].tensor())[0], table[ids[0] * extras[0].tensor().size(1)]);
    EXPECT_FALSE(extras[2].tensor().defined());
    EXPECT_EQ(extras[3].real(), 2.5);
  }
}

TEST_P(Pipelines, NeverApplyAStepWhoseLossIsNotFinite) {
  Pipeline pipeline(two_workers(), model_.layers);
  const auto before = weights_of(model_);
  batch_.labels[0].list()[1].tensor().elements<std::int32_t>()[0] = 1000;  // no such class
  const auto loss = pipeline.forward_backward(batch_.inputs, batch_.labels, model_.loss);
  EXPECT_TRUE(pipeline.step(optimizer_, {.clip_norm = 1}).get().skipped);
  EXPECT_TRUE(std::isnan(loss.get()));
  EXPECT_EQ(weights_of(model_), before);
}

TEST_P(Pipelines, CopyTheirInputsAndOutliveTheOptimizer) {
  Pipeline pipeline(two_workers(), model_.layers);
  const double expected = pipeline.evaluate(batch_.inputs, batch_.labels, model_.loss).get();
  const auto before = weights_of(model_);
  const auto loss = pipeline.forward_backward(batch_.inputs, batch_.labels, model_.loss);
  for (std::int32_t& id : batch_.inputs[2].tensor().elements<std::int32_t>()) id = 0;
  {
    AdamW brief(model_.parameters);
    pipeline.step(brief);
  }
  EXPECT_NE(weights_of(model_), before);  // reading waits for the update
  EXPECT_EQ(loss.get(), expected);
}

TEST_P(Pipelines, FreezeAParameterOnlyForLaterCalls) {
  std::atomic<bool> may_run = true;
  model_.layers.insert(model_.layers.begin() + 1,
                       std::make_shared<Probe>([&] { may_run.wait(false); }));
  Pipeline pipeline(two_workers(), model_.layers);
  const auto queue_step = [&] {
    pipeline.forward_backward(batch_.inputs, batch_.labels, model_.loss);
    return pipeline.step(optimizer_);
  };
  optimizer_.set_lr(0);
  const double norm = queue_step().get().grad_norm;
  may_run = false;
  const auto queued = queue_step();
  model_.parameters[4].set_trainable(false);
  may_run = true;
  may_run.notify_all();
  EXPECT_EQ(queued.get().grad_norm, norm);
  EXPECT_LT(queue_step().get().grad_norm, norm);
}

INSTANTIATE_ON_EACH_DEVICE(Pipelines);

// One tensor dwarfs the others, which is the worst case for gaps in the arena.
class Bulge final : public Layer {
 public:
  Value forward(const Value& x) const override {
    return add(x.tensor(), linear(linear(x.tensor(), up_), down_));
  }

 private:
  Parameter up_ = add_parameter("up", {256, 16}, {});
  Parameter down_ = add_parameter("down", {16, 256}, {});
};

class Fitting : public testing::Test {
 protected:
  Fitting() { initialize({layers_[0]}, DType::fp32, 0); }

  static MicroBatches inputs(const std::vector<Shape>& shapes) {
    MicroBatches values;
    for (const Shape& shape : shapes) values.push_back(Tensor::zeros(shape, DType::fp32));
    return values;
  }

  Layers layers_ = {std::make_shared<Bulge>()};
};

TEST_F(Fitting, HoldsAtTheLeastMemoryThatThePlannerAccepts) {
  std::mt19937 random(0);
  for (int round = 0; round < 20; ++round) {
    std::vector<Shape> shapes(5);
    for (Shape& shape : shapes) shape = {static_cast<std::int64_t>(500 + random() % 500), 16};
    std::size_t least = 1;
    try {
      Pipeline(Runtime({"cpu", least}), layers_).forward(inputs(shapes));
    } catch (const LayerTooLarge& error) {
      least = error.needed();
    }
    EXPECT_NO_THROW(Pipeline(Runtime({"cpu", least}), layers_).forward(inputs(shapes)).get());
  }
}

TEST_F(Fitting, HoldsForShapesThatAreLargeInDifferentDimensions) {
  Pipeline pipeline(Runtime({"cpu", kMemory}), layers_);
  const Shape many = {64, 32, 16};
  const Shape long_ones = {2, 1024, 16};
  for (const std::vector<Shape>& shapes :
       std::vector<std::vector<Shape>>{{many}, {long_ones}, {many, long_ones}}) {
    EXPECT_EQ(pipeline.forward(inputs(shapes)).get()[0].tensor().shape(), shapes[0]);
  }
  EXPECT_THROW(pipeline.forward(inputs({{64, 1024, 16}})), LayerTooLarge);
}

TEST(Visits, GoRoundTheDevicesAndReplayTheirRandomKeys) {
  struct Sighting {
    std::string device;
    bool recomputing;
    std::uint64_t bits;
  };
  std::vector<Sighting> seen;  // with one micro-batch, visits follow one another
  ToyModel model({.blocks = 1});
  for (int i = 0; i < 2; ++i) {
    model.layers.push_back(std::make_shared<Probe>([&] {
      Context& context = Context::current();
      seen.push_back({context.stream().device()->name(), context.is_recomputing(),
                      context.next_random_key().bits(0)});
    }));
  }
  std::mt19937 random(0);
  const ToyBatch batch = ToyModel::draw_batch(random, 1);
  Pipeline pipeline(Runtime({"cpu:0,1,2", kMemory}), model.layers,
                    {.run = {.plan = finest_plan(model.layers)}});
  AdamW optimizer(model.parameters);
  for (int step = 0; step < 2; ++step) {
    pipeline.forward_backward(batch.inputs, batch.labels, model.loss);
    pipeline.step(optimizer);
  }
  pipeline.synchronize();

  // A step has seven visits: F 1, F 2, F 3, FB 4, B 3, B 2, B 1. The probes are layers 2 and 3.
  ASSERT_EQ(seen.size(), 8U);
  std::string order;
  std::set<std::uint64_t> keys;
  for (const Sighting& sighting : seen) {
    order += sighting.recomputing ? 'B' : 'F';
    order += sighting.device.back();
    keys.insert(sighting.bits);
  }
  EXPECT_EQ(order, "F1F2B1B2F2F0B2B0");
  EXPECT_EQ(seen[0].bits, seen[3].bits);
  EXPECT_EQ(seen[1].bits, seen[2].bits);
  EXPECT_EQ(keys.size(), 4U);
}

TEST(Recomputation, LeavesOutTheLastProduct) {
  const ToyModel model({.blocks = 1});
  std::mt19937 random(0);
  const ToyBatch batch = ToyModel::draw_batch(random, 1);
  const LayerCost block =
      profile(list_layers(model.layers, model.loss, true), batch.inputs[0], batch.labels[0])[1];
  const double product = 2.0 * static_cast<double>(batch.inputs[0].tensor().numel()) * 24 * 36;
  EXPECT_EQ(block.forward_flops, 3 * product);  // gate, up and down
  EXPECT_EQ(block.fused_flops, 9 * product);
  EXPECT_EQ(block.backward_flops, 8 * product);
}

TEST(Pipeline, NamesEachMisuse) {
  const Runtime runtime({"cpu", kMemory});
  const ToyModel model({});
  std::mt19937 random(0);
  const ToyBatch batch = ToyModel::draw_batch(random, 2);
  Pipeline pipeline(runtime, model.layers);
  AdamW optimizer(model.parameters);
  const auto run = [&](const Value::List& inputs, const Value::List& labels) {
    return error_of([&] {
      pipeline.forward_backward(MicroBatches(inputs), MicroBatches(labels), model.loss).get();
    });
  };
  const Value& input = batch.inputs[0];
  const Value& labels = batch.labels[0];
  EXPECT_THAT(error_of([&] { pipeline.step(optimizer); }), HasSubstr("forward_backward first"));
  EXPECT_THAT(run({}, {}), HasSubstr("at least one micro-batch"));
  EXPECT_THAT(run({input, input}, {labels}), HasSubstr("2 micro-batches of inputs, but 1"));
  EXPECT_THAT(run({input, 3}, {labels, labels}), HasSubstr("micro-batch 1 differs"));
  EXPECT_THAT(run({Tensor::from<float>({1})}, {labels}), HasSubstr("ids must be an int32"));
  EXPECT_THAT(run({Tensor::zeros({1'000'000}, DType::int32)}, {labels}),
              HasSubstr("too large for the device"));
  EXPECT_THAT(run({Tensor::from<std::int32_t>({99})}, {labels}), HasSubstr("the id 99"));

  Layers late_host = model.layers;
  late_host.push_back(std::make_shared<Probe>([] {}, true));
  EXPECT_THAT(error_of([&] { Pipeline(runtime, late_host).forward(batch.inputs); }),
              HasSubstr("Only the first layers"));
  const ToyModel frozen({.frozen_layers = 100});
  EXPECT_THAT(
      error_of([&] {
        Pipeline(runtime, frozen.layers).forward_backward(batch.inputs, batch.labels, frozen.loss);
      }),
      HasSubstr("no trainable parameter"));
  EXPECT_THAT(error_of([&] { add(Tensor::from<float>({1}), Tensor::from<float>({1})); }),
              HasSubstr("inside a layer"));
}

TEST(Runtime, ReadsListsOfDevices) {
  EXPECT_EQ(workers_of(Runtime({"cpu"}))->devices().size(), 1U);
  EXPECT_EQ(workers_of(Runtime({"cpu:0,5,2"}))->devices()[1]->name(), "cpu:5");
  for (const char* bad :
       {"", "gpu", "cpu:", "cpu:0,", "cpu:,1", "cpu:-1", "cpu:1x", "auto:0", "cpu:99999999999"}) {
    EXPECT_THAT(error_of([&] { Runtime({bad}); }), HasSubstr("not a list of devices")) << bad;
  }
  EXPECT_THAT(error_of([] { Runtime({"cuda:999"}); }),
              testing::AnyOf(HasSubstr("no cuda:999"), HasSubstr("no CUDA device")));
}

}  // namespace
}  // namespace rondo::test
