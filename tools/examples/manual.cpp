// The short pieces of code in docs/, each with what it takes to compile. None of it is run.

#include <cstdio>
#include <iostream>
#include <stop_token>

#include "rondo/core/eager.h"
#include "rondo/core/module.h"
#include "rondo/kernels/custom_op.h"
#include "rondo/kernels/ops.h"
#include "rondo/models/causal_lm.h"
#include "rondo/models/nn.h"
#include "rondo/models/resnet.h"
#include "rondo/models/state_dict.h"
#include "rondo/optim/adamw.h"
#include "rondo/optim/optimizers.h"
#include "rondo/runtime/graph.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/runtime/plan.h"
#include "rondo/tools/train/c_api.h"
#include "rondo/tools/train/generator.h"
#include "rondo/tools/train/run_plan.h"
#include "rondo/tools/train/trainer.h"

namespace manual {

namespace nn = rondo::nn;
using rondo::empty;
using rondo::gradcheck;
using rondo::GradcheckResult;
using rondo::KernelTensor;
using rondo::KlDivReduction;
using rondo::run_kernel;
using rondo::Tensor;
using rondo::with_backward;
using Parameters = std::vector<rondo::Parameter>;

// library.md

void trainer() {
  const rondo::TrainResult result = rondo::train({
      .job = {.model = "Qwen/Qwen3-0.6B", .data = "chats.jsonl"},
      .out = "run",
      .on_step = [](const rondo::StepReport& step) { std::printf("%f\n", step.loss); },
  });
  const double loss = rondo::evaluate({.model = result.model, .data = "held_out.jsonl"}).loss;
}

void own_loop(const std::vector<std::vector<rondo::Row>>& steps) {
  const rondo::CausalLm model = rondo::load_causal_lm("Qwen/Qwen3-0.6B");
  const rondo::Runtime runtime;
  rondo::Pipeline pipeline(runtime, model.layers());
  rondo::AdamW optimizer(model.parameters(), {.lr = 1e-5});

  for (const std::vector<rondo::Row>& rows : steps) {
    const rondo::Batch batch = rondo::pack(rows);
    pipeline.forward_backward(batch.inputs, batch.labels, model.loss());  // a future of the loss
    pipeline.step(optimizer, {.clip_norm = 1.0});
  }
  pipeline.synchronize();
  model.save("out/model");
}

class Mlp final : public rondo::Layer {
 public:
  rondo::Value forward(const rondo::Value& x) const override {
    return rondo::add(x.tensor(), linear(swiglu(linear(x.tensor(), up_)), down_));
  }

