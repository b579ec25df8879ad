// Whole models against PyTorch's values: the project's own fixtures, and the shared ones.

#include <dlfcn.h>
#include <fmt/core.h>

#include <cmath>
#include <cstdlib>
#include <mutex>

#include "rondo/core/random.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/kernels/ops.h"
#include "rondo/models/causal_lm.h"
#include "rondo/models/stored_weights.h"
#include "rondo/optim/adamw.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/data/dataset.h"
#include "rondo/tools/data/read_dataset.h"
#include "rondo/tools/train/generator.h"

namespace {

// The products that this program has asked of cuBLAS. The simulator sums all of them in fp32, so
// results cannot show what was asked.
class Products {
 public:
  // The values of CUDA_R_32F and CUDA_R_16F, and of CUBLAS_COMPUTE_32F and CUBLAS_COMPUTE_16F.
  static constexpr int kFp32Result = 0, kFp16Result = 2, kFp32Sums = 68, kFp16Sums = 64;
  // By the types of the result and the sums.
  using Flops = std::map<std::pair<int, int>, double>;

  static Products& all() {
    static Products products;
    return products;
  }
  void add(int result, int sums, double elements, int depth) {
    const std::lock_guard lock(mutex_);
    flops_[{result, sums}] += 2 * elements * depth;
    if (sums == kFp16Sums) deepest_ = std::max(deepest_, depth);
  }
  // Of those summed in fp16.
  int take_deepest() {
    const std::lock_guard lock(mutex_);
    return std::exchange(deepest_, 0);
  }
  Flops take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(flops_, {});
  }

 private:
  std::mutex mutex_;
  Flops flops_;
  int deepest_ = 0;
};

}  // namespace

// It stands in front of cuBLAS's own.
extern "C" int cublasGemmEx(void* handle, int a_form, int b_form, int m, int n, int k,
                            const void* alpha, const void* a, int a_type, int a_stride,
                            const void* b, int b_type, int b_stride, const void* beta, void* c,
                            int c_type, int c_stride, int sums, int algorithm) {
  Products::all().add(c_type, sums, 1.0 * m * n, k);
  return reinterpret_cast<decltype(&cublasGemmEx)>(::dlsym(RTLD_NEXT, "cublasGemmEx"))(
      handle, a_form, b_form, m, n, k, alpha, a, a_type, a_stride, b, b_type, b_stride, beta, c,
      c_type, c_stride, sums, algorithm);
}

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

constexpr double kFp32Tolerance = 1e-4;
constexpr double kDriftFactor = 3;
constexpr double kOverflowingScale = 0x1p18;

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
double bf16_drift(const Json& expected, const char* figure) {
  const auto in = [&](const char* kind) { return expected["drift"][kind][figure].get<double>(); };
  return std::max(in("bf16_autocast"), in("bf16_weights"));
}

struct Tolerances {
  double first_eval, loss, norm, last_eval;
};

constexpr Tolerances kFp32Tolerances = {1e-5, kFp32Tolerance, kFp32Tolerance, kFp32Tolerance};

