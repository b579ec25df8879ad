#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <set>

#include "rondo/core/autograd.h"
#include "rondo/core/eager.h"
#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/kernels/custom_op.h"
#include "rondo/tests/kernels/harness.h"
#include "rondo/tests/support/paths.h"

// The general ops. One list of them drives the comparison with PyTorch on each device, gradcheck,
// measuring and recomputation. Sizes that span the kernels' tiles are held to loops in double.

namespace rondo::test {
namespace {

using Function = Tensor (*)(const Tensor& a, const Tensor& b, const Tensor& c);

Tensor counted(std::int64_t count) { return to_dtype(arange(count), DType::fp32); }

Tensor split_and_swapped(const Tensor& x) {
  const Tensors pieces = split(x, 2, 1);
  return cat({pieces.at(1), pieces.at(0)}, 1);
}

// The names are those of tests/fixtures/op_cases.py.
#define OP(name, ...)                                                             \
  {                                                                               \
#name, []([[maybe_unused]] const Tensor& a, [[maybe_unused]] const Tensor& b, \
              [[maybe_unused]] const Tensor& c) { return __VA_ARGS__; }           \
  }
#define UNARY(name) OP(name, name(a))
#define COMPARISON(name, sign) OP(name, a sign b), OP(name##_number, a sign 0.5)
#define ALONG(name, call) OP(name##_first, call(a, 0)), OP(name##_last, call(a, -1))
#define ALONG_KEEPING(name) OP(name##_first, name(a, 0, true)), OP(name##_last, name(a, -1, true))

// clang-format off
const std::pair<std::string_view, Function> kOps[] = {
    OP(neg, -a), UNARY(abs), UNARY(square), UNARY(exp), UNARY(sin), UNARY(cos), UNARY(tanh),
    UNARY(relu), UNARY(gelu), UNARY(silu), UNARY(sigmoid), UNARY(softplus), UNARY(log_sigmoid),
    UNARY(sqrt), UNARY(rsqrt), UNARY(log), UNARY(log1p),
    OP(leaky_relu, leaky_relu(a, 0.2)), OP(gelu_tanh, gelu(a, GeluApproximation::tanh)),
    OP(clamp, clamp(a, -0.5, 1)), OP(clamp_crossed, clamp(a, 1, -0.5)),
    OP(clamp_min, clamp_min(a, 0.5)), OP(clamp_max, clamp_max(a, 0.5)),
    OP(add_number, 0.3 + a), OP(sub_number, a - 0.3), OP(number_sub, 0.3 - a),
    OP(mul_number, 0.3 * a), OP(div_number, a / 0.3), OP(number_div, 3 / a),
    OP(pow_0, pow(a, 0)), OP(pow_2, pow(a, 2)), OP(pow_3, pow(a, 3)), OP(pow_half, pow(a, 0.5)),
    OP(pow_fraction, pow(a, -1.25)), OP(number_pow, pow(1.5, a)),

    OP(add, a + b), OP(sub, a - b), OP(mul, (a * b)), OP(div, a / b), OP(pow, pow(a, b)),
    OP(maximum, maximum(a, b)), OP(minimum, minimum(a, b)),
    COMPARISON(eq, ==), COMPARISON(ne, !=), COMPARISON(lt, <), COMPARISON(le, <=),
    COMPARISON(gt, >), COMPARISON(ge, >=),
    UNARY(logical_not), OP(logical_and, logical_and(a, b)), OP(logical_or, logical_or(a, b)),
    OP(where, where(a, b, c)), OP(where_number, where(a, b, -3)),
    OP(masked_softmax, softmax(masked_fill(a, b, -INFINITY), -1)),

    ALONG(sum, sum), ALONG_KEEPING(mean), ALONG(amax, amax), ALONG_KEEPING(amin),
    ALONG(argmax, argmax), ALONG_KEEPING(argmin),
    ALONG(softmax, softmax), ALONG(log_softmax, log_softmax),
    OP(max_first, max(a, 0).values), OP(max_last, max(a, -1).values),
    OP(min_first, min(a, 0, true).values), OP(min_last, min(a, -1, true).values),
    UNARY(sum), UNARY(mean), UNARY(max), UNARY(min), UNARY(argmax), UNARY(argmin),
    OP(sum_apart, sum(a, {0, -2})), OP(mean_apart, mean(a, {3, 1, 0}, true)),
    OP(amax_apart, amax(a, {1, 3})),

    OP(reshape, reshape(a, {2, -1})), OP(flatten, flatten(a, 1, -2)), UNARY(squeeze),
    OP(squeeze_dims, squeeze(a, {0, -2})), OP(unsqueeze, unsqueeze(a, -2)),
    OP(permute, permute(a, {3, 0, -2, 1})), OP(permute_rows, permute(a, {1, 2, 0, 3})),
    OP(transpose, transpose(a, 0, -1)), OP(expand, expand(a, {2, -1, 3, 2, -1})),
    OP(slice, slice(a, 1, -2, 9)), OP(slice_step, slice(a, -1, 1, INT64_MAX, 2)),
    OP(slice_nothing, slice(a, 0, 2, 1)), OP(select, select(a, 1, -2)),
    OP(split, split_and_swapped(a)), OP(split_with_sizes, split_with_sizes(a, {1, 0, 2}, 1).at(2)),
    OP(chunk, chunk(a, 2, 1).at(1)), OP(cat, cat({a, slice(a, 1, 0, 1), a}, -3)),
    OP(stack, stack({a, a}, -2)), OP(gather, gather(a, -2, b)),
    OP(index_select, index_select(a, 1, b)), OP(select_rows, index_select(a, 0, b)),
    OP(matmul, matmul(a, b)),
    OP(to_uint8, to_dtype(a, DType::uint8)), OP(to_int32, to_dtype(a, DType::int32)),
    OP(to_int64, to_dtype(a, DType::int64)), OP(to_fp32, to_dtype(a, DType::fp32)),

    OP(cross_entropy, cross_entropy(a, b)),
    OP(cross_entropy_weighted,
       cross_entropy(a, b, {.weight = counted(3) + 1, .label_smoothing = 0.25})),
    OP(cross_entropy_none,
       cross_entropy(a, b, {.reduction = Reduction::none, .label_smoothing = 0.1})),
    OP(cross_entropy_sum, cross_entropy(a, b, {.ignore_index = 1, .reduction = Reduction::sum})),
    OP(mse_loss, mse_loss(a, b)), OP(mse_loss_none, mse_loss(a, b, {Reduction::none})),
    OP(bce, binary_cross_entropy(a, b)),
    OP(bce_weighted, binary_cross_entropy(a, b, {counted(3), Reduction::sum})),
    OP(bce_with_logits, binary_cross_entropy_with_logits(a, b)),
    OP(bce_with_logits_weighted,
       binary_cross_entropy_with_logits(
           a, b, {unsqueeze(counted(2) + 1, 1), Reduction::none, counted(3)})),
    OP(kl_div, kl_div(a, b)), OP(kl_div_batchmean, kl_div(a, b, {KlDivReduction::batchmean})),
    OP(kl_div_log, kl_div(a, b, {KlDivReduction::sum, true})),
    OP(kl_div_none, kl_div(a, detach(b), {KlDivReduction::none})),
};
// clang-format on

// An op on some inputs, and what PyTorch gave, in host memory.
struct Sample {
  std::string name;
  Function function = nullptr;
  Tensors inputs;
  Tensor output;
  Tensors gradients;

