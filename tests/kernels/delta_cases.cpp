// The cases of a DeltaNet's ops, each with a plain loop over the tokens.

#include <cmath>
#include <numeric>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/tests/kernels/cases.h"
#include "rondo/tests/support/devices.h"

namespace rondo::test {
namespace {

using Numbers = std::vector<double>;

Indices offsets_of(const Indices& lengths) {
  Indices offsets{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(offsets));
  return offsets;
}

Case short_conv_case(const std::string& name, const Indices& lengths, std::int64_t width,
                     std::int64_t taps) {
  Indices positions;
  for (const std::int32_t length : lengths) {
    for (std::int32_t i = 0; i < length; ++i) positions.push_back(i);
  }
  const Shape shape = {std::ssize(positions), width};
  const auto solve = [=](const Problem& problem) {
    const std::vector<Array>& x = problem.inputs;
    Solution solution(problem, {shape});
    for (std::int64_t at = 0; at < numel(shape); ++at) {
      for (std::int64_t lag = 0; lag < taps && lag <= positions[at / width]; ++lag) {
        const std::int64_t tap = (taps - 1 - lag) * width + at % width;
        solution.outputs[0][at] += x[0][at - lag * width] * x[1][tap];
        solution.gradients[0][at - lag * width] += x[1][tap] * problem.upstream(0, at);
        solution.gradients[1][tap] += x[0][at - lag * width] * problem.upstream(0, at);
      }
    }
    return solution;
  };
  return {"short_conv_" + name,
          {{shape}, {.shape = {taps, width}, .is_weight = true}},
          [=](const Tensors& x) {
            return Tensors{short_conv(x[0], x[1], upload(Tensor::from(positions)))};
          },
          solve};
}

// One value head of one sequence. Of the inputs a and b, the log-decay is -rate a^2 and beta is
// (b + 1) / 2.
class Recurrence {
 public:
  Recurrence(const Problem& problem, DeltaHeads heads, double rate, int head, Solution& solution)
      : problem_(problem),
        heads_(heads),
        rate_(rate),
        head_(head),
        dk_(heads.key_size),
        dv_(heads.value_size),
        solution_(solution) {}

  void run(std::int64_t begin, std::int64_t end) {
    std::vector<Step> steps;
    Numbers state(dk_ * dv_);
    for (std::int64_t token = begin; token < end; ++token) steps.push_back(forward(token, state));
    Numbers dstate(dk_ * dv_);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) backward(*step, dstate);
  }

 private:
  struct Unit {
    std::int64_t first;
    double inverse_length;
    Numbers values;
  };
  struct Step {
    std::int64_t gate, value, out;
    Unit q, k;
    double decay, beta;
    Numbers decayed, miss, after;
  };

  double input(int which, std::int64_t at) const { return problem_.inputs[which][at].value; }

  Unit normalized(std::int64_t first) const {
    double squares = 1e-6;
    for (std::int64_t r = 0; r < dk_; ++r) squares += std::pow(input(0, first + r), 2);
    Unit unit{first, 1 / std::sqrt(squares), Numbers(dk_)};
    for (std::int64_t r = 0; r < dk_; ++r)
      unit.values[r] = input(0, first + r) * unit.inverse_length;
    return unit;
  }

  void add_gradient(const Unit& unit, const Numbers& gradient) {
    const double along =
        std::inner_product(gradient.begin(), gradient.end(), unit.values.begin(), 0.0);
    for (std::int64_t r = 0; r < dk_; ++r)
      solution_.gradients[0][unit.first + r] +=
          (Real(gradient[r]) - along * unit.values[r]) * unit.inverse_length;
  }

  Step forward(std::int64_t token, Numbers& state) {
    const std::int64_t row = token * heads_.qkv_width();
    const std::int64_t query = row + head_ / (heads_.value / heads_.key) * dk_;
    const std::int64_t gate = token * heads_.value + head_;
    Step step{gate,
              row + 2 * heads_.key_width() + head_ * dv_,
              gate * dv_,
              normalized(query),
              normalized(query + heads_.key_width()),
              std::exp(-rate_ * std::pow(input(1, gate), 2)),
              (input(2, gate) + 1) / 2};
    for (double& element : state) element *= step.decay;
    step.decayed = state;
    for (std::int64_t c = 0; c < dv_; ++c) {
      double& miss = step.miss.emplace_back(input(0, step.value + c));
      for (std::int64_t r = 0; r < dk_; ++r) miss -= step.k.values[r] * state[r * dv_ + c];
      for (std::int64_t r = 0; r < dk_; ++r) {
        state[r * dv_ + c] += step.beta * step.k.values[r] * miss;
        solution_.outputs[0][step.out + c] +=
            step.q.values[r] * state[r * dv_ + c] / std::sqrt(dk_);
      }
    }
    step.after = state;
    return step;
  }