// Only the fixtures record PyTorch's own fp16 drift. The worst of their runs serves every model.
Tolerances fp16_tolerances() {
  const auto of = [](const char* figure) {
    double worst = 0;
    for (const auto& model : fs::directory_iterator(fixtures_dir() / "models")) {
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

std::string name_of(const testing::TestParamInfo<ModelOnDevice>& entry) {
  return std::get<0>(entry.param) + '_' + std::get<1>(entry.param);
}

class Reference : public testing::TestWithParam<ModelOnDevice> {
 protected:
  void SetUp() override {
    const std::string& name = std::get<0>(GetParam());
    folder_ = shared_dir() / "reference" / name;
    for (const char* kind : {"models", "families", "hybrids"}) {
      if (fs::exists(fixtures_dir() / kind / name)) folder_ = fixtures_dir() / kind / name;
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
      const fs::path file = folder_.parent_path() / name / "expected.json";
      if (!fs::exists(file)) continue;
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

  fs::path folder_;
  RuntimeOptions runtime_{std::get<1>(GetParam()) + ":0", 32 << 20};
  Json expected_;
  Dataset data_;
};

TEST_P(Reference, HiddenStatesAndLogitsInFp32) { compare_hidden_states(); }

TEST_P(Reference, GradientsInFp32) { compare_gradients(DType::fp32, kFp32Tolerance); }

// PyTorch recorded its drift for all gradients together. Each alone keeps to that bound too.
TEST_P(Reference, GradientsInBf16) {
  const double tolerance = bf16_tolerance("first_gradient_rel_l2");
  EXPECT_LT(compare_gradients(DType::bf16, tolerance), tolerance);
}

TEST_P(Reference, RunInFp32) { compare_run(DType::fp32, UpdateMode::exact, kFp32Tolerances); }
TEST_P(Reference, RunInBf16) { compare_run(DType::bf16, UpdateMode::exact, bf16_tolerances()); }
TEST_P(Reference, RunInFp16) { compare_run(DType::fp16, UpdateMode::exact, fp16_tolerances()); }

TEST_P(Reference, AsyncRunInFp32) { compare_run(DType::fp32, UpdateMode::async, kFp32Tolerances); }
TEST_P(Reference, AsyncRunInBf16) {
  compare_run(DType::bf16, UpdateMode::async, bf16_tolerances());
}
TEST_P(Reference, AsyncRunInFp16) {
  compare_run(DType::fp16, UpdateMode::async, fp16_tolerances());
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
                         name_of);

// The mixtures, and the families that the suite above adds nothing for. A simulated GPU takes
// seconds for each run, so it leaves some to the CPU.
class Family : public Reference {
 protected:
  void compare_run_of_kind(const std::string& kind) const {
    const std::vector<Json> lines = run(DType::fp32, UpdateMode::exact, {}, kind);
    const Json& run = expected_["runs"].at(kind);
    ASSERT_EQ(lines.size(), 10U);
    for (int step = 1; step <= 8; ++step) {
      EXPECT_NEAR(lines[step]["loss"], run["loss"][step - 1], kFp32Tolerance) << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / run["grad_norm"][step - 1].get<double>(),
                  1, kFp32Tolerance)
          << step;
      if (kind != "aux") continue;
      EXPECT_NEAR(lines[step].at("aux_loss"), run["aux_loss"][step - 1], kFp32Tolerance) << step;
    }
    EXPECT_NEAR(lines.front()["eval_loss"], run.value("initial_eval_loss", expected_["eval_loss"]),
                1e-5);
    EXPECT_NEAR(lines.back()["eval_loss"], run["final_eval_loss"], kFp32Tolerance);
  }

  // bf16 sends some tokens to other experts, so one model's drift is much a matter of chance. The
  // bound is the worst of those that come with this one.
  double worst_bf16_tolerance(const char* figure) const {
    double worst = 0;
    for (const fs::directory_entry& model : fs::directory_iterator(folder_.parent_path())) {
      if (!fs::exists(model.path() / "adapter")) continue;
      worst = std::max(worst, bf16_drift(read_json_object(model.path() / "expected.json"), figure));
    }
    return kDriftFactor * worst;
  }
};

TEST_P(Family, HiddenStatesAndLogitsInFp32) { compare_hidden_states(); }
TEST_P(Family, GradientsInFp32) { compare_gradients(DType::fp32, kFp32Tolerance); }
TEST_P(Family, GradientsInBf16) {
  EXPECT_LT(compare_gradients(DType::bf16, HUGE_VAL),
            worst_bf16_tolerance("first_gradient_rel_l2"));
}
TEST_P(Family, RunInFp32) { compare_run(DType::fp32, UpdateMode::exact, kFp32Tolerances); }

class FamilyInFull : public Family {};

TEST_P(FamilyInFull, AsyncRunInFp32) {
  compare_run(DType::fp32, UpdateMode::async, kFp32Tolerances);
}
TEST_P(FamilyInFull, RunInBf16) {
  compare_run(
      DType::bf16, UpdateMode::exact,
      {worst_bf16_tolerance("eval_loss_abs"), worst_bf16_tolerance("loss_max_abs"),
       worst_bf16_tolerance("grad_norm_max_rel"), worst_bf16_tolerance("final_eval_loss_abs")});
}

class Mixture : public Family {};

TEST_P(Mixture, RunWithTheBalancingLoss) { compare_run_of_kind("aux"); }

class Tuned : public Family {};

TEST_P(Tuned, AdaptersGradientsInFp32) {
  const CausalLm model =
      load_causal_lm(folder_, {.dtype = DType::fp32, .adapter = folder_ / "adapter"});
  const Batch batch = first_rows(4);
  Pipeline(Runtime(runtime_), model.layers())
      .forward_backward(batch.inputs, batch.labels, model.loss())
      .get();
  std::size_t trained = 0;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (!parameter.trainable()) continue;
    ++trained;
    const Tensor expected = expected_tensor("lora_grad.base_model.model." + name);
    EXPECT_LT(Distance().add(parameter.gradient(), expected).value(), kFp32Tolerance) << name;
  }
  EXPECT_EQ(
      trained,
      SafetensorsReader::open_file(folder_ / "adapter/adapter_model.safetensors").tensors().size());
}

TEST_P(Tuned, LoraRunInFp32) { compare_run_of_kind("lora"); }

TEST_P(Tuned, GreedyIds) {
  const Json& greedy = expected_["greedy"];
  const Generation result =
      generate({.job = {.model = folder_, .dtype = DType::fp32, .runtime = runtime_},
                .prompt = greedy["prompt"].get<std::string>(),
                .max_new_tokens = 16,
                .ignore_eos = true,
                .temperature = 0})
          .at(0);
  EXPECT_EQ(result.prompt_tokens, greedy["prompt_ids"].size());
  EXPECT_EQ(Json(result.ids), greedy["new_ids"]);
}

std::vector<ModelOnDevice> cases_of(const Arguments& on_both, const Arguments& on_the_cpu) {
  std::vector<ModelOnDevice> cases;
  for (const std::string& model : on_both + on_the_cpu) cases.emplace_back(model, "cpu");
  for (const std::string& model : on_both) cases.emplace_back(model, "cuda");
  return cases;
}

const Arguments kSharedMixtures = {"qwen3_moe", "gpt_oss", "gpt_oss_mxfp4"};
const Arguments kOwnKinds = {"mistral", "qwen3_mixed", "gpt_oss_idle", "qwen3_5", "qwen3_5_moe"};
const Arguments kOwnLlamas = {"llama2", "yi"};

INSTANTIATE_TEST_SUITE_P(, Family,
                         testing::ValuesIn(cases_of(kSharedMixtures + kOwnKinds, kOwnLlamas)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, FamilyInFull,
                         testing::ValuesIn(cases_of({}, kSharedMixtures + kOwnKinds + kOwnLlamas)),
                         name_of);
// In the second step of gpt_oss's run, rounding decides whether one gate is clamped, and so gets a
// gradient. Its MXFP4 twin has no such gate.
INSTANTIATE_TEST_SUITE_P(, Mixture, testing::ValuesIn(cases_of({"qwen3_moe"}, {"gpt_oss_mxfp4"})),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, Tuned,
                         testing::ValuesIn(cases_of(Arguments{"qwen3", "qwen2", "llama"} +
                                                        kSharedMixtures + kOwnKinds,
                                                    kOwnLlamas)),
                         name_of);

// For what does not depend on the family. This one has a tied head.
class OneReference : public Reference {};

// Which steps overflow depends on rounding, so the run to compare with is made here: in fp32, which
// the tests above hold to PyTorch, with a NaN in each step that fp16 skipped.
TEST_P(OneReference, RunInFp16LosesOnlyTheStepsThatOverflow) {
  const Tolerances tolerances = fp16_tolerances();
  for (const UpdateMode update : {UpdateMode::exact, UpdateMode::async}) {
    const std::vector<Json> lines = run(DType::fp16, update, kOverflowingScale);
    const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp32});
    std::vector<AdamWGroup> groups = {{{}, 0.01}, {{}, 0.0}};
    for (const Parameter& parameter : model.parameters())
      groups[parameter.shape().size() >= 2 ? 0 : 1].parameters.push_back(parameter);
    AdamW optimizer(std::move(groups));
    optimizer.set_lr(1e-3);
    Pipeline pipeline(Runtime({"cpu", 32 << 20}), model.layers(), {.update = update});
    int skipped = 0;
    for (int step = 1; step <= 8; ++step) {
      const Json& line = lines.at(step);
      Batch batch = pack(rows(4 * (step - 1), 4));
      if (line.contains("skipped"))
        batch.labels =
            MicroBatches(std::vector<Value>(1, batch.labels[0].with("scale", double{NAN})));
      const double loss = pipeline.forward_backward(batch.inputs, batch.labels, model.loss()).get();
      const StepResult result = pipeline.step(optimizer, {.clip_norm = 1}).get();
      skipped += result.skipped ? 1 : 0;
      if (result.skipped) continue;
      EXPECT_NEAR(line["loss"], loss, tolerances.loss) << step;
      EXPECT_NEAR(line["grad_norm"].get<double>() / result.grad_norm, 1, tolerances.norm) << step;
    }
    EXPECT_GE(skipped, 1);
    EXPECT_LE(skipped, 5);
    EXPECT_LT(lines[8]["loss_scale"], kOverflowingScale);
    const Batch all = first_rows(32);
    EXPECT_NEAR(lines.back()["eval_loss"],
                pipeline.evaluate(all.inputs, all.labels, model.loss()).get(),
                tolerances.last_eval);
  }
}

TEST_P(OneReference, RunWithFp16Accumulation) {
  runtime_.fp16_accumulation = true;
  // PyTorch's fp16 drift is that of fp32 sums, which the CPU and the simulator keep to.
  const bool sums_in_fp16 = runtime_.devices == "cuda:0" && std::getenv("CUDASIM") == nullptr;
  compare_run(DType::fp16, UpdateMode::exact, sums_in_fp16 ? bf16_tolerances() : fp16_tolerances());
}

TEST_P(OneReference, Fp16AccumulationTakesAllProductsButTheWeightsGradients) {
  // For each token: the blocks' matrices, and those of them that are recomputed. For each label:
  // the head's.
  constexpr double kBlocks = 3 * 32 * (256 + 128 + 3 * 40);
  constexpr double kRecomputed = kBlocks - 3 * 32 * 40;
  constexpr double kHead = 32 * 301;
  const Batch batch = first_rows(4);
  const auto tokens = static_cast<double>(batch.tokens);
  const double forward = 2 * (tokens * kBlocks + static_cast<double>(batch.label_tokens) * kHead);
  const bool on_card = runtime_.devices == "cuda:0";
  std::vector<double> losses;
  for (const bool is_on : {false, true}) {
    std::vector<std::string> warnings;
    runtime_.fp16_accumulation = is_on;
    runtime_.log.warning = [&](std::string_view text) { warnings.emplace_back(text); };
    const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp16});
    Pipeline pipeline(Runtime(runtime_), model.layers(),
                      {.run = {.plan = parse_plan("F 1-3, FB 4-5, B 1-3")}});
    Products::all().take();
    losses.push_back(pipeline.forward_backward(batch.inputs, batch.labels, model.loss()).get());
    pipeline.evaluate(batch.inputs, batch.labels, model.loss()).get();
    const Products::Flops expected = {
        {{Products::kFp16Result, is_on ? Products::kFp16Sums : Products::kFp32Sums},
         3 * forward + 2 * tokens * kRecomputed},
        {{Products::kFp32Result, Products::kFp32Sums}, forward}};
    EXPECT_EQ(Products::all().take(), on_card ? expected : Products::Flops());
    EXPECT_EQ(warnings.size(), is_on && !on_card ? 1U : 0U);
  }
  EXPECT_NEAR(losses[0], losses[1], on_card ? bf16_tolerances().loss : 0);
}