  bool is(std::string_view variant) const {
    return name.find(variant, name.find('/')) != name.npos;
  }
  Tensor call(Tensors arguments) const {
    arguments.resize(3);
    return function(arguments[0], arguments[1], arguments[2]);
  }
};

std::vector<Sample> read_samples() {
  const auto file = SafetensorsReader::open_file(fixtures_dir() / "ops.safetensors");
  const auto read = [&](const std::string& name) {
    const StoredTensor* stored = file.find(name);
    return stored != nullptr ? file.read(*stored) : Tensor();
  };
  const std::map<std::string_view, Function> functions(std::begin(kOps), std::end(kOps));
  std::set<std::string> used;
  std::vector<Sample> samples;
  for (const StoredTensor& stored : file.tensors()) {
    if (!stored.name.ends_with("/y")) continue;
    Sample& sample = samples.emplace_back(Sample{stored.name.substr(0, stored.name.size() - 1)});
    sample.function =
        functions.at(*used.insert(sample.name.substr(0, sample.name.find('/'))).first);
    sample.output = file.read(stored);
    for (char i = '0'; file.find(sample.name + 'x' + i) != nullptr; ++i) {
      sample.inputs.push_back(read(sample.name + 'x' + i));
      sample.gradients.push_back(read(sample.name + "dx" + i));
    }
  }
  EXPECT_EQ(used.size(), std::size(kOps)) << "an op has no sample";
  return samples;
}

Tensor upstream(const Tensor& output) {
  std::vector<float> values(output.numel());
  for (std::size_t i = 0; i < values.size(); ++i)
    values[i] = (static_cast<float>(i * 5 % 13) - 6.5F) / 4;
  return upload(Tensor::from(values, output.shape()).to(output.dtype()));
}

struct Outcome {
  Tensor output;
  Tensors gradients;
  int save_points = 0;
};

// Forward and backward on the current device, with the floats in `dtype`.
Outcome run(const Sample& sample, DType dtype, std::optional<int> recompute_save_points = {}) {
  const Context& outer = Context::current();
  Tensors inputs;
  for (const Tensor& input : sample.inputs)
    inputs.push_back(input.dtype() == DType::fp32 ? as_leaf(upload(input.to(dtype)))
                                                  : upload(input));
  Tape tape;
  Outcome outcome;
  {
    const Context context(outer.stream(), outer.allocator(),
                          {.tape = &tape, .recompute_save_points = recompute_save_points});
    outcome.output = sample.call(inputs);
    outcome.save_points = context.save_points();
  }
  if (requires_grad(outcome.output)) add_gradient(outcome.output, upstream(outcome.output));
  tape.backward();
  for (const Tensor& input : inputs) outcome.gradients.push_back(take_gradient(input));
  return outcome;
}

// An element may be off by `roundings` in its dtype, and by kFp32Roundings, each of its own size
// or, where terms can cancel, of `terms`.
struct Allowance {
  double roundings = 1;
  double terms = 0;
  double rounded_terms = 0;
};

testing::AssertionResult matches(const Tensor& actual, const Tensor& expected,
                                 Allowance allowance) {
  constexpr double kFp32Roundings = 16;
  constexpr double kUnderflow = 0x1p-118;  // fast exponentials give 0 at the bottom of the range
  if (!actual.defined()) return testing::AssertionFailure() << "there is no tensor";
  if (actual.shape() != expected.shape())
    return testing::AssertionFailure() << "the shape is " << to_string(actual.shape());
  if (!is_compute_dtype(expected.dtype())) return same_bits(download(actual), expected);
  const std::vector<float> values = floats_of(actual);
  const std::span<const float> wanted = expected.elements<float>();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double size = std::abs(wanted[i]);
    const double allowed =
        allowance.roundings * unit_roundoff(actual.dtype()) * (size + allowance.rounded_terms) +
        kFp32Roundings * unit_roundoff(DType::fp32) * (size + allowance.terms) +
        smallest_step(actual.dtype()) + kUnderflow;
    const bool agrees = std::isfinite(wanted[i])
                            ? std::abs(double{values[i]} - wanted[i]) <= allowed
                        : std::isnan(wanted[i]) ? std::isnan(values[i])
                                                : values[i] == wanted[i];
    if (!agrees) {
      return testing::AssertionFailure() << "element " << i << " is " << values[i] << ", expected "
                                         << wanted[i] << " within " << allowed;
    }
  }
  return testing::AssertionSuccess();
}