 private:
  rondo::Parameter up_ = add_parameter("up.weight", {512, 64}, {.stddev = 0.02F});
  rondo::Parameter down_ = add_parameter("down.weight", {64, 256}, {.stddev = 0.02F});
};

void own_layers() {
  const rondo::Layers layers = {std::make_shared<Mlp>(), std::make_shared<Mlp>()};
  rondo::initialize({layers.begin(), layers.end()}, rondo::DType::fp32, /*seed=*/0);
}

// embedding.md

void embedded(const std::stop_token& token) {
  rondo::CausalLm model = rondo::load_causal_lm("Qwen/Qwen3-0.6B");
  rondo::TrainOptions options;
  options.job.rows.add_messages({{"user", "What is 2 + 2?"}, {"assistant", "That makes 4."}});
  options.job.should_stop = [&] { return token.stop_requested(); };
  options.on_step = [](const rondo::StepReport& step) { std::printf("%f\n", step.loss); };
  rondo::train(model, options, {.warning = [](std::string_view text) { /* ... */ }});
  model.save("tuned");
}

void from_c() {
  rondo_options* options;
  rondo_model* model;
  rondo_train_result result = {.size = sizeof result};
  rondo_options_create(&options);
  rondo_options_set(options, "data", "chats.jsonl");
  rondo_options_set(options, "lr", "1e-5");
  if (rondo_load("Qwen/Qwen3-0.6B", options, &model) || rondo_train(model, options, &result) ||
      rondo_save(model, "tuned", options)) {
    fprintf(stderr, "%s\n", rondo_last_error());
  }
  rondo_model_free(model);
  rondo_options_free(options);
}

// generation.md

void generating(const rondo::CausalLm& model) {
  rondo::generate(model,
                  {.prompt = "What is a rondo?",
                   .chat = true,
                   .on_text = [](std::int64_t, std::string_view piece) { std::cout << piece; }});
}

// memory.md

void planning() {
  rondo::RunPlan plan =
      rondo::plan_run({.train = {.job = {.model = "Qwen/Qwen3-8B"}}, .hardware = "2x4090"});
  if (!plan.fits) std::cout << plan.text;
}

// host_memory.md

void mapped_weights() {
  auto model =
      rondo::load_causal_lm("Qwen/Qwen3-32B", {.trainable = false, .map_weights = "/scratch"});
}

// plans.md

void own_plan() {
  rondo::Plan plan = rondo::parse_plan("F 1-3, F 4-6, FB 7, B 5-6, B 3-4, B 1-2");
  rondo::save_plan(plan, "plan.json");
  plan = rondo::load_plan("plan.json");
}

// tracing.md

void timings(const rondo::Runtime& runtime, const rondo::CausalLm& model, const rondo::Batch& batch,
             rondo::Optimizer& optimizer) {
  rondo::Pipeline pipeline(runtime, model.layers(), {.keep_timings = true});
  pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
  pipeline.step(optimizer);
  pipeline.synchronize();
  std::cout << rondo::timing_table(pipeline.take_timings());
}

// optimizers.md

void another_optimizer(const rondo::CausalLm& model, rondo::Pipeline& pipeline,
                       const rondo::Value& inputs, const rondo::Value& labels,
                       const std::shared_ptr<const rondo::Loss>& loss) {
  rondo::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = 0.9, .nesterov = true});
  pipeline.forward_backward(inputs, labels, loss);
  pipeline.step(optimizer);
}

void groups(const Parameters& matrices, const Parameters& norms, const Parameters& head) {
  rondo::AdamW optimizer({{.parameters = matrices},
                          {.parameters = norms, .weight_decay = 0.0},
                          {.parameters = head, .options = rondo::AdamWOptions{.lr = 1e-4}}},
                         {.lr = 1e-5});
  optimizer.set_lr(5e-6);  // the head's becomes 5e-5
}

// pipelines.md

void chaining(rondo::Pipeline& student, rondo::Pipeline& teacher, rondo::Pipeline& encoder,
              rondo::Pipeline& decoder, const rondo::Value& x,
              const std::shared_ptr<const rondo::Loss>& loss) {
  student.forward_backward(x, teacher.forward(x), loss);  // the teacher's outputs are the labels
  const rondo::Value y = decoder.forward(encoder.forward(x)).merged();
}

void one_loss(const rondo::Runtime& runtime, rondo::Pipeline& policy, rondo::Pipeline& reference,
              const rondo::Value& chosen, const rondo::Value& rejected,
              rondo::Optimizer& optimizer) {
  rondo::Graph graph(runtime);
  const auto score = [&](const rondo::Value& rows) {
    const rondo::Outputs own = policy.forward(graph, rows);
    const rondo::Outputs base = reference.forward(rows);
    return sub(own.merged().tensor(), base.merged().tensor());
  };
  graph.backward(mul(mean(log_sigmoid(sub(score(chosen), score(rejected)))), -1));
  policy.step(optimizer);
}

void step_function(rondo::Pipeline& pipeline) {
  pipeline.step([](std::span<const rondo::ParameterView> block) {
    for (const rondo::ParameterView& p : block) {
      for (std::size_t i = 0; i < p.weights.size(); ++i) p.weights[i] -= 0.1F * p.gradient[i];
    }
  });
}

// layers.md

