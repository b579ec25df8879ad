#include "rondo/optim/adamw.h"

#include <gmock/gmock.h>
#include <hwy/targets.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <fstream>
#include <limits>
#include <random>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/optim/adamw_kernel.h"
#include "rondo/tests/optim/model.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr AdamWOptions kTuned{
    .lr = 0.02, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-3, .weight_decay = 0.3};

/// Algorithm 2 of Loshchilov and Hutter, in double precision.
struct PlainAdamW {
  explicit PlainAdamW(const Floats& start)
      : weights(start.begin(), start.end()), mean(start.size()), square(start.size()) {}

  void step(const Floats& gradient, double scale, const AdamWOptions& o) {
    ++t;
    for (std::size_t i = 0; i < weights.size(); ++i) {
      const double g = gradient[i] * scale;
      mean[i] = o.beta1 * mean[i] + (1 - o.beta1) * g;
      square[i] = o.beta2 * square[i] + (1 - o.beta2) * g * g;
      const double m = mean[i] / (1 - std::pow(o.beta1, t));
      const double v = square[i] / (1 - std::pow(o.beta2, t));
      weights[i] -= o.lr * (m / (std::sqrt(v) + o.eps) + o.weight_decay * weights[i]);
    }
  }

  /// Each step rounds a weight twice, and the decay factor once: half an ulp each.
  void expect_near(const Floats& actual) const {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      ASSERT_NEAR(actual[i], weights[i], t * 0x1.8p-23 * std::max(1.0, std::abs(weights[i]))) << i;
    }
  }

  std::vector<double> weights, mean, square;
  int t = 0;
};

/// Values that bf16 holds exactly.
Floats random_gradient(const Parameter& parameter, std::mt19937& random) {
  Floats values(numel(parameter.shape()));
  for (float& value : values) {
    value = std::ldexp(static_cast<float>(random() % 255) - 127, -static_cast<int>(random() % 16));
  }
  return values;
}

std::vector<std::uint32_t> bits_of(const std::vector<Parameter>& parameters) {
  std::vector<std::uint32_t> bits;
  for (const Parameter& parameter : parameters) {
    for (const float value : masters(parameter)) {
      bits.push_back(std::bit_cast<std::uint32_t>(value));
    }
  }
  return bits;
}

/// Trains parameters that end inside vectors and span the threads' pieces.
std::vector<std::uint32_t> train_odd_sizes(DType dtype) {
  const Model model({{1}, {7}, {331, 401}, {0}, {33}, {65537}, {15}}, dtype);
  AdamW optimizer(model.parameters, kTuned);
  std::mt19937 random(1);
  for (int t = 0; t < 3; ++t) {
    for (const Parameter& p : model.parameters) set_gradient(p, random_gradient(p, random));
    model.step(optimizer, 0.3F);
  }
  return bits_of(model.parameters);
}

void on_each_simd_target(const std::function<void()>& check) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

class AdamWIn : public testing::TestWithParam<DType> {};
INSTANTIATE_TEST_SUITE_P(, AdamWIn, testing::Values(DType::fp32, DType::bf16),
                         [](const auto& test) { return std::string(to_string(test.param)); });

TEST_P(AdamWIn, FollowsADoublePrecisionLoopWithGroupsScalesAndChangingRates) {
  const Model model({{37, 29}, {53}, {70001}}, GetParam());
  const std::vector<Parameter>& p = model.parameters;
  AdamW optimizer({{.parameters = {p[0], p[2]}}, {.parameters = {p[1]}, .weight_decay = 0.0}},
                  kTuned);
  std::vector<PlainAdamW> plain = {PlainAdamW(masters(p[0])), PlainAdamW(masters(p[1])),
                                   PlainAdamW(masters(p[2]))};
  std::mt19937 random(2);
  for (int t = 1; t <= 20; ++t) {
    const float scale = 1.0F / static_cast<float>(t);
    AdamWOptions options = kTuned;
    optimizer.set_lr(options.lr *= t % 4);
    for (int i = 0; i < 3; ++i) {
      options.weight_decay = i == 1 ? 0 : kTuned.weight_decay;
      const Floats gradient = random_gradient(p[i], random);
      set_gradient(p[i], gradient);
      plain[i].step(gradient, scale, options);
    }
    model.step(optimizer, scale);
  }
  for (int i = 0; i < 3; ++i) plain[i].expect_near(masters(p[i]));
}

TEST_P(AdamWIn, GivesTheSameBitsForAnyThreadsTargetAndStorage) {
  const auto expected = train_odd_sizes(DType::fp32);
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    const ThreadPool::Scope scope(pool);
    EXPECT_TRUE(train_odd_sizes(GetParam()) == expected) << threads << " threads";
  }
  on_each_simd_target([&] { EXPECT_TRUE(train_odd_sizes(GetParam()) == expected); });
}