class Ops : public InContext {};

TEST_P(Ops, MatchPyTorch) {
  const std::vector<Sample> samples = read_samples();
  on_each_instruction_set([&] {
    for (const Sample& sample : samples) {
      for (const DType dtype : kDtypes) {
        if (sample.is("extreme") && dtype != DType::fp32) continue;
        SCOPED_TRACE(sample.name + std::string(to_string(dtype)));
        const Outcome outcome = run(sample, dtype);
        // A result is rounded once. A gradient may start from that, and sum rounded terms, which
        // are of about unit size, like the inputs.
        // PyTorch's GELU cancels too, in 1 + erf(x).
        const bool cancels = !sample.is("extreme") || sample.name.starts_with("gelu");
        EXPECT_TRUE(matches(outcome.output, sample.output, {1, cancels ? 1.0 : 0.0}));
        for (std::size_t i = 0; i < sample.gradients.size(); ++i) {
          ASSERT_EQ(outcome.gradients[i].defined(), sample.gradients[i].defined());
          if (!sample.gradients[i].defined()) continue;
          EXPECT_EQ(outcome.gradients[i].dtype(), dtype);
          EXPECT_TRUE(matches(outcome.gradients[i], sample.gradients[i], {4, 1, 1}))
              << "input " << i;
        }
      }
    }
  });
}

