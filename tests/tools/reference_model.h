// A model folder with PyTorch's values for it, and the ways to compare with them.

#pragma once

#include <fmt/core.h>

#include <cmath>

#include "rondo/core/safetensors.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/models/causal_lm.h"
#include "rondo/models/stored_weights.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tools/data/dataset.h"
#include "rondo/tools/data/read_dataset.h"
#include "rondo/tools/train/trainer.h"

namespace rondo::test {

constexpr double kFp32Tolerance = 1e-4;
constexpr double kDriftFactor = 3;

// A relative L2 distance, over one tensor or several.
class Distance {
 public:
  Distance& add(const Tensor& actual, const Tensor& expected) {
    EXPECT_EQ(actual.shape(), expected.shape());
    const std::vector<float> found = floats_of(actual);
    const std::vector<float> wanted = floats_of(expected);
    for (std::size_t i = 0; i < std::min(found.size(), wanted.size()); ++i) {
      error_ += std::pow(double{found[i]} - wanted[i], 2);
      size_ += std::pow(wanted[i], 2);
    }
    return *this;
  }
  double value() const { return error_ == 0 ? 0 : std::sqrt(error_ / size_); }

 private:
  double error_ = 0;
  double size_ = 0;
};

// What PyTorch's own bf16 moves a figure by.
inline double bf16_drift(const Json& expected, const char* figure) {
  const auto in = [&](const char* kind) { return expected["drift"][kind][figure].get<double>(); };
  return std::max(in("bf16_autocast"), in("bf16_weights"));
}

struct Tolerances {
  double first_eval, loss, norm, last_eval;
};

constexpr Tolerances kFp32Tolerances = {1e-5, kFp32Tolerance, kFp32Tolerance, kFp32Tolerance};

// Only the fixtures record PyTorch's own fp16 drift. The worst of their runs serves every model.
inline Tolerances fp16_tolerances() {
  const auto of = [](const char* figure) {
    double worst = 0;
    for (const auto& model : std::filesystem::directory_iterator(fixtures_dir() / "models")) {
      const Json drift = read_json_object(model.path() / "expected.json")["drift"];
      for (const char* kind : {"fp16_weights", "fp16_weights_async"})
        worst = std::max(worst, drift.at(kind).at(figure).get<double>());
    }
    return kDriftFactor * worst;
  };
  return {of("eval_loss_abs"), of("loss_max_abs"), of("grad_norm_max_rel"),
          of("final_eval_loss_abs")};
}

using ModelOnDevice = std::tuple<std::string, std::string>;  // a model and a kind of device

inline std::string name_of(const testing::TestParamInfo<ModelOnDevice>& entry) {
  return std::get<0>(entry.param) + '_' + std::get<1>(entry.param);
}

class ReferenceModel : public testing::TestWithParam<ModelOnDevice> {
 protected:
  void SetUp() override {
    const std::string& name = std::get<0>(GetParam());
    folder_ = shared_dir() / "reference" / name;
    for (const char* kind : {"models", "families", "hybrids"}) {
      if (std::filesystem::exists(fixtures_dir() / kind / name))
        folder_ = fixtures_dir() / kind / name;
    }
    SKIP_WITHOUT(folder_);
    if (runtime_.devices == "cuda:0" && find_cuda_devices().count == 0)
      GTEST_SKIP() << "no CUDA device";
    expected_ = read_json_object(folder_ / "expected.json");
    data_ = read_dataset(folder_ / "train.jsonl", {folder_, INT32_MAX, 4096}, {});
  }

  std::vector<Row> rows(int first, int count) const {
    std::vector<Row> some(count);
    for (int i = 0; i < count; ++i) some[i] = data_[first + i];
    return some;
  }
  Batch first_rows(int count) const { return pack(rows(0, count), {.pieces = 2}); }

  Tensor expected_tensor(const std::string& name) const {
    const auto file = SafetensorsReader::open_file(folder_ / "expected.safetensors");
    const StoredTensor* tensor = file.find(name);
    // transformers has Qwen's experts stacked.
    if (const auto place = tensor == nullptr ? stacked_place_of(name) : std::nullopt) {
      const Tensor stack =
          expected_tensor(place->module + (place->is_down ? ".down_proj" : ".gate_up_proj"));
      const Shape shape = {stack.size(1) / (place->is_down ? 1 : 2), stack.size(2)};
      return view(stack, place->index * numel(shape), shape);
    }
    if (tensor == nullptr) throw Error("no expected value for " + name);
    return file.read(*tensor);
  }

  double bf16_tolerance(const char* figure) const {
    return kDriftFactor * bf16_drift(expected_, figure);
  }

  // An evaluation loss's drift is one number, which can be near 0 by chance. Its bound is the worst
  // of the dense models that come with this one.
  double bf16_eval_tolerance(const char* figure) const {
    double worst = 0;
    for (const char* name :
         {"qwen3", "qwen2", "llama", "qwen3_yarn", "qwen2_linear", "llama_bias"}) {
      const std::filesystem::path file = folder_.parent_path() / name / "expected.json";
      if (!std::filesystem::exists(file)) continue;
      worst = std::max(worst, bf16_drift(read_json_object(file), figure));
    }
    return kDriftFactor * worst;
  }

