#include "rondo/runtime/snapshot.h"

#include <gtest/gtest.h>

#include "rondo/tests/runtime/toy_model.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

constexpr int kSavedStep = 3;
constexpr int kLastStep = 6;

// A model with dropout and buffers, which no trainer's has both of.
struct Training {
  Training(DType dtype, UpdateMode update, const char* devices)
      : model({.dtype = dtype,
               .tied_head = true,
               .frozen_gates = true,
               .dropout = true,
               .buffers = true}),
        pipeline(Runtime({.devices = devices}), model.layers, {.update = update}) {
    for (const Parameter& parameter : model.parameters)
      state.parameters.push_back({std::to_string(state.parameters.size()), parameter});
    for (const Buffer& buffer : model.buffers)
      state.buffers.push_back({"buffer " + std::to_string(state.buffers.size()), buffer});
  }

  void queue_steps(int first, int last) {
    for (int step = first; step <= last; ++step) {
      std::mt19937 random(step);
      const ToyBatch batch = ToyModel::draw_batch(random, 3);
      pipeline.forward_backward(batch.inputs, batch.labels, model.loss);
      pipeline.step(optimizer);
    }
  }

  std::vector<std::vector<float>> last_weights() {
    pipeline.synchronize();
    return weights_of(model);
  }

  ToyModel model;
  Pipeline pipeline;
  AnyOptimizer optimizer{{{model.parameters, AdamWOptions{.lr = 1e-2}}}, 1e-2};
  TrainingState state{pipeline, {}, {}, optimizer.engine()};
};

TEST(Snapshots, AreWrittenBesideLaterStepsAndChangeNoBit) {
  for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16}) {
    for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
      Training unbroken(dtype, update, "cpu");
      unbroken.queue_steps(1, kLastStep);
      const auto expected = unbroken.last_weights();

      const TempDir folder;
      Training saving(dtype, update, "cpu:0,1");
      saving.queue_steps(1, kSavedStep);
      Snapshot snapshot(saving.state);
      std::future<Json> record =
          std::async(std::launch::async, [&] { return snapshot.write(folder.path()); });
      saving.queue_steps(kSavedStep + 1, kLastStep);
      EXPECT_EQ(saving.last_weights(), expected);

      Training resumed(dtype, update, "cpu:0,1,2");
      restore(resumed.state, folder.path(), record.get());
      resumed.queue_steps(kSavedStep + 1, kLastStep);
      EXPECT_EQ(resumed.last_weights(), expected) << to_string(dtype);
    }
  }
}

}  // namespace
}  // namespace rondo::test
