#include "rondo/tests/kernels/reference.h"

#include <algorithm>
#include <cmath>

namespace rondo::test {
namespace {

struct Format {
  int digits, min_exponent, max_exponent;  // as in std::numeric_limits
};

Format format_of(DType dtype) {
  if (dtype == DType::fp16) return {11, -13, 16};
  return {dtype == DType::bf16 ? 8 : 24, -125, 128};
}

Real dot(const Real* a, const Real* b, std::int64_t size) {
  Real sum;
  for (std::int64_t i = 0; i < size; ++i) sum += a[i] * b[i];
  return sum;
}

void add_scaled(Real* sum, Real factor, const Real* terms, std::int64_t size) {
  for (std::int64_t i = 0; i < size; ++i) sum[i] += factor * terms[i];
}

Array upstream_of(const Problem& problem, const Solution& solution, std::size_t output = 0) {
  Array upstream(solution.outputs[output].shape);
  for (std::int64_t i = 0; i < upstream.size(); ++i) upstream[i] = problem.upstream(output, i);
  return upstream;
}

Shape with_last(Shape shape, std::int64_t last) {
  shape.back() = last;
  return shape;
}

double log_sum_exp(const std::vector<double>& values) {
  const double largest = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (const double value : values) sum += std::exp(value - largest);
  return largest + std::log(sum);
}

// RMSNorm of one row. Adds to dx and dweight.
void norm_row(const Real* x, const Array& weight, double eps, const Real* dy, Real* y, Real* dx,
              Array& dweight) {
  const std::int64_t width = weight.size();
  const double scale = 1 / std::sqrt(dot(x, x, width).value / width + eps);
  Real dscale;
  for (std::int64_t i = 0; i < width; ++i) {
    y[i] = x[i] * scale * weight[i];
    dx[i] += dy[i] * scale * weight[i];
    dweight[i] += dy[i] * x[i] * scale;
    dscale += dy[i] * x[i] * weight[i];
  }
  add_scaled(dx, dscale * (-scale * scale * scale / width), x, width);
}

// A `sign` of -1 gives the transposed rotation.
void rotate(const Real* x, std::int32_t position, const RopeOptions& options, double sign,
            Real* y) {
  const std::size_t pairs = options.inverse_frequencies.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    const double angle = static_cast<float>(position) * options.inverse_frequencies[i];
    const double cosine = std::cos(angle) * options.scale;
    const double sine = std::sin(angle) * options.scale * sign;
    y[i] = x[i] * cosine - x[i + pairs] * sine;
    y[i + pairs] = x[i] * sine + x[i + pairs] * cosine;
  }
}

}  // namespace

double rounded(double value, DType dtype) {
  if (dtype == DType::fp64 || !std::isfinite(value)) return value;
  const Format format = format_of(dtype);
  int exponent = 0;
  std::frexp(value, &exponent);
  const double step = std::ldexp(1, std::max(exponent, format.min_exponent) - format.digits);
  const double result = std::nearbyint(value / step) * step;
  return std::abs(result) < std::ldexp(1, format.max_exponent) ? result : value * HUGE_VAL;
}

double unit_roundoff(DType dtype) { return std::ldexp(1, -format_of(dtype).digits); }

double smallest_step(DType dtype) {
  return std::ldexp(1, format_of(dtype).min_exponent - format_of(dtype).digits);
}

double noise(std::uint64_t seed, std::int64_t index) {
  std::uint64_t bits = ((seed << 40) + index + 1) * 0x9E3779B97F4A7C15U;
  for (int round = 0; round < 2; ++round) bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9U;
  return static_cast<double>(bits >> 11) * 0x1p-52 - 1;
}

double Problem::upstream(std::size_t output, std::int64_t index) const {
  return is_loss ? 1 : rounded(noise(100 + output, index), dtype);
}

Solution::Solution(const Problem& problem, const std::vector<Shape>& output_shapes) {
  for (const Shape& shape : output_shapes) outputs.emplace_back(shape);
  for (const Array& input : problem.inputs) gradients.emplace_back(input.shape);
}

Solution reference::add(const Problem& problem) {
  Solution solution(problem, {problem.inputs[0].shape});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i)
    solution.outputs[0][i] = problem.inputs[0][i] + problem.inputs[1][i];
  solution.gradients[0] = solution.gradients[1] = upstream_of(problem, solution);
  return solution;
}

Solution reference::sub(const Problem& problem) {
  Solution solution(problem, {problem.inputs[0].shape});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i) {
    solution.outputs[0][i] = problem.inputs[0][i] - problem.inputs[1][i];
    solution.gradients[0][i] = problem.upstream(0, i);
    solution.gradients[1][i] = -problem.upstream(0, i);
  }
  return solution;
}