TEST_P(OneReference, Fp16AccumulationSumsALargeVocabularyInSlices) {
  constexpr int kClasses = 4500;
  constexpr int kWidth = 8;
  constexpr int kTarget = 4400;
  Tensor weight = Tensor::zeros({kClasses, kWidth}, DType::fp32);
  RandomKey().normal(0, weight.elements<float>());
  weight = weight.to(DType::fp16);
  // At x = 0 all classes are as likely, so its gradient is the mean row less the target's.
  const std::vector<float> table = floats_of(weight);
  std::vector<double> expected(kWidth);
  for (int i = 0; i < kClasses * kWidth; ++i)
    expected[i % kWidth] += table[i] * (1.0 / kClasses - (i / kWidth == kTarget ? 1 : 0));

  runtime_.fp16_accumulation = true;
  const Runtime runtime(runtime_);
  Graph graph(runtime, {.device = runtime_.devices});
  const Tensor x = graph.variable(Tensor::zeros({1, kWidth}, DType::fp16));
  const auto index = [&](std::int32_t value) {
    return graph.constant(Tensor::from(std::vector{value}));
  };
  Products::all().take_deepest();
  graph.backward(linear_cross_entropy(x, graph.constant(weight), index(0), index(kTarget)));
  const std::vector<float> gradient = floats_of(graph.gradient(x));
  // 128 roundings in a slice add up like 11, each of up to 2^-11.
  for (int i = 0; i < kWidth; ++i)
    EXPECT_NEAR(gradient[i], expected[i], 11 * 0x1p-11 * std::abs(expected[i]) + 1e-4) << i;
  EXPECT_EQ(Products::all().take_deepest(), runtime_.devices == "cuda:0" ? 2048 : 0);
}

