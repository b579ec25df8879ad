// What only fp16 has: steps that overflow, and sums in fp16.

#include <dlfcn.h>

#include <cmath>
#include <cstdlib>
#include <mutex>

#include "rondo/core/random.h"
#include "rondo/kernels/ops.h"
#include "rondo/optim/adamw.h"
#include "rondo/tests/tools/reference_model.h"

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

constexpr double kOverflowingScale = 0x1p18;

class Fp16Runs : public ReferenceModel {};

// Which steps overflow depends on rounding, so the run to compare with is made here: in fp32, which
// reference_test.cpp holds to PyTorch, with a NaN in each step that fp16 skipped.
TEST_P(Fp16Runs, RunInFp16LosesOnlyTheStepsThatOverflow) {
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

TEST_P(Fp16Runs, RunWithFp16Accumulation) {
  runtime_.fp16_accumulation = true;
  // PyTorch's fp16 drift is that of fp32 sums, which the CPU and the simulator keep to.
  const bool sums_in_fp16 = runtime_.devices == "cuda:0" && std::getenv("CUDASIM") == nullptr;
  compare_run(DType::fp16, UpdateMode::exact, sums_in_fp16 ? bf16_tolerances() : fp16_tolerances());
}

TEST_P(Fp16Runs, Fp16AccumulationTakesAllProductsButTheWeightsGradients) {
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

TEST_P(Fp16Runs, Fp16AccumulationSumsALargeVocabularyInSlices) {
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

INSTANTIATE_TEST_SUITE_P(, Fp16Runs,
                         testing::Combine(testing::Values("qwen3_yarn"),
                                          testing::Values("cpu", "cuda")),
                         [](const auto& entry) { return std::get<1>(entry.param); });

}  // namespace
}  // namespace rondo::test