Solution reference::mul(const Problem& problem) {
  Solution solution(problem, {problem.inputs[0].shape});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i) {
    solution.outputs[0][i] = problem.inputs[0][i] * problem.inputs[1][i];
    solution.gradients[0][i] = problem.inputs[1][i] * problem.upstream(0, i);
    // A weight's gradient is rounded before it is added to its sink.
    solution.gradients[1][i] =
        rounded(problem.inputs[0][i].value * problem.upstream(0, i), problem.dtype);
  }
  return solution;
}

Solution reference::scale(const Problem& problem,
                          const std::function<double(std::int64_t)>& factor_of) {
  Solution solution(problem, {problem.inputs[0].shape});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i) {
    solution.outputs[0][i] = problem.inputs[0][i] * factor_of(i);
    solution.gradients[0][i] = problem.upstream(0, i) * factor_of(i);
  }
  return solution;
}

Solution reference::sum(const Problem& problem, double divisor) {
  Solution solution(problem, {Shape()});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i) {
    solution.outputs[0][0] += problem.inputs[0][i] * (1 / divisor);
    solution.gradients[0][i] = problem.upstream(0, 0) / divisor;
  }
  return solution;
}

Solution reference::log_sigmoid(const Problem& problem) {
  Solution solution(problem, {problem.inputs[0].shape});
  for (std::int64_t i = 0; i < problem.inputs[0].size(); ++i) {
    const double x = problem.inputs[0][i].value;
    solution.outputs[0][i] = -std::log1p(std::exp(-x));
    solution.gradients[0][i] = problem.upstream(0, i) / (1 + std::exp(x));
  }
  return solution;
}

Solution reference::linear(const Problem& problem) {
  const Array& x = problem.inputs[0];
  const Array& weight = problem.inputs[1];
  const std::int64_t out = weight.shape[0];
  const std::int64_t in = weight.shape[1];
  Solution solution(problem, {with_last(x.shape, out)});
  for (std::int64_t i = 0; i < solution.outputs[0].size(); ++i) {
    const std::int64_t row = i / out * in;
    const std::int64_t column = i % out * in;
    const double dy = problem.upstream(0, i);
    if (in > 0) {
      solution.outputs[0][i] = dot(&x[row], &weight[column], in);
      add_scaled(&solution.gradients[0][row], dy, &weight[column], in);
      add_scaled(&solution.gradients[1][column], dy, &x[row], in);
    }
    if (problem.inputs.size() > 2) {
      solution.outputs[0][i] += problem.inputs[2][i % out];
      solution.gradients[2][i % out] += dy;
    }
  }
  return solution;
}

Solution reference::embedding(const Problem& problem, const Indices& ids) {
  const Array& table = problem.inputs[0];
  const std::int64_t width = table.shape[1];
  Solution solution(problem, {{std::ssize(ids), width}});
  for (std::int64_t i = 0; i < solution.outputs[0].size(); ++i) {
    const std::int64_t element = ids[i / width] * width + i % width;
    solution.outputs[0][i] = table[element];
    solution.gradients[0][element] += problem.upstream(0, i);
  }
  return solution;
}

Solution reference::rms_norm(const Problem& problem, double eps, bool with_sum) {
  const Array& weight = problem.inputs[1];
  const bool has_residual = problem.inputs.size() > 2;
  Array sum = problem.inputs[0];
  for (std::int64_t i = 0; has_residual && i < sum.size(); ++i) {
    const double exact = sum[i].value + problem.inputs[2][i].value;
    sum[i] = rounded(exact, problem.dtype);
  }
  Solution solution(problem, std::vector<Shape>(with_sum ? 2 : 1, sum.shape));
  if (with_sum) {
    solution.outputs[1] = sum;
    solution.gradients[0] = upstream_of(problem, solution, 1);
  }
  const Array dy = upstream_of(problem, solution);
  for (std::int64_t i = 0; i < sum.size(); i += weight.size()) {
    norm_row(&sum[i], weight, eps, &dy[i], &solution.outputs[0][i], &solution.gradients[0][i],
             solution.gradients[1]);
  }
  if (has_residual) solution.gradients[2] = solution.gradients[0];
  return solution;
}

Solution reference::swiglu(const Problem& problem) {
  const Array& x = problem.inputs[0];
  const std::int64_t width = x.shape.back() / 2;
  Solution solution(problem, {with_last(x.shape, width)});
  for (std::int64_t i = 0; i < x.size() / 2; ++i) {
    const std::int64_t gate = i / width * 2 * width + i % width;
    const std::int64_t up = gate + width;
    const Real sigmoid = 1 / (1 + std::exp(-x[gate].value));
    const Real dy = problem.upstream(0, i);
    solution.outputs[0][i] = x[gate] * sigmoid * x[up];
    solution.gradients[0][gate] = dy * x[up] * (sigmoid + x[gate] * sigmoid * (1 - sigmoid));
    solution.gradients[0][up] = dy * x[gate] * sigmoid;
  }
  return solution;
}

