// The ways to run a pipeline, and to join several.

#include <cmath>
#include <thread>

#include "rondo/tests/runtime/dense_net.h"
#include "rondo/tests/runtime/toy_model.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

constexpr std::int64_t kRows = 11;

double squared_error(const Doubles& a, const Doubles& b) {
  double total = 0;
  for (std::size_t i = 0; i < a.size(); ++i) total += (a[i] - b[i]) * (a[i] - b[i]);
  return total;
}

// Central differences, in double.
Doubles slopes(const Parameter& parameter, const std::function<double()>& loss) {
  const Tensor values = parameter.read();
  Doubles result;
  for (float& value : values.elements<float>()) {
    const float middle = value;
    const auto loss_at = [&](float shifted) {
      value = shifted;
      parameter.write(values);
      return loss();
    };
    const float above = middle + 1e-3F;
    const float below = middle - 1e-3F;
    const double rise = loss_at(above) - loss_at(below);
    result.push_back(rise / (double{above} - below));
    loss_at(middle);
  }
  return result;
}

void expect_slopes(const Net& net, const std::function<double()>& loss) {
  for (const auto& layer : net.dense)
    EXPECT_THAT(doubles_of(layer->weight.gradient()), near(slopes(layer->weight, loss), 1e-4));
}

class Calls : public OnEachDevice {
 protected:
  static Tensor numbers(double phase) {
    std::vector<float> values(kRows * kWidth);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(phase + 1.7 * i);
    return Tensor::from(values, {kRows, kWidth});
  }
  const Runtime& runtime() {
    if (!runtime_) runtime_.emplace(RuntimeOptions{GetParam() + ":0,0,0", kMemory});
    return *runtime_;
  }
  std::vector<std::string> graph_devices() const { return {"host", GetParam() + ":0"}; }

  std::optional<Runtime> runtime_;
  Tensor x_ = numbers(0);
  Tensor y_ = numbers(1);
  Net net_{3, 1};
  Net other_{2, 2};
  std::shared_ptr<const Loss> loss_ = std::make_shared<SquaredError>();
};

TEST_P(Calls, SplitWholeValuesAndMergeTheOutputs) {
  Pipeline pipeline(runtime(), net_.layers, {.run = {.micro_batches = 2}});
  const Doubles expected = net_.apply(doubles_of(x_));
  EXPECT_EQ(pipeline.forward(x_).get().size(), 2U);
  const Outputs outputs = pipeline.forward(x_, {.micro_batches = 4});
  EXPECT_EQ(outputs.get()[3].tensor().shape(), (Shape{2, kWidth}));
  EXPECT_THAT(doubles_of(outputs.merged().tensor()), near(expected));

  const Tensor there = pipeline.forward(x_, {.output_device = GetParam() + ":0"}).merged().tensor();
  EXPECT_FALSE(there.on_host());
  EXPECT_THAT(doubles_of(there), near(expected));

  Doubles twice = expected;
  for (double& value : twice) value *= 2;
  const RunOptions rules{.split_inputs = Splitter::replicate(), .merge_outputs = Merger::sum()};
  EXPECT_THAT(doubles_of(pipeline.forward(x_, rules).merged().tensor()), near(twice));
}

TEST_P(Calls, ReturnTheOutputsOfForwardBackward) {
  const auto loss = [&] { return squared_error(net_.apply(doubles_of(x_)), doubles_of(y_)); };
  for (const char* plan : {"FB 0-3", "F 0-2, FB 3, B 0-2"}) {
    Pipeline pipeline(runtime(), net_.layers, {.run = {.plan = parse_plan(plan)}});
    const LossAndOutputs results = pipeline.forward_backward_with_outputs(x_, y_, loss_);
    EXPECT_EQ(to_string(pipeline.plan()), plan);
    EXPECT_NEAR(results.loss.get(), loss(), 1e-4);
    EXPECT_THAT(doubles_of(results.outputs.merged().tensor()), near(net_.apply(doubles_of(x_))));
    expect_slopes(net_, loss);
  }
}

