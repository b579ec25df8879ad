#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "rondo/core/launch.h"
#include "rondo/kernels/attention.h"
#include "rondo/tests/support/devices.h"

// Attention at the edges of its tiles. Each element is held to a loop in double, within a bound
// worked out from the roundings that a kernel may make on the way to that element.

namespace rondo {
namespace {

struct Problem {
  DType dtype;
  Heads heads;
  std::vector<int> lengths;
  float spread = 1;  // of the queries and keys
  int shift = 0;     // elements by which qkv is off its alignment

  int tokens() const { return std::accumulate(lengths.begin(), lengths.end(), 0); }
  int out_width() const { return heads.query * heads.size; }
  float scale() const { return static_cast<float>(1 / std::sqrt(heads.size)); }
};

struct Inputs {
  std::vector<float> qkv, dout;
};

struct Results {
  std::vector<float> out, log_sum_exp, dqkv;
};

Inputs random_inputs(const Problem& problem) {
  std::mt19937 engine(problem.tokens());
  std::normal_distribution<float> normal;
  const auto draw = [&](std::int64_t width, int spread_columns) {
    std::vector<float> values(problem.tokens() * width);
    for (std::int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = normal(engine) * (i % width < spread_columns ? problem.spread : 1);
    }
    return test::floats_of(Tensor::from(values).to(problem.dtype));
  };
  const Heads heads = problem.heads;
  return {draw(heads.qkv_width(), (heads.query + heads.key_value) * heads.size),
          draw(problem.out_width(), 0)};
}

Results run(const Problem& problem, Inputs inputs) {
  const DType dtype = problem.dtype;
  const int tokens = problem.tokens();
  std::vector<std::int32_t> starts{0};
  std::partial_sum(problem.lengths.begin(), problem.lengths.end(), std::back_inserter(starts));
  inputs.qkv.insert(inputs.qkv.begin(), problem.shift, NAN);

  const Tensor offsets = test::upload(Tensor::from(starts));
  const Tensor qkv = view(test::upload(Tensor::from(inputs.qkv).to(dtype)), problem.shift,
                          {tokens, problem.heads.qkv_width()});
  const Tensor dout = test::upload(Tensor::from(inputs.dout).to(dtype));
  const Tensor out = empty(dout.shape(), dtype);
  const Tensor dqkv = empty(qkv.shape(), dtype);
  const Tensor log_sum_exp = empty({problem.heads.query, tokens}, DType::fp32);
  const Tensor delta = empty(log_sum_exp.shape(), DType::fp32);
  const Attention op{dtype,
                     tokens,
                     std::ssize(problem.lengths),
                     *std::max_element(problem.lengths.begin(), problem.lengths.end()),
                     problem.heads,
                     problem.scale(),
                     address_of(qkv),
                     address_of<std::int32_t>(offsets),
                     address_of(out),
                     address_of<float>(log_sum_exp)};
  launch(AttentionForward{op});
  launch(AttentionBackward{op, address_of(dout), address_of(dqkv), address_of<float>(delta)});
  return {test::floats_of(out), test::floats_of(log_sum_exp), test::floats_of(dqkv)};
}

// A few roundings of fp32, relative to the sizes of a sum's terms.
constexpr double kNoise = 0x1p-21;

struct Bounded {
  double value = 0;
  double slack = 0;

