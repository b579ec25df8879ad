// Whole models against PyTorch's values: the project's own fixtures, and the shared ones.

#include <fmt/core.h>

#include <cmath>

#include "rondo/core/safetensors.h"
#include "rondo/models/causal_lm.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tools/train/dataset.h"
#include "rondo/tools/train/trainer.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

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
  double value() const { return std::sqrt(error_ / size_); }

 private:
  double error_ = 0;
  double size_ = 0;
};

// What PyTorch's own bf16 moves a figure by.
double bf16_drift(const Json& expected, const char* figure) {
  const auto in = [&](const char* kind) { return expected["drift"][kind][figure].get<double>(); };
  return std::max(in("bf16_autocast"), in("bf16_weights"));
}

using Case = std::tuple<std::string, std::string>;  // a model and a kind of device

class Reference : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    folder_ = fixtures_dir() / "models" / std::get<0>(GetParam());
    if (!fs::exists(folder_)) folder_ = shared_dir() / "reference" / std::get<0>(GetParam());
    SKIP_WITHOUT(folder_);
    if (runtime_.devices == "cuda:0" && find_cuda_devices().count == 0)
      GTEST_SKIP() << "no CUDA device";
    expected_ = read_json_object(folder_ / "expected.json");
    data_ = read_dataset(folder_ / "train.jsonl", {folder_, INT32_MAX, 4096}, {});
  }

  Batch first_rows(int count) const {
    std::vector<Row> rows(count);
    for (int i = 0; i < count; ++i) rows[i] = data_[i];
    return pack(rows, {.pieces = 2});
  }

  Tensor expected_tensor(const std::string& name) const {
    const auto file = SafetensorsReader::open_file(folder_ / "expected.safetensors");
    const StoredTensor* tensor = file.find(name);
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
      const fs::path file = folder_.parent_path() / name / "expected.json";
      if (!fs::exists(file)) continue;
      worst = std::max(worst, bf16_drift(read_json_object(file), figure));
    }
    return kDriftFactor * worst;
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

  struct Tolerances {
    double first_eval, loss, norm, last_eval;
  };

  void compare_run(DType dtype, const Tolerances& tolerances) const {
    const TempDir out;
    const TrainResult result = train({.job = {.model = folder_,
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
                                      .eval_data = folder_ / "train.jsonl"});
    const Json& run = expected_["runs"]["exact"];
    const std::vector<Json> lines = read_json_lines(out / "metrics.jsonl");
    ASSERT_EQ(lines.size(), 10U);
    for (int step = 1; step <= 8; ++step) {
      EXPECT_EQ(lines[step]["step"], step);
      EXPECT_NEAR(lines[step]["loss"], run["loss"][step - 1], tolerances.loss) << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / run["grad_norm"][step - 1].get<double>(),
                  1, tolerances.norm)
          << step;
    }
    EXPECT_NEAR(lines.front()["eval_loss"], expected_["eval_loss"], tolerances.first_eval);
    EXPECT_NEAR(lines.back()["eval_loss"], run["final_eval_loss"], tolerances.last_eval);
    EXPECT_EQ(lines.back()["eval_loss"], result.eval_loss.value_or(0));
  }

  fs::path folder_;
  RuntimeOptions runtime_{std::get<1>(GetParam()) + ":0", 32 << 20};
  Json expected_;
  Dataset data_;
};

TEST_P(Reference, HiddenStatesAndLogitsInFp32) {
  const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp32});
  const Runtime runtime(runtime_);
  Layers layers = model.layers();
  layers.push_back(model.head());
  MicroBatches values = first_rows(1).inputs;
  for (std::size_t i = 0; i < layers.size(); ++i) {
    values = Pipeline(runtime, {layers[i]}).forward(values).get();
    const std::string name = i == 0                   ? "embeddings"
                             : i == layers.size() - 1 ? "logits"
                             : i == layers.size() - 2 ? "final_norm"
                                                      : fmt::format("hidden.{}", i - 1);
    const Tensor& actual = (values[0].is_tensor() ? values[0] : values[0]["hidden"]).tensor();
    EXPECT_LT(Distance().add(actual, expected_tensor(name)).value(), kFp32Tolerance) << name;
  }
}

TEST_P(Reference, GradientsInFp32) { compare_gradients(DType::fp32, kFp32Tolerance); }

// PyTorch recorded its drift for all gradients together. Each alone keeps to that bound too.
TEST_P(Reference, GradientsInBf16) {
  const double tolerance = bf16_tolerance("first_gradient_rel_l2");
  EXPECT_LT(compare_gradients(DType::bf16, tolerance), tolerance);
}

TEST_P(Reference, RunInFp32) {
  compare_run(DType::fp32, {1e-5, kFp32Tolerance, kFp32Tolerance, kFp32Tolerance});
}

TEST_P(Reference, RunInBf16) {
  compare_run(DType::bf16,
              {bf16_eval_tolerance("eval_loss_abs"), bf16_tolerance("loss_max_abs"),
               bf16_tolerance("grad_norm_max_rel"), bf16_eval_tolerance("final_eval_loss_abs")});
}

// fp16 has three more bits than bf16, so bf16's own drift bounds it.
TEST_P(Reference, EvaluationInFp16) {
  const EvalResult result = evaluate({.model = folder_,
                                      .data = folder_ / "train.jsonl",
                                      .dtype = DType::fp16,
                                      .runtime = runtime_});
  EXPECT_NEAR(result.loss, expected_["eval_loss"],
              bf16_eval_tolerance("eval_loss_abs") / kDriftFactor);
  EXPECT_EQ(result.tokens, expected_["tokens"]);
  EXPECT_EQ(result.label_tokens, expected_["label_tokens"]);
}

INSTANTIATE_TEST_SUITE_P(, Reference,
                         testing::Combine(testing::Values("qwen3", "qwen2", "llama", "qwen3_yarn",
                                                          "qwen2_linear", "llama_bias"),
                                          testing::Values("cpu", "cuda")),
                         [](const auto& entry) {
                           return std::get<0>(entry.param) + '_' + std::get<1>(entry.param);
                         });

}  // namespace
}  // namespace rondo::test