TEST_P(OneReference, GradientsAddUpOverCalls) {
  std::int64_t label_tokens = 0;
  for (const Row& row : rows(0, 4)) label_tokens += count_labels(row);
  EXPECT_EQ(label_tokens, expected_["step_label_tokens"][0]);
  EXPECT_THROW(pack(rows(0, 4), {}, label_tokens - 1), InputError);
  const auto distance = [&](std::vector<Row> step, std::size_t calls, const char* devices) {
    const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp32});
    Pipeline pipeline(Runtime({std::get<1>(GetParam()) + devices, 1 << 20}), model.layers());
    for (std::size_t call = 0; call < calls; ++call) {
      const Batch batch =
          pack(std::span(step).subspan(call * 4 / calls, 4 / calls), {.pieces = 4}, label_tokens);
      pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
    }
    pipeline.synchronize();
    Distance all;
    for (const auto& [name, parameter] : model.named_parameters())
      all.add(parameter.gradient(), expected_tensor("grad." + name));
    return all.value();
  };
  for (const char* devices : {":0", ":0,0,0"}) {
    for (const std::size_t calls : {1, 2, 4})
      EXPECT_LT(distance(rows(0, 4), calls, devices), kFp32Tolerance / 10) << calls << devices;
  }
  for (int changed = 0; changed < 4; ++changed) {
    std::vector<Row> step = rows(0, 4);
    step[changed].input_ids = step[changed].labels = data_[4].input_ids.first(3);
    EXPECT_GT(distance(step, 4, ":0"), 100 * kFp32Tolerance) << changed;
  }
}