Solution reference::qk_norm_rope(const Problem& problem, const Indices& positions, Heads heads,
                                 const RopeOptions& options) {
  const Array& qkv = problem.inputs[0];
  Solution solution(problem, {qkv.shape});
  Array& out = solution.outputs[0];
  Array& dqkv = solution.gradients[0];
  const Array dout = upstream_of(problem, solution);
  for (std::int64_t i = 0; i < qkv.size(); i += heads.size) {
    const std::int32_t position = positions[i / heads.qkv_width()];
    const std::int64_t head = i % heads.qkv_width() / heads.size;
    if (head >= heads.query + heads.key_value) {
      std::copy_n(&qkv[i], heads.size, &out[i]);
      std::copy_n(&dout[i], heads.size, &dqkv[i]);
    } else if (problem.inputs.size() == 1) {
      rotate(&qkv[i], position, options, 1, &out[i]);
      rotate(&dout[i], position, options, -1, &dqkv[i]);
    } else {
      const int norm = head < heads.query ? 1 : 2;
      Array normed({heads.size});
      Array dnormed({heads.size});
      rotate(&dout[i], position, options, -1, &dnormed[0]);
      norm_row(&qkv[i], problem.inputs[norm], options.eps, &dnormed[0], &normed[0], &dqkv[i],
               solution.gradients[norm]);
      rotate(&normed[0], position, options, 1, &out[i]);
    }
  }
  return solution;
}

Solution reference::attention(const Problem& problem, const Indices& offsets, Heads heads,
                              std::int64_t window) {
  const bool has_sinks = problem.inputs.size() > 1;
  const Array& qkv = problem.inputs[0];
  const std::int64_t size = heads.size;
  const double scale = 1 / std::sqrt(size);
  Solution solution(problem, {{qkv.shape[0], heads.query * size}});
  Array& out = solution.outputs[0];
  Array& dqkv = solution.gradients[0];
  const Array dout = upstream_of(problem, solution);
  for (std::int64_t i = 0; i < out.size(); i += size) {
    const std::int64_t token = i / size / heads.query;
    const std::int64_t head = i / size % heads.query;
    const std::int64_t first =
        std::max<std::int64_t>(*std::prev(std::upper_bound(offsets.begin(), offsets.end(), token)),
                               window > 0 ? token + 1 - window : 0);
    const std::int64_t query = token * heads.qkv_width() + head * size;
    const auto key = [&](std::int64_t j) {
      const std::int64_t key_head = head / (heads.query / heads.key_value);
      return (first + j) * heads.qkv_width() + (heads.query + key_head) * size;
    };
    const auto value = [&](std::int64_t j) { return key(j) + heads.key_value * size; };

    const std::int64_t keys = token - first + 1;
    std::vector<double> weights(keys);
    for (std::int64_t j = 0; j < keys; ++j)
      weights[j] = dot(&qkv[query], &qkv[key(j)], size).value * scale;
    if (has_sinks) weights.push_back(problem.inputs[1][head].value);
    const double normalizer = log_sum_exp(weights);
    for (std::int64_t j = 0; j < keys; ++j) {
      weights[j] = std::exp(weights[j] - normalizer);
      add_scaled(&out[i], weights[j], &qkv[value(j)], size);
    }
    const Real mean = dot(&dout[i], &out[i], size);
    if (has_sinks) solution.gradients[1][head] += mean * -std::exp(weights.back() - normalizer);
    for (std::int64_t j = 0; j < keys; ++j) {
      const Real dscore = (dot(&dout[i], &qkv[value(j)], size) - mean) * weights[j] * scale;
      add_scaled(&dqkv[query], dscore, &qkv[key(j)], size);
      add_scaled(&dqkv[key(j)], dscore, &qkv[query], size);
      add_scaled(&dqkv[value(j)], weights[j], &dout[i], size);
    }
  }
  return solution;
}

Solution reference::linear_cross_entropy(const Problem& problem, const Indices& rows,
                                         const Indices& targets, double scale) {
  const Array& x = problem.inputs[0];
  const Array& weight = problem.inputs[1];
  const std::int64_t classes = weight.shape[0];
  const std::int64_t width = weight.shape[1];
  Solution solution(problem, {Shape{}});
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const std::int64_t row = rows[i] * width;
    std::vector<double> logits(classes);
    for (std::int64_t j = 0; j < classes; ++j)
      logits[j] = rounded(dot(&x[row], &weight[j * width], width).value, problem.dtype);
    const double normalizer = log_sum_exp(logits);
    solution.outputs[0][0] += (Real(normalizer) - logits[targets[i]]) * scale;
    for (std::int64_t j = 0; j < classes; ++j) {
      const Real error = Real(std::exp(logits[j] - normalizer)) - (j == targets[i] ? 1 : 0);
      const Real dlogit = error * scale * problem.upstream(0, 0);
      add_scaled(&solution.gradients[0][row], dlogit, &weight[j * width], width);
      add_scaled(&solution.gradients[1][j * width], dlogit, &x[row], width);
    }
  }
  return solution;
}

}  // namespace rondo::test