void sequential(const rondo::Runtime& runtime, const Tensor& images, const Tensor& labels) {
  namespace nn = rondo::nn;

  const nn::Sequential net(nn::Conv2d(1, 8, 3, {.padding = 1}), nn::BatchNorm2d(8), nn::ReLU(),
                           nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(8, 10));
  rondo::initialize(net.children(), rondo::DType::fp32, /*seed=*/0);

  rondo::Pipeline pipeline(runtime, net.layers(), {.run = {.micro_batches = 1}});
  rondo::Adam optimizer(net.parameters());
  pipeline.forward_backward(images, labels, std::make_shared<nn::CrossEntropyLoss>());
  pipeline.step(optimizer);
}

void inference(const nn::Sequential& net, const Tensor& images) {
  const rondo::Eager eager(net.children(), {.training = false, .gradients = false});
  const rondo::Tensor logits = net(images);
}

class Residual final : public rondo::Layer {
 public:
  rondo::Value forward(const rondo::Value& x) const override {
    return x.tensor() + fc_(gelu(norm_(x.tensor())));
  }

 private:
  const nn::LayerNorm& norm_ = add_module("norm", nn::LayerNorm(64));
  const nn::Linear& fc_ = add_module("fc", nn::Linear(64, 64));
};

class MseLoss final : public rondo::MeanLoss {
  rondo::Tensor sum_terms(const rondo::Value& y, const rondo::Value& labels) const override {
    return mse_loss(y.tensor(), labels.tensor(), {.reduction = rondo::Reduction::sum});
  }
  rondo::Tensor count_terms(const rondo::Value& labels) const override {
    return rondo::full({}, rondo::DType::fp32, labels.tensor().numel());
  }
};

void state_dicts(nn::Sequential& net) {
  rondo::save_safetensors(rondo::state_dict(net), "net.safetensors");  // fp32 master weights
  rondo::load_state_dict(net, "net.safetensors");                      // after initialize
}

void resnet(const rondo::Runtime& runtime) {
  const rondo::ResNet model = rondo::load_resnet("timm/resnet18.a1_in1k", {.num_classes = 10});
  rondo::Pipeline pipeline(runtime, model.layers(), {.run = {.micro_batches = 1}});
  // ...
  model.save("out/model");
}

// ops.md

void eager_ops(const std::shared_ptr<rondo::Layer>& layer, const std::vector<float>& values,
               const Tensor& targets) {
  rondo::Eager eager({layer});  // the modules whose `forward` you will call, if any
  const rondo::Tensor x = eager.variable(rondo::Tensor::from(values, {4, 16}));
  eager.backward(mse_loss(layer->forward(x).tensor(), targets));
  const rondo::Tensor dx = eager.gradient(x);
  const rondo::Tensor dweight = eager.gradient(layer->parameters()[0]);
}

void losses(const Tensor& logits, const Tensor& targets, const Tensor& student,
            const Tensor& teacher, std::int32_t pad) {
  cross_entropy(logits, targets, {.ignore_index = pad, .label_smoothing = 0.1});
  kl_div(log_softmax(student, -1), softmax(teacher, -1), {.reduction = KlDivReduction::batchmean});
}

void on_cpu(std::span<const KernelTensor> tensors);                 // does the work
void on_cuda(std::span<const KernelTensor> tensors, void* stream);  // launches on a cudaStream_t

Tensor squared_relu(const Tensor& x) {
  const Tensor y = empty(x.shape(), x.dtype());
  run_kernel("squared_relu", {x, y}, {.cpu = on_cpu, .cuda = on_cuda});
  return with_backward("squared_relu", {x}, y,
                       [x](const Tensor& dy) { return std::vector{2 * relu(x) * dy}; });
}

void checking() {
  const GradcheckResult check =
      gradcheck([](const std::vector<Tensor>& in) { return squared_relu(in[0]); },
                {Tensor::from(std::vector{-1.0F, 0.5F, 2.0F})}, {.device = "cuda:0"});
  if (!check) std::puts(check.message.c_str());  // the worst derivative, and its two values
}

}  // namespace manual
