// A small transformer, written in ordinary ops and one of its own. It learns to repeat the first
// half of a random sequence, which takes attention.
//
// usage: example_transformer [DEVICES]

#include <cmath>
#include <cstdio>
#include <random>

#include "rondo/optim/adamw.h"
#include "rondo/runtime/pipeline.h"
#include "squared_relu.h"

namespace {

using rondo::Parameter;
using rondo::Tensor;
using rondo::Value;

constexpr std::int64_t kVocabulary = 16, kLength = 12, kWidth = 32, kHeads = 2;
constexpr rondo::Initializer kSmall{.stddev = 0.1F};
constexpr rondo::Initializer kOnes{.mean = 1};

class Embedding final : public rondo::Layer {
 public:
  Value forward(const Value& ids) const override {
    return embedding(tokens_, ids.tensor()) + positions_;
  }

 private:
  Parameter tokens_ = add_parameter("tokens", {kVocabulary, kWidth}, kSmall);
  Parameter positions_ = add_parameter("positions", {kLength, kWidth}, kSmall);
};

class Block final : public rondo::Layer {
 public:
  Value forward(const Value& input) const override {
    const Tensor x = input.tensor() + attend(rms_norm(input.tensor(), attention_norm_, 1e-6F));
    return x + linear(squared_relu(linear(rms_norm(x, mlp_norm_, 1e-6F), up_)), down_);
  }

 private:
  Tensor attend(const Tensor& x) const {
    constexpr std::int64_t kHeadSize = kWidth / kHeads;
    const Tensor heads = reshape(linear(x, qkv_), {-1, kLength, 3 * kHeads, kHeadSize});
    const std::vector<Tensor> qkv =
        chunk(transpose(heads, 1, 2), 3, 1);  // [batch, head, token, size]
    const Tensor scores = matmul(qkv[0], transpose(qkv[1], -1, -2)) / std::sqrt(kHeadSize);
    const Tensor place = rondo::arange(kLength);
    const Tensor weights = softmax(masked_fill(scores, place > unsqueeze(place, 1), -INFINITY), -1);
    return linear(flatten(transpose(matmul(weights, qkv[2]), 1, 2), 2), out_);
  }

  Parameter attention_norm_ = add_parameter("attention_norm.weight", {kWidth}, kOnes);
  Parameter qkv_ = add_parameter("qkv.weight", {3 * kWidth, kWidth}, kSmall);
  Parameter out_ = add_parameter("out.weight", {kWidth, kWidth}, kSmall);
  Parameter mlp_norm_ = add_parameter("mlp_norm.weight", {kWidth}, kOnes);
  Parameter up_ = add_parameter("up.weight", {2 * kWidth, kWidth}, kSmall);
  Parameter down_ = add_parameter("down.weight", {kWidth, 2 * kWidth}, kSmall);
};

class NextTokenLoss final : public rondo::Loss {
 public:
  Tensor forward(const Value& x, const Value& ids) const override {
    const Tensor logits = linear(slice(x.tensor(), 1, kLength / 2 - 1, -1), head_);
    const Tensor second_half = slice(ids.tensor(), 1, kLength / 2);
    return cross_entropy(flatten(logits, 0, 1), flatten(second_half)) /
           rondo::this_pass::micro_batches();
  }

 private:
  Parameter head_ = add_parameter("head.weight", {kVocabulary, kWidth}, kSmall);
};

Tensor draw_rows(std::mt19937& random, std::int64_t rows) {
  std::vector<std::int32_t> ids(rows * kLength);
  for (std::size_t i = 0; i < ids.size(); ++i)
    ids[i] = i % kLength < kLength / 2 ? random() % kVocabulary : ids[i - kLength / 2];
  return Tensor::from(ids, {rows, kLength});
}

}  // namespace

int main(int argc, char** argv) try {
  const rondo::GradcheckResult check =
      rondo::gradcheck([](const std::vector<Tensor>& inputs) { return squared_relu(inputs[0]); },
                       {Tensor::from(std::vector{-1.0F, 0.5F, 2.0F})});
  if (!check) throw std::runtime_error(check.message);

  const rondo::Layers layers{std::make_shared<Embedding>(), std::make_shared<Block>(),
                             std::make_shared<Block>()};
  const auto loss = std::make_shared<NextTokenLoss>();
  rondo::Modules modules(layers.begin(), layers.end());
  modules.push_back(loss);
  rondo::initialize(modules, rondo::DType::fp32, /*seed=*/0);
  std::vector<Parameter> parameters;
  for (const auto& module : modules) {
    for (const Parameter& parameter : module->parameters()) parameters.push_back(parameter);
  }

  const rondo::Runtime runtime({.devices = argc > 1 ? argv[1] : "auto"});
  rondo::Pipeline pipeline(runtime, layers, {.run = {.micro_batches = 2}});
  rondo::AdamW optimizer(parameters, {.lr = 0.01});
  std::mt19937 random(0);
  std::vector<double> losses;
  for (int step = 0; step < 80; ++step) {
    const Tensor ids = draw_rows(random, 16);
    const auto result = pipeline.forward_backward(ids, ids, loss);
    pipeline.step(optimizer, {.clip_norm = 1});
    losses.push_back(result.get());
  }
  pipeline.synchronize();
  std::printf("loss %.4f -> %.4f\n", losses.front(), losses.back());
  return losses.back() < losses.front() / 10 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