TEST_P(AdamWIn, GivesTheSameBitsInBodiesAndTails) {
  on_each_simd_target([] {
    const Model model({{64}, {3}}, GetParam());
    const Parameter &body = model.parameters[0], &tail = model.parameters[1];
    Floats start = masters(body);
    start.resize(3);
    tail.write(Tensor::from(start));
    AdamW optimizer(model.parameters, kTuned);
    std::mt19937 random(3);
    for (int t = 0; t < 200; ++t) {
      Floats gradient = random_gradient(body, random);
      set_gradient(body, gradient);
      gradient.resize(3);
      set_gradient(tail, gradient);
      model.step(optimizer);
      Floats expected = masters(body);
      expected.resize(3);
      ASSERT_EQ(masters(tail), expected);
    }
  });
}

TEST_P(AdamWIn, ChangesOnlyItsOwnTrainableParameters) {
  const Model model({{5}, {9}, {17}, {3}}, GetParam());
  const std::vector<Parameter>& p = model.parameters;
  const auto others = bits_of({p[1], p[3]});
  const Floats start = masters(p[2]);
  AdamW optimizer({p[0], p[1], p[2]});
  p[1].set_trainable(false);
  const Tensor ones = Tensor::from(Floats(model.block().elements(), 1)).to(GetParam());
  std::memcpy(address_of(model.block().gradient()), address_of(ones), ones.bytes());
  model.step(optimizer, 0.5F);

  EXPECT_EQ(bits_of({p[1], p[3]}), others);
  EXPECT_NE(masters(p[2]), start);
  EXPECT_THAT(floats_of(model.block().gradient()), Each(1));
  EXPECT_THAT(floats_of(view(model.block().weights(), 5, {state_of(p[1]).offset() - 5})), Each(0));
}

TEST(AdamW, SplitsMastersAsSplitFloatDoes) {
  // Ties, carries into the exponent, infinities, and NaNs whose rounding would not be a NaN.
  const std::vector<std::uint32_t> cases = {0x3F808000, 0xBF808000, 0x3F807FFF, 0x3FFFFFFF,
                                            0x7F7FFFFF, 0x7F800000, 0xFF800000, 0x7FFFFFFF,
                                            0xFFFFFFFF, 0x7F800001, 0x00000000};
  on_each_simd_target([&] {
    for (const std::uint32_t bits : cases) {
      constexpr int kCount = 19;
      std::vector<std::uint16_t> high(kCount, (bits + 0x8000) >> 16), gradient(kCount);
      std::vector<std::int16_t> low(kCount, static_cast<std::int16_t>(bits));
      Floats mean(kCount), square(kCount);
      adamw_kernel({kCount,
                    DType::bf16,
                    high.data(),
                    low.data(),
                    gradient.data(),
                    1,
                    {mean.data(), square.data()}},
                   {.decay = 1, .eps = 1});
      const SplitFloat expected = split_float(std::bit_cast<float>(bits));
      EXPECT_THAT(high, Each(expected.high)) << bits;
      EXPECT_THAT(low, Each(expected.low)) << bits;
    }
  });
}

TEST(AdamW, MovesBf16WeightsByStepsThatBf16CannotHold) {
  Floats weights(21, 1);
  for (int resumption = 0; resumption < 10; ++resumption) {
    const Model model({{21}}, DType::bf16);
    model.parameters[0].write(Tensor::from(weights));
    set_gradient(model.parameters[0], Floats(21, 0.25F));
    AdamW optimizer(model.parameters, {.lr = 1e-5, .weight_decay = 0});
    for (int t = 0; t < 100; ++t) model.step(optimizer);
    weights = masters(model.parameters[0]);
  }
  // A constant gradient moves a weight by lr a step, give or take half an ulp.
  EXPECT_THAT(weights, Each(testing::FloatNear(0.99F, 1000 * 0x1p-25F)));
}

#ifdef __x86_64__
TEST(AdamW, IdleMomentsReachZeroAndDoNotStayDenormal) {
  const Model model({{19}}, DType::fp32);
  Floats means;
  const auto kernel = [&](const Slice& slice) {
    adamw_kernel(slice, {.decay = 1, .beta1 = 0.9F, .one_minus_beta1 = 0.1F, .eps = 1});
    means.assign(slice.moments[0], slice.moments[0] + slice.count);
  };
  const auto optimizer = std::make_shared<ElementwiseOptimizer>(
      std::vector<std::vector<Parameter>>{model.parameters},
      UpdateRule{.moments = 2, .kernel_for = [&](const ParameterStep&) { return kernel; }});
  for (int t = 0; t < 2000; ++t) {
    set_gradient(model.parameters[0], Floats(19, t == 0 ? 1 : 0));
    optimizer->make_update(0)->apply(model.block(), 1);
  }
  ASSERT_EQ(means.size(), 19);
  for (const float mean : means) EXPECT_EQ(std::fpclassify(mean), FP_ZERO) << mean;

  const volatile float smallest = std::numeric_limits<float>::min();
  EXPECT_GT(smallest / 2, 0) << "the caller's arithmetic was changed";
}
#endif