  void backward(const Step& step, Numbers& dstate) {
    Numbers dq(dk_);
    Numbers dk(dk_);
    for (std::int64_t c = 0; c < dv_; ++c) {
      const double dy = problem_.upstream(0, step.out + c) / std::sqrt(dk_);
      double dnew = 0;
      for (std::int64_t r = 0; r < dk_; ++r) {
        dq[r] += dy * step.after[r * dv_ + c];
        dstate[r * dv_ + c] += dy * step.q.values[r];
        dnew += dstate[r * dv_ + c] * step.k.values[r];
      }
      solution_.gradients[0][step.value + c] = dnew * step.beta;
      solution_.gradients[2][step.gate] += dnew * step.miss[c] / 2;
      for (std::int64_t r = 0; r < dk_; ++r) {
        double& own = dstate[r * dv_ + c];
        dk[r] += step.beta * (own * step.miss[c] - dnew * step.decayed[r * dv_ + c]);
        own -= step.beta * dnew * step.k.values[r];
        solution_.gradients[1][step.gate] +=
            own * step.decayed[r * dv_ + c] * -2 * rate_ * input(1, step.gate);
        own *= step.decay;
      }
    }
    add_gradient(step.q, dq);
    add_gradient(step.k, dk);
  }

  const Problem& problem_;
  DeltaHeads heads_;
  double rate_;
  std::int64_t head_, dk_, dv_;
  Solution& solution_;
};

// A chunk's sums have terms from all its tokens, so each element errs like a typical one.
void add_typical_terms(Array& array, const Array& like, double factor = 1) {
  double squares = 0;
  for (const Real& element : like.values) squares += element.squares;
  for (Real& element : array.values)
    element.squares += factor * factor * squares / static_cast<double>(like.size());
}

Case delta_rule_case(const std::string& name, const Indices& lengths, DeltaHeads heads,
                     double rate = 0.1) {
  const Indices offsets = offsets_of(lengths);
  const std::int64_t tokens = offsets.back();
  const auto run = [=](const Tensors& x) {
    const Tensor a = to_dtype(x[1], DType::fp32);
    return Tensors{delta_rule(x[0], a * a * -rate, (to_dtype(x[2], DType::fp32) + 1.0) * 0.5,
                              upload(Tensor::from(offsets)), heads)};
  };
  const auto solve = [=](const Problem& problem) {
    Solution solution(problem, {{tokens, heads.value_width()}});
    for (std::size_t i = 0; i < lengths.size() * heads.value; ++i) {
      const std::size_t sequence = i / heads.value;
      Recurrence(problem, heads, rate, static_cast<int>(i % heads.value), solution)
          .run(offsets[sequence], offsets[sequence + 1]);
    }
    add_typical_terms(solution.gradients[1], solution.gradients[2], rate);
    for (Array& gradient : solution.gradients) add_typical_terms(gradient, gradient);
    add_typical_terms(solution.outputs[0], solution.outputs[0]);
    return solution;
  };
  // Value heads that share a key head round their parts of its gradient.
  return {"delta_rule_" + name,
          {{{tokens, heads.qkv_width()}}, {{tokens, heads.value}}, {{tokens, heads.value}}},
          run,
          solve,
          heads.key == heads.value ? 0 : 1};
}

}  // namespace

std::vector<Case> delta_cases() {
  std::vector<Case> cases = {short_conv_case("no_tokens", {}, 4, 4),
                             short_conv_case("one_tap", {3}, 1, 1),
                             short_conv_case("odd", {1, 2, 9, 3, 0, 4}, 37, 4),
                             short_conv_case("wide", {5, 2}, 1032, 3),
                             short_conv_case("many_tokens", {700, 1, 333}, 8, 4),
                             delta_rule_case("no_tokens", {0}, {1, 1, 4, 4}),
                             delta_rule_case("one_token", {1}, {1, 1, 2, 1}),
                             delta_rule_case("odd", {3, 0, 18, 1}, {2, 4, 7, 5}),
                             delta_rule_case("chunk_edges", {63, 64, 65}, {1, 1, 8, 3}),
                             delta_rule_case("long_memory", {135}, {1, 1, 16, 4}, 0.001),
                             delta_rule_case("short_memory", {70}, {1, 1, 4, 4}, 6),
                             delta_rule_case("wider_than_a_tile", {5}, {1, 1, 70, 130}),
                             delta_rule_case("more_than_the_teams", Indices(13, 1), {10, 10, 2, 1}),
                             delta_rule_case("true_size", {150, 7}, {1, 2, 128, 128})};
  cases.back().cpu_only = true;
  return cases;
}

}  // namespace rondo::test
