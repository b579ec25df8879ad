// Adafactor (Shazeer and Stern, 2018), as torch.optim has it. A step takes three passes: one for
// the means of the gradient's squares and the size of the weights, one for the size of the update,
// and the sweep. Sums are made in an order that depends on the shape alone.

#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>
#include <numeric>
#include <utility>

#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/optim/rules.h"

namespace rondo {
namespace {

constexpr std::int64_t kRun = 4 * kBatch;
constexpr std::int64_t kFactoredPerPiece = 65536;
// Each band of a matrix's rows has its own sums for the columns.
constexpr std::int64_t kMostBands = 64;

using Run = std::array<float, kRun>;

// In lanes, which the compiler may keep in vectors without changing the result.
double sum_of(const float* values, std::int64_t count) {
  constexpr std::int64_t kLanes = 16;
  double sum = 0;
  std::int64_t i = 0;
  if (count >= kLanes) {
    std::array<float, kLanes> lanes = {};
    for (; i + kLanes <= count; i += kLanes) {
      for (std::int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] += values[i + lane];
    }
    sum = std::accumulate(lanes.begin(), lanes.end(), 0.0);
  }
  return std::accumulate(values + i, values + count, sum);
}

// The root of the mean of what `fill(first, count, to)` gives for each of `count` elements.
double root_mean(std::int64_t count,
                 const std::function<void(std::int64_t, std::int64_t, float*)>& fill) {
  std::vector<double> sums(ceil_div(count, kFactoredPerPiece));
  parallel_for(count, kFactoredPerPiece, [&](std::int64_t begin, std::int64_t end) {
    Run run;
    double sum = 0;
    for (std::int64_t first = begin; first < end; first += kRun) {
      const std::int64_t size = std::min(kRun, end - first);
      fill(first, size, run.data());
      sum += sum_of(run.data(), size);
    }
    sums[begin / kFactoredPerPiece] = sum;
  });
  return std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(count));
}

void square(float* values, std::int64_t count, float scale) {
  for (std::int64_t i = 0; i < count; ++i) values[i] = (values[i] * scale) * (values[i] * scale);
}

void square_gradient(const Slice& slice, std::int64_t first, std::int64_t count, float* to) {
  convert(element_at(slice.gradient, slice.gradient_dtype, first), slice.gradient_dtype, to,
          DType::fp32, count);
  square(to, count, slice.gradient_scale);
}

// The running mean of a parameter's squared gradient. The last two dimensions make matrices, whose
// estimate is the product of the rows' and the columns' means. A vector has a mean for each
// element.
class Variance {
 public:
  Variance(const ParameterStep& step, double new_share, double eps)
      : slice_(step.slice), new_share_(new_share) {
    const Shape& shape = step.parameter.shape();
    if (shape.size() < 2) {
      column_means_ = address_of<float>(step.state[0]);
      update_elements();
      return;
    }
    rows_ = shape[shape.size() - 2];
    columns_ = shape.back();
    row_means_ = address_of<float>(step.state[0]);
    column_means_ = address_of<float>(step.state[1]);
    update_factors();
    for (const float* row = row_means_; row < row_means_ + slice_.count / columns_; row += rows_) {
      const double mean = std::accumulate(row, row + rows_, 0.0) / static_cast<double>(rows_);
      matrix_means_.push_back(static_cast<float>(std::max(mean, eps)));
    }
  }

  void estimate(std::int64_t first, std::int64_t count, float* to) const {
    if (row_means_ == nullptr) {
      std::copy_n(column_means_ + first, count, to);
      return;
    }
    for_each_row(first, count, [&](std::int64_t row, std::int64_t column, std::int64_t size) {
      const float share = row_means_[row] / matrix_means_[row / rows_];
      const float* means = column_means_ + row / rows_ * columns_ + column;
      for (std::int64_t i = 0; i < size; ++i) to[i] = share * means[i];
      to += size;
    });
  }

 private:
  // Calls `visit(row, column, size)` for the parts of rows that the elements make up, in order.
  // Rows are counted through all the matrices.
  template <class Visit>
  void for_each_row(std::int64_t first, std::int64_t count, const Visit& visit) const {
    for (std::int64_t row = first / columns_, column = first % columns_; count > 0; ++row) {
      const std::int64_t size = std::min(count, columns_ - column);
      visit(row, std::exchange(column, 0), size);
      count -= size;
    }
  }

  void blend(float& mean, double value) const {
    mean = static_cast<float>(mean + new_share_ * (value - mean));
  }