  Bounded rounded(DType dtype) const {
    const double unit = dtype == DType::bf16 ? 0x1p-8 : dtype == DType::fp16 ? 0x1p-11 : 0x1p-24;
    const double subnormal = dtype == DType::fp16 ? 0x1p-25 : 1e-30;
    return {value, slack + unit * (std::abs(value) + slack) + subnormal};
  }
};

Bounded dot(const float* a, const float* b, int size) {
  Bounded sum;
  for (int i = 0; i < size; ++i) {
    const double term = double{a[i]} * b[i];
    sum = {sum.value + term, sum.slack + kNoise * std::abs(term)};
  }
  return sum;
}

void add_row(Bounded* sums, Bounded weight, double factor, const float* row, int size) {
  for (int i = 0; i < size; ++i) {
    sums[i].value += factor * weight.value * row[i];
    sums[i].slack += factor * (weight.slack + kNoise * std::abs(weight.value)) * std::abs(row[i]);
  }
}

class Reference {
 public:
  // Backward is given the rounded `out`, and so is this.
  Reference(const Problem& problem, const Inputs& inputs, const std::vector<float>& given_out)
      : out(inputs.dout.size()),
        log_sum_exp(inputs.dout.size() / problem.heads.size),
        dqkv(inputs.qkv.size()) {
    int start = 0;
    for (const int length : problem.lengths) {
      for (int token = start; token < start + length; ++token) {
        for (int head = 0; head < problem.heads.query; ++head) {
          add_query(problem, inputs, given_out, start, token, head);
        }
      }
      start += length;
    }
  }

  std::vector<Bounded> out, log_sum_exp, dqkv;

 private:
  void add_query(const Problem& problem, const Inputs& inputs, const std::vector<float>& given_out,
                 int start, int token, int head) {
    const Heads heads = problem.heads;
    const int size = heads.size;
    const double scale = problem.scale();
    const auto at = [&](int row, int index) {
      return row * heads.qkv_width() + std::int64_t{index} * size;
    };
    const int key_head = heads.query + head / (heads.query / heads.key_value);
    const float* q = &inputs.qkv[at(token, head)];
    const int row = token * problem.out_width() + head * size;

    std::vector<double> scores;
    double score_slack = 0;
    for (int key = start; key <= token; ++key) {
      const Bounded product = dot(q, &inputs.qkv[at(key, key_head)], size);
      scores.push_back(scale * product.value);
      score_slack = std::max(score_slack, scale * product.slack);
    }
    const double max = *std::max_element(scores.begin(), scores.end());
    double sum = 0;
    for (const double score : scores) sum += std::exp(score - max);
    const Bounded total{max + std::log(sum), score_slack + kNoise * (1 + std::log(sum))};
    log_sum_exp[head * problem.tokens() + token] = total;

    const double p_slack = score_slack + total.slack;  // relative
    const Bounded delta = dot(&inputs.dout[row], &given_out[row], size);
    for (int key = start; key <= token; ++key) {
      const std::int64_t k = at(key, key_head);
      const std::int64_t v = at(key, key_head + heads.key_value);
      const double p = std::exp(scores[key - start] - total.value);
      const Bounded dp = dot(&inputs.dout[row], &inputs.qkv[v], size);
      const double ds = p * (dp.value - delta.value);
      // Tensor cores take P and dS in the dtype.
      const Bounded p_used = Bounded{p, p * p_slack}.rounded(problem.dtype);
      const Bounded ds_used =
          Bounded{ds, std::abs(ds) * p_slack + p * (dp.slack + delta.slack)}.rounded(problem.dtype);
      add_row(&out[row], p_used, 1, &inputs.qkv[v], size);
      add_row(&dqkv[v], p_used, 1, &inputs.dout[row], size);
      add_row(&dqkv[at(token, head)], ds_used, scale, &inputs.qkv[k], size);
      add_row(&dqkv[k], ds_used, scale, q, size);
    }
  }
};

void expect_within(const char* name, const std::vector<float>& actual,
                   const std::vector<Bounded>& expected, DType dtype) {
  ASSERT_EQ(actual.size(), expected.size()) << name;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    ASSERT_NEAR(actual[i], expected[i].value, expected[i].rounded(dtype).slack)
        << name << "[" << i << "]";
  }
}

class AttentionTiles : public test::OnEachDevice {
 protected:
  Results run_here(const Problem& problem, const Inputs& inputs) const {
    const auto device = test::make_device(GetParam());
    const Context context(device->add_stream(), *device);
    return run(problem, inputs);
  }