TEST(AdamW, AnUpdateKeepsItsSettingsAndCountsOnlyIfApplied) {
  const Model model({{40}}, DType::fp32);
  const Parameter& p = model.parameters[0];
  PlainAdamW plain(masters(p));
  std::mt19937 random(4);
  const Floats gradient = random_gradient(p, random);
  set_gradient(p, gradient);
  std::shared_ptr<Update> update;
  {
    AdamW optimizer(model.parameters, kTuned);
    next_update(optimizer);
    update = next_update(optimizer);
    optimizer.set_lr(5);
    p.set_trainable(false);
  }
  update->apply(Model({{40}}, DType::fp32).block(), 1);  // not one of its blocks
  update->apply(model.block(), 1);
  plain.step(gradient, 1, kTuned);
  plain.expect_near(masters(p));
}

TEST(AdamW, AThawedParameterStartsAtItsOwnFirstStep) {
  const Model model({{8}, {8}}, DType::bf16);
  const Parameter& late = model.parameters[1];
  PlainAdamW plain(masters(late));
  late.set_trainable(false);
  AdamW optimizer(model.parameters, kTuned);
  set_gradient(late, Floats(8, 2));
  for (int t = 0; t < 5; ++t) model.step(optimizer);
  late.set_trainable(true);
  model.step(optimizer);
  plain.step(Floats(8, 2), 1, kTuned);
  plain.expect_near(masters(late));
}

TEST(AdamW, AFusedParameterStandsForItsParts) {
  const auto module = std::make_shared<BareModule>();
  const Parameter fused =
      module->add_fused_parameter({{"q", {3, 5}}, {"k", {2, 5}}, {"v", {1, 5}}}, {.stddev = 1});
  initialize({module}, DType::bf16, 0);
  const std::vector<Parameter> parts = module->parameters();
  PlainAdamW plain(masters(parts[2]));
  const Floats frozen = masters(parts[1]);
  parts[1].set_trainable(false);

  AdamW optimizer({fused}, kTuned);
  set_gradient(fused, Floats(30, 1));
  next_update(optimizer)->apply(*state_of(fused).block(), 1);
  plain.step(Floats(5, 1), 1, kTuned);
  plain.expect_near(masters(parts[2]));
  EXPECT_EQ(masters(parts[1]), frozen);
  EXPECT_THAT(error_of([&] { AdamW({fused, parts[0]}); }), HasSubstr("[3, 5] is given twice"));
}

TEST(AdamW, MapsEightBytesATrainableWeightAtItsFirstStep) {
  const auto mapped_bytes = [] {
    std::int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    return static_cast<double>(pages * ::sysconf(_SC_PAGESIZE));
  };
  constexpr std::int64_t kWeights = 1 << 20;
  constexpr double kHeapSlack = 0.5 * kWeights;
  ThreadPool pool(1);
  const ThreadPool::Scope scope(pool);
  const Model model({{kWeights}, {kWeights}}, DType::bf16);
  model.block().gradient();
  model.parameters[1].set_trainable(false);

  const double before = mapped_bytes();
  AdamW optimizer(model.parameters);
  EXPECT_NEAR(mapped_bytes(), before, kHeapSlack);
  model.step(optimizer);
  model.step(optimizer);
  EXPECT_NEAR(mapped_bytes(), before + 8 * kWeights, kHeapSlack);
}

TEST(AdamW, RefusesBadOptionsByName) {
  const Model model({{4}}, DType::fp32);
  const std::vector<std::pair<AdamWOptions, std::string>> cases = {
      {{.lr = -1}, "learning rate"},
      {{.lr = NAN}, "learning rate"},
      {{.beta1 = 1}, "beta1"},
      {{.beta1 = NAN}, "beta1"},
      {{.beta2 = -0.1}, "beta2"},
      {{.eps = 0}, "eps"},
      {{.eps = 1e-60}, "eps"},
      {{.weight_decay = -1}, "weight_decay"},
      {{.weight_decay = kInfinity}, "weight_decay"}};
  for (const auto& bad : cases) {
    EXPECT_THAT(error_of([&] { AdamW(model.parameters, bad.first); }), HasSubstr(bad.second));
  }
  EXPECT_THAT(error_of([&] { AdamW({{.parameters = model.parameters, .weight_decay = -1.0}}); }),
              HasSubstr("weight_decay"));
}

TEST(AdamW, RefusesParametersThatItCannotTrain) {
  const Model model({{4}}, DType::fp32);
  const Model half({{4}}, DType::fp16);
  BareModule unloaded;
  unloaded.add_parameter("weight", {4}, {});
  EXPECT_THAT(error_of([] { AdamW(std::vector<Parameter>()); }), HasSubstr("empty"));
  EXPECT_THAT(error_of([&] { AdamW(unloaded.parameters()); }), HasSubstr("Load or initialize"));
  EXPECT_THAT(error_of([&] {
                AdamW({{model.parameters}, {model.parameters}});
              }),
              HasSubstr("twice, the second time in group 1"));
  EXPECT_THAT(error_of([&] { AdamW(half.parameters, {}); }), HasSubstr("Use bf16 or fp32"));

  half.parameters[0].set_trainable(false);
  AdamW optimizer({model.parameters[0], half.parameters[0]});
  half.parameters[0].set_trainable(true);
  EXPECT_THAT(error_of([&] { next_update(optimizer); }), HasSubstr("fp16"));
}

}  // namespace
}  // namespace rondo::test