  void compare_hidden_states() const {
    const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp32});
    const Runtime runtime(runtime_);
    Layers layers = model.layers();
    layers.push_back(model.head());
    MicroBatches values = first_rows(1).inputs;
    int blocks = 0;
    for (std::size_t i = 0; i < layers.size(); ++i) {
      values = Pipeline(runtime, {layers[i]}).forward(values).get();
      // A block with experts is two layers, and its first has no such parameter.
      const auto named = layers[i]->named_parameters();
      const bool ends_block =
          std::ranges::count(named, "post_attention_layernorm.weight", &NamedParameter::name) > 0;
      if (!ends_block && i > 0 && i < layers.size() - 2) continue;
      const std::string name = i == 0                   ? "embeddings"
                               : i == layers.size() - 1 ? "logits"
                               : i == layers.size() - 2 ? "final_norm"
                                                        : fmt::format("hidden.{}", blocks++);
      const Tensor& actual = (values[0].is_tensor() ? values[0] : values[0]["hidden"]).tensor();
      EXPECT_LT(Distance().add(actual, expected_tensor(name)).value(), kFp32Tolerance) << name;
    }
    EXPECT_GE(blocks, 2);
  }

  // Returns the distance over all gradients, and checks each against `tolerance_of_each`.
  double compare_gradients(DType dtype, double tolerance_of_each) const {
    const CausalLm model = load_causal_lm(folder_, {.dtype = dtype});
    const Batch batch = first_rows(4);
    Pipeline(Runtime(runtime_), model.layers())
        .forward_backward(batch.inputs, batch.labels, model.loss())
        .get();
    Distance all;
    for (const auto& [name, parameter] : model.named_parameters()) {
      const Tensor expected = expected_tensor("grad." + name);
      EXPECT_LT(Distance().add(parameter.gradient(), expected).value(), tolerance_of_each) << name;
      all.add(parameter.gradient(), expected);
    }
    return all.value();
  }

  // Returns the metrics.
  std::vector<Json> run(DType dtype, UpdateMode update, std::optional<double> loss_scale = {},
                        const std::string& kind = {}) const {
    const TempDir out;
    TrainOptions options{.job = {.model = folder_,
                                 .data = folder_ / "train.jsonl",
                                 .batch_size = 4,
                                 .micro_batch_tokens = 100,
                                 .dtype = dtype,
                                 .runtime = runtime_},
                         .out = out.path(),
                         .steps = 8,
                         .lr = 1e-3,
                         .schedule = Decay::constant,
                         .shuffle = false,
                         .eval_data = folder_ / "train.jsonl",
                         .update = update,
                         .loss_scale = loss_scale};
    if (kind == "lora") options.job.adapter = folder_ / "adapter";
    if (kind == "aux")
      options.router_aux_loss_coef = expected_["hyperparameters"]["router_aux_loss_coef"];
    const TrainResult result = train(options);
    std::vector<Json> lines = read_json_lines(out / "metrics.jsonl");
    EXPECT_EQ(lines.back()["eval_loss"], result.eval_loss.value_or(0));
    return lines;
  }

  // In fp16 the scale is the one that PyTorch's drift was measured with, at which nothing
  // overflows.
  void compare_run(DType dtype, UpdateMode update, const Tolerances& tolerances) const {
    const std::vector<Json> lines =
        run(dtype, update, dtype == DType::fp16 ? std::optional(1024.0) : std::nullopt);
    const bool lags = update == UpdateMode::async;
    const Json& run = expected_["runs"][lags ? "async" : "exact"];
    ASSERT_EQ(lines.size(), 10U);
    for (int step = 1; step <= 8; ++step) {
      EXPECT_EQ(lines[step]["step"], step);
      EXPECT_FALSE(lines[step].contains("skipped"));
      EXPECT_EQ(lines[step].value("loss_scale", 0), dtype == DType::fp16 ? 1024 : 0);
      EXPECT_NEAR(lines[step]["loss"], run["loss"][step - 1], tolerances.loss) << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / run["grad_norm"][step - 1].get<double>(),
                  1, tolerances.norm)
          << step;
    }
    EXPECT_NEAR(lines.front()["eval_loss"], expected_["eval_loss"], tolerances.first_eval);
    EXPECT_NEAR(lines.back()["eval_loss"], run["final_eval_loss"], tolerances.last_eval);

    // The other mode's run would not pass. bf16's drift can be as large as the gap between them.
    const Json& other = expected_["runs"][lags ? "exact" : "async"];
    double gap = 0;
    for (int step = 1; step <= 8; ++step)
      gap = std::max(
          gap, std::abs(lines[step]["loss"].get<double>() - other["loss"][step - 1].get<double>()));
    if (dtype != DType::bf16) {
      EXPECT_GT(gap, tolerances.loss);
    }
  }

  Tolerances bf16_tolerances() const {
    return {bf16_eval_tolerance("eval_loss_abs"), bf16_tolerance("loss_max_abs"),
            bf16_tolerance("grad_norm_max_rel"), bf16_eval_tolerance("final_eval_loss_abs")};
  }

  std::filesystem::path folder_;
  RuntimeOptions runtime_{std::get<1>(GetParam()) + ":0", 32 << 20};
  Json expected_;
  Dataset data_;
};

}  // namespace rondo::test