  void update_elements() {
    parallel_for(slice_.count, kRun, [&](std::int64_t begin, std::int64_t end) {
      Run squares;
      square_gradient(slice_, begin, end - begin, squares.data());
      for (std::int64_t i = begin; i < end; ++i) blend(column_means_[i], squares[i - begin]);
    });
  }

  void update_factors() {
    const std::int64_t matrices = slice_.count / (rows_ * columns_);
    const std::int64_t band_rows =
        std::min(rows_, std::max(ceil_div(rows_, kMostBands), kFactoredPerPiece / columns_));
    const std::int64_t bands = ceil_div(rows_, band_rows);
    std::vector<float> band_sums(matrices * bands * columns_);
    const std::int64_t grain = ceil_div(kFactoredPerPiece, band_rows * columns_);
    parallel_for(matrices * bands, grain, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t band = begin; band < end; ++band) {
        const std::int64_t row = band % bands * band_rows;
        update_rows(band / bands * rows_ + row, std::min(band_rows, rows_ - row),
                    band_sums.data() + band * columns_);
      }
    });
    parallel_for(matrices * columns_, kRun, [&](std::int64_t begin, std::int64_t end) {
      for (std::int64_t i = begin; i < end; ++i) {
        const float* sums = band_sums.data() + i / columns_ * bands * columns_ + i % columns_;
        double sum = 0;
        for (std::int64_t band = 0; band < bands; ++band) sum += sums[band * columns_];
        blend(column_means_[i], sum / static_cast<double>(rows_));
      }
    });
  }

  void update_rows(std::int64_t first_row, std::int64_t rows, float* column_sums) {
    Run run;
    double row_sum = 0;
    const std::int64_t end = (first_row + rows) * columns_;
    for (std::int64_t first = first_row * columns_; first < end; first += kRun) {
      const std::int64_t count = std::min(kRun, end - first);
      square_gradient(slice_, first, count, run.data());
      const float* squares = run.data();
      for_each_row(first, count, [&](std::int64_t row, std::int64_t column, std::int64_t size) {
        for (std::int64_t i = 0; i < size; ++i) column_sums[column + i] += squares[i];
        row_sum += sum_of(squares, size);
        squares += size;
        if (column + size == columns_)
          blend(row_means_[row], std::exchange(row_sum, 0) / static_cast<double>(columns_));
      });
    }
  }

  Slice slice_;
  double new_share_;
  std::int64_t rows_ = 1;
  std::int64_t columns_ = 1;
  float* row_means_ = nullptr;  // none for a vector
  float* column_means_ = nullptr;
  std::vector<float> matrix_means_;
};

}  // namespace

Kernel begin_adafactor_step(const AdafactorOptions& options, const ParameterStep& step) {
  const Slice& slice = step.slice;
  const auto t = static_cast<double>(step.number);
  // No floor is 0, or a gradient of 0 would give NaN.
  constexpr double kLeast = std::numeric_limits<float>::min();
  const auto least_variance = static_cast<float>(std::max(options.eps1 * options.eps1, kLeast));
  const auto variance = std::make_shared<const Variance>(step, std::pow(t, options.beta2_decay),
                                                         std::max(options.eps1, kLeast));

  const double weight_rms = root_mean(slice.count, [&](auto first, auto count, float* to) {
    load_masters(step.parameter, step.weights, first, count, to, DType::fp32);
    square(to, count, 1);
  });
  const double update_rms = root_mean(slice.count, [&](auto first, auto count, float* to) {
    Run estimate;
    variance->estimate(first, count, estimate.data());
    square_gradient(slice, first, count, to);
    const float least = least_variance;  // a copy, which no store can change
    for (std::int64_t i = 0; i < count; ++i) to[i] /= std::max(estimate[i], least);
  });
  const double step_size = std::max(options.eps2, weight_rms) *
                           std::min(step.lr, 1 / std::sqrt(t)) /
                           std::max(1.0, update_rms / options.d);
  const Rule rule{.formula = AdafactorFormula{static_cast<float>(step_size), least_variance},
                  .decay = static_cast<float>(1 - step.lr * options.weight_decay)};

  return [slice, rule, variance](std::int64_t first, std::int64_t count) {
    Run estimate = {};
    for (const std::int64_t end = first + count; first < end; first += kRun) {
      Slice part = part_of(slice, first, std::min(kRun, end - first));
      variance->estimate(first, part.count, estimate.data());
      part.moments[0].values = estimate.data();
      sweep(part, rule);
    }
  };
}

}  // namespace rondo