  void check(const Problem& problem) const {
    SCOPED_TRACE(testing::Message()
                 << to_string(problem.dtype) << ", heads of " << problem.heads.size);
    const Inputs inputs = random_inputs(problem);
    const Results results = run_here(problem, inputs);
    const Reference reference(problem, inputs, results.out);
    expect_within("out", results.out, reference.out, problem.dtype);
    expect_within("log_sum_exp", results.log_sum_exp, reference.log_sum_exp, DType::fp32);
    expect_within("dqkv", results.dqkv, reference.dqkv, problem.dtype);
  }
};

TEST_P(AttentionTiles, LengthsOneOffEachBoundary) {
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    for (const int size : {64, 128}) {
      check({dtype, {1, 1, size}, {15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129}});
    }
  }
  check({DType::bf16, {1, 1, 256}, {15, 17, 31, 32, 33, 63, 64, 65, 129}});
  check({DType::fp32, {1, 1, 24}, {15, 16, 17, 31, 32, 33, 63, 64, 65}});
}

TEST_P(AttentionTiles, GroupsOfHeadsOverSeveralTiles) {
  check({DType::bf16, {4, 2, 128}, {257}});
  check({DType::fp16, {3, 1, 64}, {255, 2}});
  check({DType::fp16, {1, 1, 128}, {385}});
  check({DType::bf16, {2, 2, 64}, {256}});
  check({DType::fp16, {4, 2, 256}, {131}});
  check({DType::fp32, {6, 2, 16}, {100, 3}});
}

TEST_P(AttentionTiles, EmptyAndOneTokenSequences) {
  for (const int size : {8, 64, 128, 256}) {
    check({DType::bf16, {2, 1, size}, {0, 0, 1, 0, 127, 1, 1, 0, 5, 0}});
    check({DType::bf16, {2, 1, size}, {1}});
    check({DType::bf16, {2, 1, size}, {0, 0}});
  }
}

TEST_P(AttentionTiles, ScoresInTheHundreds) {
  check({.dtype = DType::bf16, .heads = {2, 1, 64}, .lengths = {140, 1}, .spread = 12});
  check({.dtype = DType::fp16, .heads = {2, 1, 128}, .lengths = {140, 1}, .spread = 12});
  check({.dtype = DType::fp32, .heads = {2, 1, 32}, .lengths = {70, 1}, .spread = 12});
}

TEST_P(AttentionTiles, OddHeadsAndUnalignedTensors) {
  check({DType::fp16, {2, 1, 1}, {35}});
  check({DType::bf16, {2, 1, 37}, {35}});
  check({DType::fp32, {2, 1, 256}, {35}});
  check({.dtype = DType::bf16, .heads = {2, 1, 64}, .lengths = {35}, .shift = 1});
}

// Which also shows that its place among the tiles, and a second run, change no bit.
TEST_P(AttentionTiles, ASequenceIgnoresNeighboursThatHoldNaN) {
  constexpr int kBefore = 37;
  constexpr int kLength = 133;
  const auto surround = [](std::vector<float> rows) {
    const std::size_t padding = rows.size() / kLength * kBefore;
    rows.insert(rows.begin(), padding, NAN);
    rows.insert(rows.end(), padding, NAN);
    return rows;
  };
  const auto middle = [](const std::vector<float>& rows) {
    const std::int64_t padding = std::ssize(rows) / (kLength + 2 * kBefore) * kBefore;
    return std::vector(rows.begin() + padding, rows.end() - padding);
  };
  for (const int size : {16, 64, 128, 256}) {
    Problem problem{DType::bf16, {2, 1, size}, {kLength}};
    const Inputs inputs = random_inputs(problem);
    const Results alone = run_here(problem, inputs);
    problem.lengths = {kBefore, kLength, kBefore};
    const Results among = run_here(problem, {surround(inputs.qkv), surround(inputs.dout)});
    EXPECT_EQ(middle(among.out), alone.out) << size;
    EXPECT_EQ(middle(among.dqkv), alone.dqkv) << size;
  }
}

INSTANTIATE_ON_EACH_DEVICE(AttentionTiles);

}  // namespace
}  // namespace rondo