TEST_P(Calls, AddUpGradientsOverCallsAndPipelinesUntilAStep) {
  Pipeline pipeline(runtime(), net_.layers);
  Pipeline tail(runtime(), {net_.layers[2]});
  pipeline.forward_backward(y_, y_, loss_);
  pipeline.discard_gradients();
  pipeline.forward_backward(x_, y_, loss_);
  tail.forward_backward(x_, x_, loss_);
  pipeline.forward_backward(y_, x_, loss_, {.round_size = 3});
  const Doubles x = doubles_of(x_);
  const Doubles y = doubles_of(y_);
  expect_slopes(net_, [&] {
    return squared_error(net_.apply(x), y) + squared_error(net_.dense[2]->apply(x), x) +
           squared_error(net_.apply(y), x);
  });
  pipeline.step(descend);
  EXPECT_THAT(error_of([&] { tail.step(descend); }), HasSubstr("needs gradients"));
}

TEST_P(Calls, FeedOnePipelineFromAnother) {
  Pipeline teacher(runtime(), other_.layers);
  Pipeline student(runtime(), net_.layers);
  const Doubles taught = other_.apply(doubles_of(x_));
  const Outputs outputs = teacher.forward(x_, {.micro_batches = 3});
  for (int time = 0; time < 2; ++time)  // while its call runs, and after it has ended
    EXPECT_THAT(doubles_of(student.forward(outputs).merged().tensor()), near(net_.apply(taught)));
  student.forward_backward(x_, teacher.forward(x_), loss_);
  expect_slopes(net_, [&] { return squared_error(net_.apply(doubles_of(x_)), taught); });
}

// A preference loss: one model twice, a reference, and ordinary ops.
TEST_P(Calls, JoinSeveralForwardCallsInOneLoss) {
  const auto expected = [&] {
    const auto margin = [&](const Tensor& x) {
      return squared_error(net_.apply(doubles_of(x)), other_.apply(doubles_of(x)));
    };
    return -std::log1p(std::exp(0.1 * (margin(y_) - margin(x_))));
  };
  for (const std::string& device : graph_devices()) {
    Pipeline policy(runtime(), net_.layers);
    Pipeline reference(runtime(), other_.layers);
    Graph graph(runtime(), {device});
    const auto margin = [&](const Tensor& x) {
      const Outputs own = policy.forward(graph, x);
      return loss_->forward(own.merged(), reference.forward(x).merged());
    };
    const Tensor loss = log_sigmoid(mul(sub(margin(x_), margin(y_)), 0.1));
    graph.backward(loss);
    EXPECT_NEAR(doubles_of(loss)[0], expected(), 1e-5);
    expect_slopes(net_, expected);
    EXPECT_THAT(error_of([&] { reference.step(descend); }), HasSubstr("needs gradients"));
  }
}

TEST_P(Calls, PassGradientsBackThroughOpsAndOtherPipelines) {
  const Doubles y = doubles_of(y_);
  const auto expected = [&](Doubles x) {
    for (double& value : x) value *= 0.5;
    const Doubles middle = other_.apply(x);
    return squared_error(net_.apply(middle), y) + squared_error(middle, y);
  };
  for (const std::string& device : graph_devices()) {
    Pipeline first(runtime(), other_.layers);
    Pipeline second(runtime(), net_.layers);
    Graph graph(runtime(), {device});
    const Tensor x = graph.variable(x_);
    const Tensor labels = graph.constant(y_);
    const Outputs middle = first.forward(graph, mul(x, 0.5), {.micro_batches = 3});
    const Outputs last = second.forward(graph, middle);
    graph.backward(
        add(loss_->forward(last.merged(), labels), loss_->forward(middle.merged(), labels)));

    expect_slopes(net_, [&] { return expected(doubles_of(x_)); });
    expect_slopes(other_, [&] { return expected(doubles_of(x_)); });
    Doubles above = doubles_of(x_);
    Doubles below = above;
    above[17] += 1e-4;
    below[17] -= 1e-4;
    EXPECT_NEAR(doubles_of(graph.gradient(x))[17], (expected(above) - expected(below)) / 2e-4,
                1e-4);
  }
}

