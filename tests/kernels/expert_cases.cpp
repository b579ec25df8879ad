// The cases of the mixtures' ops and of LoRA's, each with its plain loop.

#include <algorithm>
#include <cmath>

#include "rondo/kernels/decoder_ops.h"
#include "rondo/tests/kernels/cases.h"
#include "rondo/tests/support/devices.h"

namespace rondo::test {
namespace {

// The last expert gets no token, if the others are enough.
struct Choices {
  Choices(std::int64_t token_count, std::int64_t expert_count, std::int64_t per_token)
      : tokens(token_count), experts(expert_count), count(per_token) {
    const std::int64_t used = std::max(count, experts - 1);
    for (std::int64_t token = 0; token < tokens; ++token) {
      const auto first = static_cast<std::int64_t>(std::pow(noise(3, token), 2) * used);
      for (std::int64_t j = 0; j < count; ++j)
        chosen.push_back(static_cast<std::int32_t>((first + count - j) % used));
    }
    for (std::int64_t i = 0; i < std::ssize(chosen); ++i) copies.emplace_back(chosen[i], i / count);
    std::ranges::sort(copies);
  }

  Routing on_device() const {
    return route(upload(Tensor::from(chosen, {tokens, count})), experts);
  }
  std::int64_t size() const { return tokens * count; }

