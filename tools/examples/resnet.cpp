// A ResNet from layers. It learns to tell which way the stripes in a noisy image run.
//
// usage: example_resnet [DEVICES]

#include <cstdio>
#include <random>

#include "rondo/core/eager.h"
#include "rondo/models/nn.h"
#include "rondo/optim/optimizers.h"
#include "rondo/runtime/pipeline.h"

namespace {

namespace nn = rondo::nn;

class Block final : public rondo::Layer {
 public:
  Block(int in, int out, int stride)
      : main_(add_module(
            "main",
            nn::Sequential(nn::Conv2d(in, out, 3, {.stride = stride, .padding = 1, .bias = false}),
                           nn::BatchNorm2d(out), nn::ReLU(),
                           nn::Conv2d(out, out, 3, {.padding = 1, .bias = false}),
                           nn::BatchNorm2d(out)))),
        shortcut_(add_module("shortcut", nn::Conv2d(in, out, 1, {.stride = stride}))) {}

  rondo::Value forward(const rondo::Value& input) const override {
    const rondo::Tensor& x = input.tensor();
    return relu(main_(x) + shortcut_(x));
  }

 private:
  const nn::Sequential& main_;
  const nn::Conv2d& shortcut_;
};

struct Batch {
  rondo::Tensor images;  // [count, height, width, channels]
  rondo::Tensor labels;
};

Batch draw_stripes(std::mt19937& random, int count) {
  constexpr int kSide = 12;
  constexpr int kDirections[][2] = {{0, 1}, {1, 0}, {1, 1}, {1, 3}};
  std::normal_distribution<float> noise;
  std::vector<float> pixels;
  std::vector<std::int32_t> labels(count);
  for (std::int32_t& label : labels) {
    label = static_cast<std::int32_t>(random() % 4);
    const auto [down, across] = kDirections[label];
    const auto phase = random() % 4;
    for (int i = 0; i < kSide * kSide; ++i) {
      const bool is_light = (i / kSide * down + i % kSide * across + phase) % 4 < 2;
      pixels.push_back((is_light ? 0.5F : -0.5F) + noise(random));
    }
  }
  return {rondo::Tensor::from(pixels, {count, kSide, kSide, 1}), rondo::Tensor::from(labels)};
}

}  // namespace

int main(int argc, char** argv) try {
  const nn::Sequential net(nn::Conv2d(1, 8, 3, {.padding = 1}), Block(8, 16, 2), Block(16, 32, 2),
                           nn::AdaptiveAvgPool2d(1), nn::Flatten(), nn::Linear(32, 4));
  rondo::initialize(net.children(), rondo::DType::fp32, /*seed=*/0);

  const rondo::Runtime runtime({.devices = argc > 1 ? argv[1] : "auto"});
  rondo::Pipeline pipeline(runtime, net.layers(), {.run = {.micro_batches = 2}});
  rondo::Adam optimizer(net.parameters(), {.lr = 0.005});
  const auto loss = std::make_shared<nn::CrossEntropyLoss>();

  std::mt19937 random(0);
  for (int step = 0; step < 100; ++step) {
    const Batch batch = draw_stripes(random, 64);
    pipeline.forward_backward(batch.images, batch.labels, loss);
    pipeline.step(optimizer);
  }

  const Batch test = draw_stripes(random, 500);
  const rondo::Tensor logits = pipeline.forward(test.images).merged().tensor();
  pipeline.synchronize();
  const rondo::Eager eager;
  const rondo::Tensor is_right = to_dtype(argmax(logits, 1) == test.labels, rondo::DType::fp32);
  const float accuracy = mean(is_right).elements<float>()[0];
  std::printf("accuracy %.1f%%\n", 100 * accuracy);
  return accuracy > 0.95 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
