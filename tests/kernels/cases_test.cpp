#include <algorithm>
#include <cmath>

#include "rondo/kernels/convolution.h"
#include "rondo/kernels/custom_op.h"
#include "rondo/tests/kernels/harness.h"

namespace rondo::test {
namespace {

struct CaseOnDevice {
  const Case* test;
  std::string device;
};

void PrintTo(const CaseOnDevice& param, std::ostream* out) {
  *out << param.test->name << '_' << param.device;
}

std::vector<CaseOnDevice> cases_on(std::initializer_list<const char*> devices) {
  std::vector<CaseOnDevice> params;
  for (const std::string device : devices) {
    for (const Case& test : all_cases()) {
      if (device == "cpu" || !test.cpu_only) params.push_back({&test, device});
    }
  }
  return params;
}

class Op : public testing::TestWithParam<CaseOnDevice> {
 protected:
  void SetUp() override {
    if (!on_cuda()) return;
    const CudaDevices devices = find_cuda_devices();
    if (devices.count == 0) GTEST_SKIP() << "no CUDA device: " << devices.problem;
    if (test().name.starts_with("conv2d") && !cudnn_problem().empty())
      GTEST_SKIP() << cudnn_problem();
  }

  static const Case& test() { return *GetParam().test; }
  static bool on_cuda() { return GetParam().device == "cuda"; }
};

class CpuOp : public Op {};

void expect_close(const Results& actual, const Solution& expected, Tolerance tolerance) {
  ASSERT_EQ(actual.outputs.size(), expected.outputs.size());
  for (std::size_t i = 0; i < expected.outputs.size(); ++i) {
    // A loss is made before any intermediate value is rounded.
    const Tolerance forward =
        expected.outputs[i].shape.empty() ? Tolerance{DType::fp32} : tolerance;
    EXPECT_TRUE(is_close(actual.outputs[i], expected.outputs[i], forward)) << "output " << i;
  }
  for (std::size_t i = 0; i < expected.gradients.size(); ++i)
    EXPECT_TRUE(is_close(actual.gradients[i], expected.gradients[i], tolerance)) << "input " << i;
}

void expect_agreement(const Results& a, const Results& b, const Solution& expected,
                      Tolerance tolerance) {
  for (std::size_t i = 0; i < expected.outputs.size(); ++i)
    EXPECT_TRUE(agree(a.outputs[i], b.outputs[i], expected.outputs[i], tolerance))
        << "output " << i;
  for (std::size_t i = 0; i < expected.gradients.size(); ++i) {
    EXPECT_TRUE(agree(a.gradients[i], b.gradients[i], expected.gradients[i], tolerance))
        << "input " << i;
  }
}

void expect_same_bits(const Results& a, const Results& b) {
  for (std::size_t i = 0; i < a.outputs.size(); ++i)
    EXPECT_TRUE(same_bits(a.outputs[i], b.outputs[i])) << "output " << i;
  for (std::size_t i = 0; i < a.gradients.size(); ++i)
    EXPECT_TRUE(same_bits(a.gradients[i], b.gradients[i])) << "input " << i;
}

TEST_P(Op, MatchesTheReference) {
  Bench bench(GetParam().device);
  for (const DType dtype : kDtypes) {
    SCOPED_TRACE(to_string(dtype));
    const Problem problem = make_problem(test(), dtype);
    const Tolerance tolerance{dtype, test().inner_roundings};
    const Solution expected = test().solve(problem);
    Solution in_sinks = expected;
    bool has_weights = false;
    for (std::size_t input = 0; input < test().inputs.size(); ++input) {
      if (!test().inputs[input].is_weight) continue;
      has_weights = true;
      const Array earlier = earlier_gradient(test().inputs[input].shape);
      for (std::int64_t i = 0; i < earlier.size(); ++i) in_sinks.gradients[input][i] += earlier[i];
    }
    const auto check = [&] {
      const Results results = run(test(), problem, bench);
      expect_close(results, expected, tolerance);
      if (on_cuda()) {
        Bench twin("cpu");
        expect_agreement(results, run(test(), problem, twin), expected, tolerance);
      }
      SCOPED_TRACE("adding into sinks");
      if (has_weights)
        expect_close(run(test(), problem, bench, {.sinks = true}), in_sinks, tolerance);
    };
    on_cuda() ? check() : for_each_instruction_set(check);
  }
}

TEST_P(Op, GivesTheSameBitsAtOtherAddresses) {
  Bench bench(GetParam().device);
  for (const DType dtype : kDtypes) {
    SCOPED_TRACE(to_string(dtype));
    const Problem problem = make_problem(test(), dtype);
    const Results first = run(test(), problem, bench, {.sinks = true});
    const auto spacer = bench.allocate(kAlignment, bench.stream());
    expect_same_bits(first, run(test(), problem, bench, {.sinks = true}));
  }
}

TEST_P(Op, FreezingAnInputChangesNothingElse) {
  Bench bench(GetParam().device);
  const Problem problem = make_problem(test(), DType::bf16);
  const Results all = run(test(), problem, bench, {.sinks = true});
  for (std::size_t input = 0; input < test().inputs.size(); ++input) {
    SCOPED_TRACE(input);
    Results rest = run(test(), problem, bench, {.sinks = true, .frozen = input});
    EXPECT_FALSE(rest.gradients[input].defined());
    rest.gradients[input] = all.gradients[input];
    expect_same_bits(all, rest);
  }
}

TEST_P(CpuOp, GivesTheSameBitsOnAnyNumberOfThreads) {
  Bench one("cpu", 1);
  Bench two("cpu", 2);
  Bench seven("cpu", 7);
  for (const DType dtype : kDtypes) {
    SCOPED_TRACE(to_string(dtype));
    const Problem problem = make_problem(test(), dtype);
    const Results expected = run(test(), problem, one, {.sinks = true});
    expect_same_bits(expected, run(test(), problem, two, {.sinks = true}));
    expect_same_bits(expected, run(test(), problem, seven, {.sinks = true}));
  }
}

// Checks the reference itself: its gradient along a random direction, for each input.
TEST_P(CpuOp, ReferenceMatchesFiniteDifferences) {
  const Problem problem = make_problem(test(), DType::fp64);
  const Solution solution = test().solve(problem);
  for (std::size_t input = 0; input < problem.inputs.size(); ++input) {
    const double step = 1e-6 * test().inputs[input].amplitude;
    const auto outputs_at = [&](double distance) {
      Problem moved = problem;
      for (std::int64_t i = 0; i < moved.inputs[input].size(); ++i)
        moved.inputs[input][i] += distance * noise(9, i);
      return test().solve(moved).outputs;
    };
    const std::vector<Array> above = outputs_at(step);
    const std::vector<Array> below = outputs_at(-step);
    double measured = 0;
    for (std::size_t output = 0; output < above.size(); ++output) {
      for (std::int64_t i = 0; i < above[output].size(); ++i) {
        const double slope = (above[output][i].value - below[output][i].value) / (2 * step);
        measured += slope * problem.upstream(output, i);
      }
    }
    Real claimed;
    for (std::int64_t i = 0; i < solution.gradients[input].size(); ++i)
      claimed += solution.gradients[input][i] * noise(9, i);
    EXPECT_NEAR(claimed.value, measured, 1e-6 * std::sqrt(claimed.squares)) << "input " << input;
  }
}

class SmallOp : public Op {};

// One for each op that ops_test.cpp lacks. gradcheck runs it twice for each element.
std::vector<CaseOnDevice> small_cases() {
  std::vector<CaseOnDevice> params;
  for (const char* name :
       {"linear_odd", "linear_small_bias", "embedding_small", "rms_norm_odd",
        "rms_norm_small_residual", "swiglu_odd", "qk_norm_rope_scaled",
        "qk_norm_rope_norms_head_16", "attention_odd_head", "cross_entropy_odd", "dropout_small",
        "conv2d_dilated_groups", "batch_norm_odd", "group_norm_odd", "layer_norm_plain",
        "max_pool2d_small", "avg_pool2d_uncounted_padding", "adaptive_avg_pool2d_uneven"}) {
    const auto is_named = [&](const Case& test) { return test.name == name && !test.is_loss; };
    const auto found = std::find_if(all_cases().begin(), all_cases().end(), is_named);
    params.push_back({&all_cases().at(found - all_cases().begin()), "cpu"});
  }
  return params;
}

TEST_P(SmallOp, PassesGradcheck) {
  Tensors inputs;
  for (const Array& array : make_problem(test(), DType::fp32).inputs) {
    std::vector<float> values;
    for (const Real& element : array.values) values.push_back(static_cast<float>(element.value));
    inputs.push_back(Tensor::from(values, array.shape));
  }
  const auto all_outputs = [](const Tensors& arguments) {
    Tensors outputs = test().run(arguments);
    for (Tensor& output : outputs) output = flatten(output);
    return cat(outputs);
  };
  const GradcheckResult result = gradcheck(all_outputs, inputs);
  EXPECT_TRUE(result.passed) << result.message;
}

INSTANTIATE_TEST_SUITE_P(, SmallOp, testing::ValuesIn(small_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, Op, testing::ValuesIn(cases_on({"cpu", "cuda"})),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(, CpuOp, testing::ValuesIn(cases_on({"cpu"})),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace rondo::test