  std::int64_t tokens, experts, count;
  Indices chosen;
  /// The expert and the token of each.
  std::vector<std::pair<std::int64_t, std::int64_t>> copies;
};

enum class Extra { none, bias, onto };

Case grouped_case(const std::string& name, const Choices& choices, std::int64_t in,
                  std::int64_t out, bool inputs_first, Extra extra) {
  std::vector<Input> inputs = {
      {{choices.size(), in}},
      weight(inputs_first ? Shape{choices.experts, in, out} : Shape{choices.experts * out, in})};
  if (extra == Extra::bias) inputs.push_back(weight({choices.experts, out}));
  if (extra == Extra::onto) inputs.push_back({{choices.size(), out}});
  const auto run = [=](const Tensors& x) {
    return Tensors{expert_linear(x[0], choices.on_device(), x[1],
                                 {inputs_first, extra == Extra::bias ? x[2] : Tensor(),
                                  extra == Extra::onto ? x[2] : Tensor()})};
  };
  const auto solve = [=](const Problem& problem) {
    const std::vector<Array>& x = problem.inputs;
    Solution solution(problem, {{choices.size(), out}});
    for (std::int64_t at = 0; at < choices.size() * out; ++at) {
      const std::int64_t row = at / out;
      const std::int64_t expert = choices.copies[row].first;
      const double dy = problem.upstream(0, at);
      for (std::int64_t i = 0; i < in; ++i) {
        const std::int64_t w =
            expert * in * out + (inputs_first ? i * out + at % out : at % out * in + i);
        solution.outputs[0][at] += x[0][row * in + i] * x[1][w];
        solution.gradients[0][row * in + i] += x[1][w] * dy;
        solution.gradients[1][w] += x[0][row * in + i] * dy;
      }
      if (extra == Extra::none) continue;
      const std::int64_t term = extra == Extra::bias ? expert * out + at % out : at;
      solution.outputs[0][at] += x[2][term];
      solution.gradients[2][term] += dy;
    }
    return solution;
  };
  return {"expert_linear_" + name, inputs, run, solve};
}

Case gate_case(const std::string& name, const Choices& choices, std::int64_t width, Gate gate) {
  const bool is_clamped = gate == Gate::clamped;
  const auto run = [=](const Tensors& x) {
    return Tensors{expert_gate(x[0], choices.on_device(), to_dtype(x[1], DType::fp32), gate)};
  };
  const auto solve = [=](const Problem& problem) {
    Solution solution(problem, {{choices.size(), width}});
    for (std::int64_t at = 0; at < choices.size() * width; ++at) {
      const auto [expert, token] = choices.copies[at / width];
      const std::int64_t of_weight = token * choices.experts + expert;
      const std::int64_t of_gate = is_clamped ? 2 * at : at / width * width + at;
      const std::int64_t of_up = of_gate + (is_clamped ? 1 : width);
      const double raw_gate = problem.inputs[0][of_gate].value;
      const double raw_up = problem.inputs[0][of_up].value;
      const double g = is_clamped ? std::min(raw_gate, 7.0) : raw_gate;
      const Real u = is_clamped ? Real(std::clamp(raw_up, -7.0, 7.0)) + 1 : raw_up;
      const double sharp = is_clamped ? 1.702 * g : g;
      const double opening = 1 / (1 + std::exp(-sharp));
      const Real factor = problem.inputs[1][of_weight];
      const double dy = problem.upstream(0, at);
      solution.outputs[0][at] = u * factor * (g * opening);
      solution.gradients[1][of_weight] += u * (dy * g * opening);
      if (g == raw_gate)
        solution.gradients[0][of_gate] =
            u * factor * (dy * opening) * (Real(1) + (Real(1) - opening) * sharp);
      if (!is_clamped || std::abs(raw_up) <= 7)
        solution.gradients[0][of_up] = factor * (dy * g * opening);
    }
    return solution;
  };
  return {"expert_gate_" + name,
          {{{choices.size(), 2 * width}, 10}, {{choices.tokens, choices.experts}}},
          run,
          solve};
}

// Both directions: tokens to copies, and other copies onto a residual.
Case spread_case(const std::string& name, const Choices& choices, std::int64_t width) {
  const Shape of_tokens = {choices.tokens, width};
  const Shape of_copies = {choices.size(), width};
  const auto run = [=](const Tensors& x) {
    const Routing routing = choices.on_device();
    return Tensors{spread_to_experts(x[0], routing), collect_from_experts(x[1], routing, x[2])};
  };
  const auto solve = [=](const Problem& problem) {
    Solution solution(problem, {of_copies, of_tokens});
    solution.outputs[1] = problem.inputs[2];
    for (std::int64_t at = 0; at < choices.size() * width; ++at) {
      const std::int64_t own = choices.copies[at / width].second * width + at % width;
      solution.outputs[0][at] = problem.inputs[0][own];
      solution.gradients[0][own] += problem.upstream(0, at);
      solution.outputs[1][own] += problem.inputs[1][at];
      solution.gradients[1][at] = solution.gradients[2][own] = problem.upstream(1, own);
    }
    return solution;
  };
  return {"spread_and_collect_" + name, {{of_tokens}, {of_copies}, {of_tokens}}, run, solve};
}

Case low_rank_case(const std::string& name, const Shape& y, std::int64_t first, const Shape& up) {
  const std::int64_t rank = up[1];
  const auto solve = [=](const Problem& problem) {
    const std::vector<Array>& x = problem.inputs;
    Solution solution(problem, {y});
    solution.outputs[0] = x[0];
    for (std::int64_t at = 0; at < numel(y); ++at) {
      const Real dy = solution.gradients[0][at] = problem.upstream(0, at);
      const std::int64_t column = at % y[1] - first;
      for (std::int64_t r = 0; column >= 0 && column < up[0] && r < rank; ++r) {
        solution.outputs[0][at] += x[1][at / y[1] * rank + r] * x[2][column * rank + r];
        solution.gradients[1][at / y[1] * rank + r] += dy * x[2][column * rank + r];
        solution.gradients[2][column * rank + r] += dy * x[1][at / y[1] * rank + r];
      }
    }
    return solution;
  };
  return {"add_low_rank_" + name,
          {{y}, {{y[0], rank}}, weight(up)},
          [=](const Tensors& x) { return Tensors{add_low_rank(x[0], first, x[1], x[2])}; },
          solve};
}

}  // namespace

std::vector<Case> expert_cases() {
  const Choices none(0, 3, 2);
  const Choices few(7, 4, 2);
  const Choices many(150, 4, 2);  // a group of more than one tile
  std::vector<Case> cases = {grouped_case("no_tokens", none, 8, 8, false, Extra::bias),
                             grouped_case("one", {1, 1, 1}, 1, 1, false, Extra::none),
                             grouped_case("odd", few, 37, 35, false, Extra::bias),
                             grouped_case("odd_inputs_first", few, 3, 33, true, Extra::onto),
                             grouped_case("wide", few, 136, 200, false, Extra::onto),
                             grouped_case("wide_inputs_first", few, 200, 136, true, Extra::bias),
                             grouped_case("tall", many, 16, 24, false, Extra::none),
                             grouped_case("tall_inputs_first", many, 8, 16, true, Extra::bias),
                             grouped_case("many_tiles", {1100, 2, 1}, 5, 300, false, Extra::bias),
                             gate_case("no_tokens", none, 4, Gate::plain),
                             gate_case("odd", few, 13, Gate::plain),
                             gate_case("clamped_odd", few, 13, Gate::clamped),
                             gate_case("wide", few, 296, Gate::plain),
                             gate_case("clamped_wide", few, 296, Gate::clamped),
                             spread_case("no_tokens", none, 4),
                             spread_case("odd", few, 13),
                             spread_case("many", {300, 40, 3}, 16),
                             low_rank_case("no_rows", {0, 5}, 1, {3, 2}),
                             low_rank_case("odd", {9, 23}, 3, {17, 3}),
                             low_rank_case("aligned", {40, 192}, 64, {128, 16})};
  for (Case& test : cases) test.cpu_only = test.name.ends_with("many_tiles");
  return cases;
}

}  // namespace rondo::test