TEST_P(Calls, GiveTheSameBitsAsOnePipelineWhenAModelIsCutInTwo) {
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    for (const DType dtype : {DType::bf16, DType::fp16}) {
      const ToyOptions options{.dtype = dtype, .buffers = true};
      const ToyModel whole(options);
      const ToyModel cut(options);
      const auto scaler = [&] { return LossScaler({.enabled = dtype == DType::fp16}); };
      Pipeline one(runtime(), whole.layers, {.update = update, .loss_scaler = scaler()});
      const PipelineOptions shared{.update = update, .loss_scaler = scaler()};
      Pipeline front(runtime(), {cut.layers.begin(), cut.layers.begin() + 3}, shared);
      Pipeline back(runtime(), {cut.layers.begin() + 3, cut.layers.end()}, shared);
      std::mt19937 random(0);
      for (int step = 0; step < 3; ++step) {
        const ToyBatch batch = ToyModel::draw_batch(random, 2);
        one.forward_backward(batch.inputs, batch.labels, whole.loss);
        const auto expected = one.step(descend, {.clip_norm = 1});
        Graph graph(runtime());
        back.forward_backward(front.forward(graph, batch.inputs), batch.labels, cut.loss);
        graph.backward();
        const auto actual = front.step(descend, {.clip_norm = 1, .with = {&back}});
        EXPECT_EQ(actual.get().loss_scale, expected.get().loss_scale);
        EXPECT_EQ(actual.get().grad_norm, expected.get().grad_norm);
      }
      EXPECT_EQ(weights_of(cut), weights_of(whole));
      EXPECT_NE(weights_of(cut), weights_of(ToyModel(options)));
    }
  }
}

TEST_P(Calls, ScaleAGraphsGradientsForFp16) {
  const Net half(2, 3, DType::fp16);
  const Net full(2, 3);
  const auto gradient_of = [&](const Net& net, DType dtype) {
    Pipeline pipeline(runtime(), net.layers);
    Graph graph(runtime());
    const Value output = pipeline.forward(graph, x_.to(dtype)).merged();
    graph.backward(mul(loss_->forward(output, y_.to(dtype)), 1e-8));  // below fp16's least number
    return doubles_of(net.dense[0]->weight.gradient());
  };
  const Doubles expected = gradient_of(full, DType::fp32);
  const Doubles zeros(expected.size());
  EXPECT_LT(squared_error(gradient_of(half, DType::fp16), expected),
            1e-4 * squared_error(expected, zeros));
}

TEST_P(Calls, ShowTheStepFunctionClippedGradientsOnAnotherThread) {
  Pipeline pipeline(runtime(), net_.layers);
  pipeline.forward_backward(x_, y_, loss_);
  const Doubles before = doubles_of(net_.dense[1]->weight.read());
  const Doubles gradient = doubles_of(net_.dense[1]->weight.gradient());
  std::vector<Parameter> seen;
  const auto step = pipeline.step(
      [&, caller = std::this_thread::get_id()](std::span<const ParameterView> block) {
        EXPECT_NE(std::this_thread::get_id(), caller);
        EXPECT_THAT(error_of([&] { block[0].parameter.read(); }), HasSubstr("step function"));
        seen.push_back(block[0].parameter);
        descend(block);
      },
      {.clip_norm = 2});
  Doubles expected = before;
  for (std::size_t i = 0; i < expected.size(); ++i)
    expected[i] -= gradient[i] * 2 / step.get().grad_norm / 64;
  EXPECT_THAT(doubles_of(net_.dense[1]->weight.read()), near(expected, 1e-7));
  EXPECT_TRUE(seen ==
              (std::vector{net_.dense[0]->weight, net_.dense[1]->weight, net_.dense[2]->weight}));
}