TEST(TiedHead, GivesTheSameBitsEveryTimeInAsync) {
  const fs::path folder = fixtures_dir() / "models/qwen3_yarn";
  const Dataset data = read_dataset(folder / "train.jsonl", {folder, INT32_MAX, 8}, {});
  const std::vector<Row> rows = {data[1], data[6], data[11]};
  const Batch batch = pack(rows, {.pieces = 3});
  const char* devices[] = {"cpu", "cpu:0,1", "cpu:0,1,2", "cpu:0,1,2,3"};
  std::vector<float> expected;
  for (int repeat = 0; repeat < 50; ++repeat) {
    const CausalLm model = load_causal_lm(folder, {.dtype = DType::bf16});
    AdamW optimizer(model.parameters(), {.lr = 1e-2});
    Pipeline pipeline(
        Runtime({devices[repeat % 4], 4 << 20}), model.layers(),
        {UpdateMode::async, {.plan = parse_plan("F 1-2, F 3-4, FB 5, B 3-4, B 1-2")}});
    for (int step = 0; step < 4; ++step) {
      pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
      pipeline.step(optimizer, {.clip_norm = 1});
    }
    pipeline.synchronize();
    const std::vector<float> table = floats_of(model.parameters().front().read());
    if (repeat == 0) expected = table;
    ASSERT_EQ(table, expected) << repeat;
  }
}

INSTANTIATE_TEST_SUITE_P(, OneReference,
                         testing::Combine(testing::Values("qwen3_yarn"),
                                          testing::Values("cpu", "cuda")),
                         [](const auto& entry) { return std::get<1>(entry.param); });

}  // namespace
}  // namespace rondo::test