TEST(OpsOnHost, PassGradcheck) {
  std::set<Function> differentiable;
  std::set<Function> checked;
  for (const Sample& sample : read_samples()) {
    const auto has = std::mem_fn(&Tensor::defined);
    if (std::none_of(sample.gradients.begin(), sample.gradients.end(), has)) continue;
    if (!sample.is("empty") && !sample.is("zeros")) differentiable.insert(sample.function);
    if (!sample.is("smooth")) continue;
    const GradcheckResult result =
        gradcheck([&](const Tensors& in) { return sample.call(in); }, sample.inputs);
    EXPECT_TRUE(result.passed) << sample.name << ": " << result.message;
    checked.insert(sample.function);
  }
  EXPECT_TRUE(checked == differentiable);
}

TEST(OpsOnHost, CanBeMeasuredWithNoData) {
  const std::shared_ptr<Device> device = make_shape_only_device();
  const Context context(device->add_stream(), *device);
  for (const Sample& sample : read_samples()) {
    const Outcome outcome = run(sample, DType::bf16);
    EXPECT_EQ(outcome.output.shape(), sample.output.shape()) << sample.name;
    for (std::size_t i = 0; i < sample.gradients.size(); ++i)
      EXPECT_EQ(outcome.gradients[i].shape(), sample.gradients[i].shape()) << sample.name;
  }
}

// A skipped kernel leaves the bench's NaNs, which would show in a gradient that read them.
TEST(OpsOnHost, HaveTheSameGradientsWhenARecomputationStopsEarly) {
  Bench bench("cpu");
  const Context context(bench.stream(), bench);
  for (const Sample& sample : read_samples()) {
    if (!sample.is("smooth")) continue;
    const Outcome kept = run(sample, DType::bf16);
    const Outcome recomputed = run(sample, DType::bf16, kept.save_points);
    for (std::size_t i = 0; i < kept.gradients.size(); ++i) {
      if (!kept.gradients[i].defined()) continue;
      EXPECT_TRUE(same_bits(download(kept.gradients[i]), download(recomputed.gradients[i])))
          << sample.name;
    }
  }
}

