#include "rondo/runtime/plan.h"

#include <gtest/gtest.h>

#include <random>
#include <utility>

namespace rondo {
namespace {

constexpr std::size_t kMebibyte = 1 << 20;

std::vector<LayerCost> equal_layers(int count) {
  return std::vector<LayerCost>(count, {.weight_bytes = 100 * kMebibyte,
                                        .gradient_bytes = 200 * kMebibyte,
                                        .forward_bytes = 20 * kMebibyte,
                                        .kept_bytes = 50 * kMebibyte,
                                        .backward_bytes = 80 * kMebibyte,
                                        .forward_flops = 1,
                                        .backward_flops = 3,
                                        .fused_flops = 3});
}

TEST(Plan, SimulatesTheRoundRobin) {
  const std::vector<LayerCost> layers = equal_layers(4);
  const PlanRequest request{.layers = layers, .devices = 2, .micro_batches = 3};
  const Plan plan = {{StageKind::forward, 0, 3},
                     {StageKind::fused, 3, 4},
                     {StageKind::backward, 2, 3},
                     {StageKind::backward, 1, 2},
                     {StageKind::backward, 0, 1}};
  // Every stage takes 3 a micro-batch. Device 0 runs 0 to 9, 9 to 18 and 18 to 27.
  EXPECT_EQ(simulate(request, plan), 27);
  EXPECT_EQ(to_string(plan), "F 0-2, FB 3, B 2, B 1, B 0");
}

TEST(Plan, RecomputesNothingOnOneDeviceThatHoldsAll) {
  const std::vector<LayerCost> layers = equal_layers(8);
  EXPECT_EQ(to_string(make_plan({.layers = layers,
                                 .host_layers = 1,
                                 .micro_batches = 8,
                                 .device_memory = 4096 * kMebibyte})),
            "FB 1-7");
}

TEST(Plan, KeepsForwardStagesShortOnOneDeviceSoThatTheyFollowTheUpdate) {
  const std::vector<LayerCost> layers = equal_layers(12);
  const Plan plan =
      make_plan({.layers = layers, .micro_batches = 8, .device_memory = 1950 * kMebibyte});
  EXPECT_EQ(to_string(plan), "F 0-2, F 3-5, F 6, FB 7-11, B 5-6, B 3-4, B 1-2, B 0");
}

TEST(Plan, CutsForwardAndBackwardDifferentlyToKeepDevicesBusy) {
  const std::vector<LayerCost> layers = equal_layers(34);
  const PlanRequest request{
      .layers = layers, .devices = 4, .micro_batches = 16, .device_memory = 24576 * kMebibyte};
  const Plan plan = make_plan(request);
  EXPECT_GE(plan.front().end - plan.front().begin, 2 * (plan.back().end - plan.back().begin));
  // Within 5% of a perfect share of one forward, recomputation and backward for every layer.
  EXPECT_LE(simulate(request, plan), 1.05 * 34 * 4 * 16 / 4);
}

TEST(Plan, CoversEveryLayerOnceAndFitsWheneverOneLayerDoes) {
  std::mt19937 random(0);
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  for (int round = 0; round < 300; ++round) {
    std::vector<LayerCost> layers = equal_layers(2 + below(30));
    for (LayerCost& layer : layers) {
      layer.weight_bytes = below(300) * kMebibyte;
      layer.input_bytes = layer.output_bytes = below(10) * kMebibyte;
      layer.forward_flops = 1e9 * below(10);
      layer.fused_flops = layer.backward_flops = 3 * layer.forward_flops;
    }
    const int count = static_cast<int>(layers.size());
    PlanRequest request{layers, below(2), below(count + 1), 1 + below(8), 1 + below(20), 1};
    std::size_t least = 0;
    try {
      make_plan(request);
    } catch (const LayerTooLarge& error) {
      least = error.needed();
    }
    request.device_memory = least - 1;
    EXPECT_THROW(make_plan(request), LayerTooLarge);
    request.device_memory = least * (1 + below(6));

    int forward = 0;
    int backward = count;
    for (const Stage& stage : make_plan(request)) {
      EXPECT_LE(stage.device_bytes, request.device_memory);
      EXPECT_EQ(stage.on_host, stage.begin < request.host_layers);
      if (stage.kind != StageKind::backward) {
        EXPECT_EQ(stage.begin, std::exchange(forward, stage.end));
      }
      if (stage.kind != StageKind::forward) {
        EXPECT_EQ(forward, count);
        EXPECT_EQ(stage.end, std::exchange(backward, std::max(stage.begin, request.first_trained)));
      }
    }
    EXPECT_EQ(forward, count);
    EXPECT_EQ(backward, request.first_trained);
  }
}

}  // namespace
}  // namespace rondo
