#include "rondo/tests/kernels/cases.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/random.h"
#include "rondo/kernels/decoder_ops.h"
#include "rondo/tests/support/devices.h"

namespace rondo::test {
namespace {

Tensor optional(const Tensors& inputs, std::size_t i) {
  return i < inputs.size() ? inputs[i] : Tensor();
}

Tensor on_device(const Indices& indices) { return upload(Tensor::from(indices)); }

Indices random_indices(std::int64_t count, std::int64_t limit) {
  Indices indices(count);
  for (std::int64_t i = 0; i < count; ++i)
    indices[i] = static_cast<std::int32_t>((noise(7, i) + 1) / 2 * limit);
  return indices;
}

Case cpu_only(Case large) {
  large.cpu_only = true;
  return large;
}

Case add_case(const std::string& name, const Shape& shape) {
  return {"add_" + name,
          {{shape}, weight(shape)},
          [](const Tensors& in) { return Tensors{add(in[0], in[1])}; },
          reference::add};
}

void add_arithmetic_cases(std::vector<Case>& cases, const std::string& name, const Shape& shape,
                          bool is_large = false) {
  const auto unary = [&](const std::string& op, const std::function<Tensor(const Tensor&)>& run,
                         const std::function<Solution(const Problem&)>& solve,
                         double amplitude = 1) {
    cases.push_back({.name = op + '_' + name,
                     .inputs = {{shape, amplitude}},
                     .run = [=](const Tensors& in) { return Tensors{run(in[0])}; },
                     .solve = solve,
                     .cpu_only = is_large});
  };
  const auto scaled_by = [](const std::function<double(std::int64_t)>& factor_of) {
    return [=](const Problem& problem) { return reference::scale(problem, factor_of); };
  };
  // The first key that a context draws.
  const auto mask = [key = RandomKey().child(0)](std::int64_t i) {
    return key.words(i / 4)[i % 4] * 0x1p-32 < 0.3 ? 0 : 1 / 0.7;
  };
  unary(
      "dropout", [](const Tensor& x) { return dropout(x, 0.3); }, scaled_by(mask));
  unary(
      "sum", [](const Tensor& x) { return sum(x); },
      [](const Problem& problem) { return reference::sum(problem, 1); });
  if (is_large) return;

  const std::vector<Input> pair{{shape}, weight(shape)};
  cases.push_back({"sub_" + name, pair,
                   [](const Tensors& in) { return Tensors{sub(in[0], in[1])}; }, reference::sub});
  cases.push_back({"mul_" + name, pair,
                   [](const Tensors& in) { return Tensors{mul(in[0], in[1])}; }, reference::mul});
  unary(
      "mul_by_number", [](const Tensor& x) { return mul(x, -0.3); },
      scaled_by([](std::int64_t) { return -0.3; }));
  unary(
      "to_dtype", [](const Tensor& x) { return to_dtype(x, DType::fp32); },
      scaled_by([](std::int64_t) { return 1.0; }));
  unary("log_sigmoid", log_sigmoid, reference::log_sigmoid, 16);
  if (const auto count = static_cast<double>(numel(shape)); count > 0)
    unary(
        "mean", [](const Tensor& x) { return mean(x); },
        [=](const Problem& problem) { return reference::sum(problem, count); });
}

Case linear_case(const std::string& name, const Shape& x, std::int64_t out, bool bias = false) {
  std::vector<Input> inputs{{x}, weight({out, x.back()})};
  if (bias) inputs.push_back(weight({out}));
  return {"linear_" + name, inputs,
          [](const Tensors& in) { return Tensors{linear(in[0], in[1], optional(in, 2))}; },
          reference::linear};
}

Case embedding_case(const std::string& name, const Shape& table, std::int64_t count) {
  const Indices ids = random_indices(count, table[0]);
  return {"embedding_" + name,
          {weight(table)},
          [=](const Tensors& in) { return Tensors{embedding(in[0], on_device(ids))}; },
          [=](const Problem& problem) { return reference::embedding(problem, ids); }};
}

enum class Norm { plain, with_sum, with_residual };

Case rms_norm_case(const std::string& name, const Input& x, Norm kind) {
  constexpr float kEps = 1e-5F;
  std::vector<Input> inputs{x, weight({x.shape.back()})};
  if (kind == Norm::with_residual) inputs.push_back(x);
  const auto run = [=](const Tensors& in) {
    if (kind == Norm::plain) return Tensors{rms_norm(in[0], in[1], kEps)};
    const ResidualNorm result = residual_rms_norm(in[0], optional(in, 2), in[1], kEps);
    return Tensors{result.normed, result.sum};
  };
  return {"rms_norm_" + name, inputs, run, [=](const Problem& problem) {
            return reference::rms_norm(problem, kEps, kind != Norm::plain);
          }};
}

Case swiglu_case(const std::string& name, const Shape& shape, double amplitude = 4) {
  return {"swiglu_" + name,
          {{shape, amplitude}},
          [](const Tensors& in) { return Tensors{swiglu(in[0])}; },
          reference::swiglu};
}

struct Rope {
  std::int64_t tokens;
  Heads heads;
  bool norms = false;
  std::int64_t max_position = 100;
  float scale = 1;
};

Case rope_case(const std::string& name, const Rope& rope) {
  const Indices positions = random_indices(rope.tokens, rope.max_position);
  std::vector<float> frequencies(rope.heads.size / 2);
  for (std::size_t i = 0; i < frequencies.size(); ++i)
    frequencies[i] = static_cast<float>(std::pow(1e4, -2.0 * i / rope.heads.size));
  std::vector<Input> inputs{{{rope.tokens, rope.heads.qkv_width()}}};
  if (rope.norms) inputs.resize(3, weight({rope.heads.size}));
  const auto run = [=](const Tensors& in) {
    const RopeOptions options{frequencies, rope.scale, optional(in, 1), optional(in, 2), 1e-3F};
    return Tensors{qk_norm_rope(in[0], on_device(positions), rope.heads, options)};
  };
  return {"qk_norm_rope_" + name, inputs, run, [=](const Problem& problem) {
            const RopeOptions options{frequencies, rope.scale, {}, {}, 1e-3F};
            return reference::qk_norm_rope(problem, positions, rope.heads, options);
          }};
}

// Scores have a standard deviation of amplitude^2 / 3.
Case attention_case(const std::string& name, const Indices& lengths, Heads heads,
                    double amplitude = 2, std::int64_t window = 0, bool has_sinks = false) {
  Indices offsets{0};
  for (const std::int32_t length : lengths) offsets.push_back(offsets.back() + length);
  const std::int64_t longest = *std::max_element(lengths.begin(), lengths.end());
  std::vector<Input> inputs = {{.shape = {offsets.back(), heads.qkv_width()},
                                .amplitude = amplitude,
                                .is_coarse = amplitude > 2}};
  if (has_sinks) inputs.push_back({{heads.query}, 4, /*is_weight=*/true});
  return {
      "attention_" + name, inputs,
      [=](const Tensors& in) {
        return Tensors{
            attend(in[0], on_device(offsets), longest, heads, {window, optional(in, 1)})};
      },
      [=](const Problem& problem) { return reference::attention(problem, offsets, heads, window); },
      // Backward reads the rounded output, and tensor cores take the scores' gradient rounded.
      2};
}

struct Head {
  std::int64_t tokens, labels, width, classes;
  double amplitude = 1;
};

Indices rows_of(const Head& head) {
  Indices rows(head.labels);
  for (std::int64_t i = 0; i < head.labels; ++i)
    rows[i] = head.tokens - 1 - i * head.tokens / head.labels;
  return rows;
}

// The logits are stored in the dtype. Coarse inputs let the reference round them the same way.
Case cross_entropy_case(const std::string& name, const Head& head, bool is_final) {
  const Indices rows = rows_of(head);
  const Indices targets = random_indices(head.labels, head.classes);
  const CrossEntropyOptions options{.scale = 3.0F, .is_final = is_final};
  return {"cross_entropy_" + name + (is_final ? "_final" : ""),
          {{.shape = {head.tokens, head.width}, .amplitude = head.amplitude, .is_coarse = true},
           {.shape = {head.classes, head.width}, .is_weight = true, .is_coarse = true}},
          [=](const Tensors& in) {
            return Tensors{
                linear_cross_entropy(in[0], in[1], on_device(rows), on_device(targets), options)};
          },
          [=](const Problem& problem) {
            return reference::linear_cross_entropy(problem, rows, targets, options.scale);
          },
          1,  // the logits' gradient
          is_final};
}

// Each row alone is a cross-entropy, scaled by its own gradient.
Case row_losses_case(const std::string& name, const Head& head) {
  Case test = cross_entropy_case(name, head, /*is_final=*/false);
  const Indices rows = rows_of(head);
  const Indices targets = random_indices(head.labels, head.classes);
  test.name = "row_losses_" + name;
  test.run = [=](const Tensors& in) {
    return Tensors{linear_row_losses(in[0], in[1], on_device(rows), on_device(targets))};
  };
  test.solve = [=](const Problem& problem) {
    Solution all(problem, {{head.labels}});
    const Problem of_one{problem.dtype, problem.inputs, /*is_loss=*/true};
    for (std::int64_t i = 0; i < head.labels; ++i) {
      const Solution one = reference::linear_cross_entropy(of_one, {rows[i]}, {targets[i]}, 1);
      all.outputs[0][i] = one.outputs[0][0];
      for (std::size_t input = 0; input < 2; ++input) {
        for (std::int64_t at = 0; at < one.gradients[input].size(); ++at)
          all.gradients[input][at] += one.gradients[input][at] * problem.upstream(0, i);
      }
    }
    return all;
  };
  return test;
}

std::vector<Case> make_cases() {
  std::vector<Case> cases{
      add_case("empty", {0, 4}),
      add_case("one", {1}),
      add_case("no_dimension", {}),
      add_case("odd", {3, 5, 71}),

      linear_case("no_rows", {0, 8}, 4, true),
      linear_case("no_inputs", {3, 0}, 4),
      linear_case("only_bias", {3, 0}, 4, true),
      linear_case("no_outputs", {3, 4}, 0, true),
      linear_case("one", {1, 1}, 1, true),
      linear_case("odd", {2, 7, 13}, 19),
      linear_case("aligned_bias", {32, 64}, 48, true),
      linear_case("many_rows_bias", {4200, 3}, 11, true),
      linear_case("small_bias", {3, 2}, 5, true),
      linear_case("wide_bias", {9, 2}, 523, true),
      cpu_only(linear_case("many_tiles", {270, 261}, 259)),

      embedding_case("no_ids", {5, 8}, 0),
      embedding_case("one", {1, 1}, 1),
      embedding_case("small", {4, 3}, 7),
      embedding_case("repeated_ids", {7, 33}, 300),
      embedding_case("wide", {50, 520}, 70),
      embedding_case("wider_than_a_block", {5, 1030}, 20),
      embedding_case("many_ids", {700, 3}, 4200),

      rms_norm_case("no_rows", {{0, 8}}, Norm::with_residual),
      rms_norm_case("one", {{1, 1}}, Norm::plain),
      rms_norm_case("odd", {{2, 5, 37}}, Norm::plain),
      rms_norm_case("near_eps", {{3, 64}, 1.0 / 256}, Norm::plain),
      rms_norm_case("squares_beyond_fp16", {{3, 64}, 1024}, Norm::plain),
      rms_norm_case("passing_x_on", {{9, 40}}, Norm::with_sum),
      rms_norm_case("small_residual", {{2, 5}}, Norm::with_residual),
      rms_norm_case("residual_odd", {{11, 131}}, Norm::with_residual),
      rms_norm_case("residual_wide", {{9, 5120}}, Norm::with_residual),
      rms_norm_case("wider_than_a_block", {{2, 8203}}, Norm::with_residual),
      rms_norm_case("many_rows", {{4200, 9}}, Norm::plain),

      swiglu_case("no_rows", {0, 8}),
      swiglu_case("one", {2}),
      swiglu_case("odd", {3, 5, 74}),
      swiglu_case("wide", {33, 2080}),
      swiglu_case("saturated", {8, 128}, 128),

      rope_case("no_tokens", {0, {2, 1, 16}, true}),
      rope_case("one_pair", {1, {1, 1, 2}, true}),
      rope_case("odd_pairs", {5, {3, 1, 6}}),
      rope_case("scaled", {7, {4, 2, 16}, false, 100, 1.25F}),
      rope_case("large_positions", {9, {2, 2, 64}, false, 1 << 25}),
      rope_case("many_tokens", {600, {2, 1, 16}, true}),
      rope_case("many_heads", {5, {32, 8, 128}, true, 131072}),

      attention_case("no_tokens", {0}, {2, 1, 16}),
      attention_case("one_token", {1}, {1, 1, 1}),
      attention_case("odd_head", {9, 30}, {3, 1, 7}),
      attention_case("empty_sequences", {0, 5, 0, 0, 1, 18, 0}, {4, 2, 64}),
      attention_case("tile_edges", {63, 64, 65}, {1, 1, 64}),
      attention_case("long_grouped", {3, 290}, {4, 2, 16}),
      attention_case("long_64", {200}, {2, 1, 64}),
      attention_case("long_128", {140}, {2, 1, 128}),
      attention_case("scores_beyond_exp", {80}, {2, 2, 64}, 12),
      attention_case("sinks", {0, 9, 30}, {3, 1, 7}, 2, 0, true),
      attention_case("window_of_one", {5, 40}, {2, 1, 16}, 2, 1),
      attention_case("window_and_sinks_64", {3, 270}, {2, 1, 64}, 2, 70, true),
      attention_case("window_128", {170}, {1, 1, 128}, 2, 9),
      attention_case("long_256", {1, 140}, {2, 1, 256}),
      cpu_only(attention_case("window_over_blocks", {700, 129}, {2, 1, 3}, 2, 129, true)),
      cpu_only(attention_case("large_blocks", {450, 330}, {8, 8, 2})),
      cpu_only(attention_case("many_blocks", {700, 129}, {2, 1, 3})),
  };
  add_arithmetic_cases(cases, "empty", {0, 4});
  add_arithmetic_cases(cases, "no_dimension", {});
  add_arithmetic_cases(cases, "small", {19}, true);
  add_arithmetic_cases(cases, "odd", {3, 5, 571});
  add_arithmetic_cases(cases, "several_pieces", {33001}, true);
  for (const int size : {16, 40, 64, 80, 128, 256}) {
    const std::string name = "head_" + std::to_string(size);
    cases.push_back(rope_case("norms_" + name, {10, {4, 2, size}, true, 40000, 1.125F}));
    cases.push_back(attention_case(name, {70, 11}, {2, 1, size}));
  }
  for (const bool is_final : {false, true}) {
    cases.push_back(cross_entropy_case("no_labels", {4, 0, 8, 10}, is_final));
    cases.push_back(cross_entropy_case("one_class", {1, 1, 1, 1}, is_final));
    cases.push_back(cross_entropy_case("odd", {13, 7, 19, 101}, is_final));
    cases.push_back(cross_entropy_case("three_chunks", {170, 150, 16, 40}, is_final));
    cases.push_back(cross_entropy_case("many_classes", {9, 9, 8, 4099}, is_final));
    cases.push_back(cross_entropy_case("wider_than_a_block", {2, 2, 2, 17001}, is_final));
    cases.push_back(cross_entropy_case("logits_beyond_exp", {6, 5, 16, 24, 64}, is_final));
  }
  cases.push_back(row_losses_case("no_labels", {4, 0, 8, 10}));
  cases.push_back(row_losses_case("odd", {13, 7, 19, 101}));
  cases.push_back(row_losses_case("three_chunks", {170, 150, 16, 40}));
  for (const Case& test : layer_cases()) cases.push_back(test);
  for (const Case& test : expert_cases()) cases.push_back(test);
  for (const Case& test : delta_cases()) cases.push_back(test);
  return cases;
}

}  // namespace

const std::vector<Case>& all_cases() {
  static const std::vector<Case> cases = make_cases();
  return cases;
}

}  // namespace rondo::test