TEST_P(Calls, SeeAllButTheLastUpdateInAsyncAlsoOfWeightsThatHaveStoppedTraining) {
  Pipeline pipeline(runtime(), net_.layers, {UpdateMode::async});
  const auto newest = [&] { return pipeline.evaluate(x_, y_, loss_).get(); };
  Doubles expected = {newest()};
  for (int step = 0; step < 4; ++step) {
    expected.push_back(newest());
    EXPECT_EQ(pipeline.forward_backward(x_, y_, loss_).get(), expected[step]);
    pipeline.step(descend, {.clip_norm = 1});
    pipeline.synchronize();
    net_.dense[1]->weight.set_trainable(false);
  }
  EXPECT_THAT(error_of([&] { net_.dense[0]->weight.gradient(); }), HasSubstr("before the step"));

  net_.dense[0]->weight.write(Tensor::zeros({kWidth, kWidth}, DType::fp32));
  EXPECT_NEAR(pipeline.forward_backward(x_, y_, loss_).get(),
              squared_error(doubles_of(y_), Doubles(kRows * kWidth)), 1e-5);
}

INSTANTIATE_ON_EACH_DEVICE(Calls);

TEST(Graph, NamesEachMisuse) {
  const Runtime runtime({"cpu", kMemory});
  const Net net(2, 1);
  Pipeline pipeline(runtime, net.layers);
  const Tensor x = Tensor::zeros({3, kWidth}, DType::fp32);
  EXPECT_THAT(error_of([&] { Graph(runtime, {"cpu:0,1"}); }), HasSubstr("not one device"));
  EXPECT_THAT(error_of([&] { Pipeline(runtime, {std::make_shared<Dense>()}).forward(x); }),
              HasSubstr("weight of layer 0"));
  EXPECT_THAT(error_of([&] {
                pipeline.evaluate(x, Tensor::zeros({2, kWidth}, DType::fp32),
                                  std::make_shared<SquaredError>());
              }),
              HasSubstr("as many rows"));
  Graph graph(runtime);
  EXPECT_THAT(error_of([&] { graph.backward(x); }), HasSubstr("one fp32 number"));
  EXPECT_THAT(error_of([&] { graph.backward(sum(pipeline.forward(x).merged().tensor())); }),
              HasSubstr("Give the graph to"));
  EXPECT_THAT(error_of([&] { pipeline.forward(graph, x, {.output_device = "cpu:0"}); }),
              HasSubstr("Make the Graph with"));
  EXPECT_THAT(error_of([&] { sum(net.dense[0]->weight); }), HasSubstr("outside a layer"));

  const Tensor loss = sum(pipeline.forward(graph, x).merged().tensor());
  pipeline.forward_backward(x, x, std::make_shared<SquaredError>());
  pipeline.step(descend);
  EXPECT_THAT(error_of([&] { graph.backward(loss); }), HasSubstr("have changed since"));
  EXPECT_NO_THROW(pipeline.synchronize());

  const Tensor orphan = sum(Pipeline(runtime, net.layers).forward(graph, x).merged().tensor());
  EXPECT_THAT(error_of([&] { graph.backward(orphan); }), HasSubstr("no longer exists"));

  Pipeline scaled(runtime, net.layers, {.loss_scaler = LossScaler()});
  scaled.forward(graph, x);
  EXPECT_THAT(error_of([&] {
                Pipeline(runtime, net.layers, {.loss_scaler = LossScaler()}).forward(graph, x);
              }),
              HasSubstr("share one loss scaler"));
}

}  // namespace
}  // namespace rondo::test