// A host tensor whose element i is element(i).
Tensor tabulated(const Shape& shape, const std::function<double(std::int64_t)>& element) {
  std::vector<float> values(numel(shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) values[i] = static_cast<float>(element(i));
  return Tensor::from(values, shape);
}

// Multiples of 1/32 up to 4, which every dtype holds, and which often tie.
double coarse(std::uint64_t seed, std::int64_t i) { return std::round(noise(seed, i) * 128) / 32; }

Tensor coarse_leaf(const Shape& shape, DType dtype, std::uint64_t seed) {
  return as_leaf(
      upload(tabulated(shape, [=](std::int64_t i) { return coarse(seed, i); }).to(dtype)));
}

TEST_P(Ops, BroadcastOverManyRuns) {
  on_each_instruction_set([] {
    for (const DType dtype : kDtypes) {
      for (const std::int64_t width : {24, 1037}) {
        const Shape shape{3, 11, width};
        const Tensor a = coarse_leaf({3, 1, width}, dtype, 1);
        const Tensor b = coarse_leaf({11, 1}, dtype, 2);
        const Tensor c = coarse_leaf(shape, dtype, 3);
        const auto expected = [&](const std::function<double(double, double, double)>& formula) {
          return tabulated(shape, [&](std::int64_t i) {
            return formula(coarse(1, i / (11 * width) * width + i % width),
                           coarse(2, i / width % 11), coarse(3, i));
          });
        };
        EXPECT_TRUE(matches(a * b, expected([](double x, double y, double) { return x * y; }), {}));
        EXPECT_TRUE(matches(c - a, expected([](double x, double, double z) { return z - x; }), {}));
        EXPECT_TRUE(matches(where(a < c, b, c),
                            expected([](double x, double y, double z) { return x < z ? y : z; }),
                            {0}));
        EXPECT_TRUE(matches(to_dtype(to_dtype(c, DType::int64), dtype),
                            expected([](double, double, double z) { return std::trunc(z); }), {0}));
        EXPECT_TRUE(matches(gelu(c), expected([](double, double, double z) {
                              return z * std::erfc(-z / std::sqrt(2)) / 2;
                            }),
                            {1, 1}));
      }
    }
  });
}

TEST_P(Ops, ReduceInSeveralPasses) {
  on_each_instruction_set([] {
    for (const DType dtype : kDtypes) {
      for (const Shape& shape : {Shape{3, 9001, 1}, {70, 13, 1}, {2, 4200, 3}, {2, 5, 1029}}) {
        SCOPED_TRACE(to_string(shape));
        const Tensor x = coarse_leaf(shape, dtype, 1);
        const auto of_each_line = [&](const std::function<double(const std::vector<double>&)>& f) {
          return tabulated({shape[0], shape[2]}, [&](std::int64_t i) {
            std::vector<double> line(shape[1]);
            for (std::int64_t j = 0; j < shape[1]; ++j)
              line[j] = coarse(1, (i / shape[2] * shape[1] + j) * shape[2] + i % shape[2]);
            return f(line);
          });
        };
        EXPECT_TRUE(matches(mean(x, 1), of_each_line([](const auto& line) {
                              return std::accumulate(line.begin(), line.end(), 0.0) / line.size();
                            }),
                            {}));
        EXPECT_TRUE(matches(amin(x, 1), of_each_line([](const auto& line) {
                              return *std::min_element(line.begin(), line.end());
                            }),
                            {0}));
        EXPECT_TRUE(matches(to_dtype(max(x, 1).indices, DType::fp32),
                            of_each_line([](const auto& line) {
                              return std::max_element(line.begin(), line.end()) - line.begin();
                            }),
                            {0}));
      }
    }
  });
}

TEST_P(Ops, NormaliseLongAndManyRows) {
  on_each_instruction_set([&] {
    for (const DType dtype : kDtypes) {
      for (const Shape& shape : {Shape{2, 17001}, {11, 300}, {3, 2056}}) {
        SCOPED_TRACE(to_string(shape));
        const std::int64_t width = shape[1];
        std::vector<double> sums(shape[0]);
        std::vector<double> means(shape[0]);
        for (std::int64_t i = 0; i < numel(shape); ++i) {
          sums[i / width] += std::exp(coarse(1, i));
          means[i / width] += coarse(1, i) / width;
        }
        const auto p = [&](std::int64_t i) { return std::exp(coarse(1, i)) / sums[i / width]; };
        const Tensor x = coarse_leaf(shape, dtype, 1);
        EXPECT_TRUE(matches(softmax(x, 1), tabulated(shape, p), {}));

        const Tensor log_p = log_softmax(x, 1);
        EXPECT_TRUE(
            matches(log_p, tabulated(shape, [&](std::int64_t i) { return std::log(p(i)); }), {}));
        add_gradient(log_p, full(shape, dtype, 1));
        tape().backward();
        // It starts from log p, which is rounded, and up to 17 in size.
        EXPECT_TRUE(matches(take_gradient(x),
                            tabulated(shape, [&](std::int64_t i) { return 1 - width * p(i); }),
                            {18, 1, 1}));

        // Row r's target is the class r from the end.
        const auto is_target = [&](std::int64_t i) { return i % width == width - 1 - i / width; };
        const Tensor targets =
            to_dtype(static_cast<double>(width - 1) - counted(shape[0]), DType::int32);
        const Tensor losses =
            cross_entropy(x, targets, {.reduction = Reduction::none, .label_smoothing = 0.25});
        EXPECT_TRUE(matches(losses,
                            tabulated({shape[0]},
                                      [&](std::int64_t row) {
                                        return std::log(sums[row]) -
                                               0.75 * coarse(1, (row + 1) * width - 1 - row) -
                                               0.25 * means[row];
                                      }),
                            {}));
        tape().backward(sum(losses));
        EXPECT_TRUE(matches(take_gradient(x),
                            tabulated(shape,
                                      [&](std::int64_t i) {
                                        return p(i) - 0.25 / width - (is_target(i) ? 0.75 : 0);
                                      }),
                            {1, 1.0 / width}));
      }
    }
  });
}

TEST_P(Ops, PermuteEveryWayOverSeveralTiles) {
  const Shape shape{2, 67, 3, 80};
  const Shape strides{67 * 3 * 80, 3 * 80, 80, 1};
  const DType dtypes[] = {DType::uint8, DType::bf16, DType::fp32, DType::int64, DType::fp16};
  const Tensor x = upload(tabulated(shape, [](std::int64_t i) { return i % 251; }));
  std::vector<int> dims{0, 1, 2, 3};
  for (int turn = 0; std::next_permutation(dims.begin(), dims.end()); ++turn) {
    const Tensor y = permute(to_dtype(x, dtypes[turn % 5]), dims);
    const Tensor expected = tabulated(
        {shape[dims[0]], shape[dims[1]], shape[dims[2]], shape[dims[3]]}, [&](std::int64_t i) {
          std::int64_t place = 0;
          for (int d = 3; d >= 0; i /= shape[dims[d--]])
            place += i % shape[dims[d]] * strides[dims[d]];
          return place % 251;
        });
    EXPECT_TRUE(matches(to_dtype(y, DType::fp32), expected, {0})) << "turn " << turn;
  }
}

TEST_P(Ops, MultiplyABatchOverSeveralTiles) {
  constexpr std::int64_t kM = 270, kK = 5, kN = 259;
  const Tensor expected = tabulated({2, kM, kN}, [](std::int64_t i) {
    double total = 0;
    for (std::int64_t k = 0; k < kK; ++k)
      total += coarse(1, i / kN * kK + k) * coarse(2, (i / (kM * kN) * kK + k) * kN + i % kN);
    return total;
  });
  for (const DType dtype : kDtypes)
    EXPECT_TRUE(
        matches(matmul(coarse_leaf({2, kM, kK}, dtype, 1), coarse_leaf({2, kK, kN}, dtype, 2)),
                expected, {}));
}

TEST_P(Ops, GatherAndAddUpManyLines) {
  const Tensor x = coarse_leaf({9, 7, 600}, DType::bf16, 1);
  const Indices list{6, 0, 6, 3, 6, 0, 1, 2};
  const Tensor y = index_select(x, 1, upload(Tensor::from(list)));
  EXPECT_TRUE(matches(y,
                      tabulated({9, 8, 600},
                                [&](std::int64_t i) {
                                  return coarse(1,
                                                (i / 4800 * 7 + list[i / 600 % 8]) * 600 + i % 600);
                                }),
                      {0}));
  tape().backward(sum(y));
  EXPECT_TRUE(matches(
      take_gradient(x),
      tabulated(x.shape(),
                [&](std::int64_t i) { return std::count(list.begin(), list.end(), i / 600 % 7); }),
      {0}));
}

TEST_P(Ops, Count) {
  EXPECT_TRUE(matches(counted(1301), tabulated({1301}, [](std::int64_t i) { return i; }), {0}));
  EXPECT_EQ(floats_of(slice(counted(9), 0, -7, 8, 5)), std::vector<float>({2, 7}));
  EXPECT_EQ(arange(0).shape(), Shape{0});
}

TEST_P(Ops, MeetNumbersThatTheDtypeLacks) {
  using Floats = std::vector<float>;
  const auto values = [](const Tensor& tensor) { return floats_of(to_dtype(tensor, DType::fp32)); };
  const Tensor bytes = upload(Tensor::from(std::vector<std::uint8_t>{0, 2, 255}));
  EXPECT_EQ(values(bytes == 2), Floats({0, 1, 0}));
  EXPECT_EQ(values(bytes >= 2.5), Floats({0, 0, 1}));
  EXPECT_EQ(values(bytes < 256), Floats({1, 1, 1}));
  EXPECT_EQ(values(bytes <= -0.5), Floats({0, 0, 0}));
  EXPECT_EQ(values(bytes != NAN), Floats({1, 1, 1}));
  EXPECT_EQ(values(full({1}, DType::bf16, 0.1F) == 0.1), Floats({1}));

  const Tensor x = upload(Tensor::from(Floats{-INFINITY, -1.9F, NAN, 300, 1e10F}));
  EXPECT_EQ(values(to_dtype(x, DType::uint8)), Floats({0, 0, 0, 255, 255}));
  EXPECT_EQ(values(to_dtype(x, DType::int32)), Floats({-0x1p31F, -1, 0, 300, 0x1p31F}));

  const Tensor on_bound = as_leaf(full({1}, DType::bf16, 0.1F));  // rounded up
  tape().backward(sum(clamp_max(on_bound, 0.1)));
  EXPECT_EQ(values(take_gradient(on_bound)), Floats({1}));
}

TEST_P(Ops, GiveNanForAnIndexOutOfRange) {
  const Tensor x = as_leaf(full({3}, DType::fp16, 1));
  const Tensor y = gather(x, 0, upload(Tensor::from(Indices{-1, 2, 3})));
  EXPECT_TRUE(matches(y, Tensor::from(std::vector<float>{NAN, 1, NAN}), {0}));
  tape().backward(sum(y));
  EXPECT_EQ(floats_of(take_gradient(x)), std::vector<float>({0, 0, 1}));
  for (const std::int32_t target : {-1, 3, INT32_MAX}) {
    const Tensor loss = cross_entropy(x, upload(Tensor::from(Indices{target}, {})));
    tape().backward(loss);
    EXPECT_TRUE(std::isnan(floats_of(loss)[0]) && std::isnan(floats_of(take_gradient(x))[0]));
  }
}

INSTANTIATE_ON_EACH_DEVICE(Ops);

template <class Second>
constexpr bool kMaxTakes = requires(const Tensor& x, Second second) {
  max(x, second);
};
static_assert(kMaxTakes<int> && kMaxTakes<std::size_t> && !kMaxTakes<double>);

TEST(OpsOnHost, NameTheOpAndBothShapesInAnError) {
  const Eager eager;
  const Tensor x = zeros({2, 3}, DType::fp32);
  const Tensor y = zeros({4, 2}, DType::fp32);
  const std::pair<std::function<void()>, const char*> refusals[] = {
      {[&] { div(x, y); }, "div: the shapes [2, 3] and [4, 2] do not broadcast"},
      {[&] { lt(x, y); }, "lt: the shapes [2, 3] and [4, 2] do not broadcast"},
      {[&] { where(x > 0, y, 1); }, "where: the shapes [2, 3] and [4, 2] do not broadcast"},
      {[&] { where(x, x, x); }, "where: a mask is uint8, as comparisons give, not fp32"},
      {[&] { where(x > 0, arange(3), 0.5); }, "where: int32 cannot hold the number 0.5"},
      {[&] { full({3}, DType::uint8, 1); }, "full: expected fp32, bf16 or fp16, found uint8"},
      {[&] { cross_entropy(x, zeros({2}, DType::int64)); }, "not int64. Convert it with to_dtype"},
      {[&] { eq(x, arange(3)); }, "eq: the dtypes fp32 and int32 differ"},
      {[&] { pow(2, arange(3)); }, "pow: expected fp32, bf16 or fp16, found int32"},
      {[&] { matmul(x, y); }, "matmul: the shapes [2, 3] and [4, 2] cannot be multiplied"},
      {[&] {
         matmul(reshape(x, {2, 3, 1}), reshape(y, {4, 1, 2}));
       },
       "[2, 3, 1] and [4, 1, 2]"},
      {[&] {
         reshape(x, {4, -1});
       },
       "reshape: [2, 3] cannot take the shape [4, -1]"},
      {[&] {
         reshape(x, {-1, -1});
       },
       "reshape: [2, 3] cannot take the shape [-1, -1]"},
      {[&] {
         reshape(x, {0, -1});
       },
       "reshape: [2, 3] cannot take the shape [0, -1]"},
      {[&] {
         expand(x, {4, 3});
       },
       "expand: x has the shape [2, 3], which does not broadcast to [4, 3]"},
      {[&] { permute(x, {0}); }, "permute: [0] is no order of the dimensions of [2, 3]"},
      {[&] {
         permute(x, {1, -1});
       },
       "permute: dimension 1 of [2, 3] is named twice"},
      {[&] { flatten(x, 1, 0); }, "flatten: dimension 1 of [2, 3] comes after dimension 0"},
      {[&] { softmax(x, -3); }, "softmax: the shape [2, 3] has no dimension -3"},
      {[&] { argmax(slice(x, 1, 3), 1); }, "argmax: a reduced dimension of [2, 0] is empty"},
      {[&] { slice(x, 0, 0, 2, 0); }, "slice: the step must be positive, not 0"},
      {[&] { select(x, 1, 3); }, "select: the index 3 is outside dimension 1 of [2, 3]"},
      {[&] {
         split_with_sizes(x, {4, -1}, 1);
       },
       "[4, -1] do not add up to dimension 1 of [2, 3]"},
      {[&] {
         cat({x, y});
       },
       "cat: fp32 [2, 3] and fp32 [4, 2] differ in more than dimension 0"},
      {[&] {
         stack({x, y});
       },
       "stack: the shapes [2, 3] and [4, 2] differ"},
      {[&] {
         gather(x, 1, zeros({4, 2}, DType::int32));
       },
       "[4, 2] does not fit in [2, 3]"},
      {[&] { index_select(x, 0, arange(3)); }, "the index 2 is outside dimension 0 of [2, 3]"},
      {[&] { cross_entropy(x, arange(3)); }, "[2, 3] need int32 targets of the shape [2], not [3]"},
      {[&] { cross_entropy(y, arange(4)); }, "the target 2 is neither one of the 2 classes"},
      {[&] { cross_entropy(x, x, {.label_smoothing = 2}); }, "label_smoothing must be from 0 to 1"},
      {[&] { mse_loss(x, y); }, "mse_loss: the target has the shape [4, 2], expected [2, 3]"},
      {[&] { binary_cross_entropy(x, x, {y}); }, "weight has the shape [4, 2], which does not"},
      {[&] { kl_div(x, y); }, "kl_div: the shapes [2, 3] and [4, 2] do not broadcast"},
  };
  for (const auto& [call, words] : refusals)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error_of(call));
}

}  // namespace
}  // namespace rondo::test
