#include <algorithm>
#include <cmath>

#include "rondo/core/autograd.h"
#include "rondo/core/elementwise.h"
#include "rondo/kernels/slice.h"
#include "rondo/tests/kernels/harness.h"

// What the cases cannot express: ops together, other contexts, and other dtypes.

namespace rondo::test {
namespace {

class Arithmetic : public InContext {
 protected:
  static Context context_with(const Context::Options& options) {
    return {Context::current().stream(), Context::current().allocator(), options};
  }
};

Tensor leaf(const Floats& values, DType dtype = DType::fp32) {
  return as_leaf(upload(Tensor::from(values).to(dtype)));
}

void expect_near(const Tensor& actual, const Floats& expected) {
  const Floats values = floats_of(actual);
  ASSERT_EQ(values.size(), expected.size());
  for (std::size_t i = 0; i < values.size(); ++i) EXPECT_FLOAT_EQ(values[i], expected[i]) << i;
}

// Expected values here and in the next test are PyTorch 2.10's.
TEST_P(Arithmetic, LogSigmoidIsAccurateFarFromZero) {
  const Tensor x = leaf({-INFINITY, -200, -1, 0, 20, INFINITY});
  const Tensor y = log_sigmoid(x);
  tape().backward(sum(y));
  expect_near(y, {-INFINITY, -200, -1.3132617F, -0.6931472F, -2.0611537e-9F, 0});
  expect_near(take_gradient(x), {1, 1, 0.7310586F, 0.5F, 2.0611537e-9F, 0});
}

TEST_P(Arithmetic, JoinsTwoModelsInOneLoss) {
  const Tensor student = leaf({0.5F, -1, 2}, DType::bf16);
  const Tensor teacher = leaf({1, 0.25F, -3});
  const Tensor gap = sub(to_dtype(student, DType::fp32), detach(teacher));
  const Tensor loss = sub(mean(mul(gap, gap)), log_sigmoid(mul(sum(gap), 0.1)));
  tape().backward(loss);
  expect_near(loss, {9.48129272F});
  EXPECT_EQ(floats_of(take_gradient(student)), Floats({-0.375F, -0.875F, 3.296875F}));
  EXPECT_FALSE(take_gradient(teacher).defined());
  EXPECT_TRUE(std::isnan(floats_of(mean(empty({0}, DType::fp32)))[0]));
}

TEST_P(Arithmetic, DropoutIsTheIdentityOutsideTraining) {
  const Tensor x = leaf({1, 2, 3, 4, 5, 6, 7, 8});
  EXPECT_EQ(floats_of(dropout(x, 0.9)), floats_of(x));
  const Context training = context_with({.is_training = true});
  EXPECT_EQ(floats_of(dropout(x, 0)), floats_of(x));
  EXPECT_EQ(floats_of(dropout(x, 1)), Floats(8, 0));
}

TEST_P(Arithmetic, DropoutDrawsAnIndependentMaskEachTime) {
  constexpr int kCount = 20000;
  const Context training = context_with({.random_key = RandomKey(3), .is_training = true});
  const Tensor once = dropout(full({kCount}, DType::bf16, 3), 0.25);
  const auto share_of = [](const Tensor& tensor, float value) {
    const Floats values = floats_of(tensor);
    return static_cast<double>(std::count(values.begin(), values.end(), value)) / kCount;
  };
  const double four_deviations = 2 / std::sqrt(kCount);
  EXPECT_NEAR(share_of(once, 4), 0.75, four_deviations);
  EXPECT_NEAR(share_of(dropout(once, 0.5), 8), 0.375, four_deviations);
}

TEST_P(Arithmetic, DropoutHasTheSameGradientWhenARecomputationStopsEarly) {
  struct Outcome {
    Tensor output, gradient;
    int save_points;
  };
  const auto pass = [&](std::optional<int> recompute_save_points) {
    const Tensor x = leaf(Floats(101, 0.5F));
    Outcome outcome;
    Tensor y;
    {
      const Context context = context_with({.tape = &tape(),
                                            .random_key = RandomKey(4),
                                            .recompute_save_points = recompute_save_points,
                                            .is_training = true});
      y = dropout(log_sigmoid(mul(dropout(x), x)));
      outcome = {download(y), {}, context.save_points()};
    }
    add_gradient(y, full(y.shape(), y.dtype(), 1));
    tape().backward();
    outcome.gradient = download(take_gradient(x));
    return outcome;
  };
  const Outcome kept = pass(std::nullopt);
  const Outcome recomputed = pass(kept.save_points);
  EXPECT_TRUE(std::isnan(floats_of(recomputed.output)[0])) << "it did not stop early";
  EXPECT_TRUE(same_bits(kept.gradient, recomputed.gradient));
  EXPECT_NE(floats_of(kept.gradient), Floats(101, 0));
}

TEST_P(Arithmetic, TheLossScaleMultipliesGradientsButNotTheLoss) {
  const auto loss_and_gradients = [&](float loss_scale, bool is_final) {
    const Context context = context_with({.tape = &tape(), .loss_scale = loss_scale});
    const Tensor x = as_leaf(to_tensor(random_array({{3, 4}}, DType::fp32, 1), DType::fp32));
    const Tensor weight = as_leaf(to_tensor(random_array({{5, 4}}, DType::fp32, 2), DType::fp32));
    const Tensor sink = TensorParts::variable(weight)->sink = zeros({5, 4}, DType::fp32);
    const Tensor indices = upload(Tensor::from(Indices{0, 2}));
    const Tensor loss = linear_cross_entropy(x, weight, indices, indices, {0.5F, is_final});
    tape().backward(loss);
    return std::vector{floats_of(loss), floats_of(mul(take_gradient(x), 1 / loss_scale)),
                       floats_of(mul(sink, 1 / loss_scale))};
  };
  const auto expected = loss_and_gradients(1, false);
  EXPECT_EQ(loss_and_gradients(1024, false), expected);
  EXPECT_EQ(loss_and_gradients(1024, true), expected);
}

TEST_P(Arithmetic, SlicesAndConcatenatesAnyDtypeAlongAnyDimension) {
  const auto check = [](const Shape& shape, DType dtype, int dimension) {
    SCOPED_TRACE(to_string(shape) + std::string(to_string(dtype)) + std::to_string(dimension));
    const Tensor x = Tensor::zeros(shape, dtype);
    auto* bytes = address_of<char>(x);
    for (std::size_t i = 0; i < x.bytes(); ++i) bytes[i] = static_cast<char>(noise(1, i) * 127);
    const std::int64_t size = x.size(dimension);
    const std::vector<IndexRange> ranges{{0, 1}, {1, 1}, {1, size - 1}, {size - 1, size}};
    const Tensors pieces = slices(upload(x), dimension, ranges);

    std::size_t step = size_of(dtype);
    for (int later = (dimension + 3) % 3 + 1; later < 3; ++later) step *= shape[later];
    std::string inner;
    for (std::size_t i = 0; i < x.bytes(); ++i) {
      const std::int64_t index = i / step % size;
      if (index > 0 && index < size - 1) inner += bytes[i];
    }
    const Tensor piece = download(pieces[2]);
    EXPECT_EQ(piece.size(dimension), size - 2);
    EXPECT_TRUE(std::string(address_of<char>(piece), piece.bytes()) == inner);
    EXPECT_TRUE(same_bits(download(concatenate(pieces, dimension)), x));
  };
  for (const DType dtype : {DType::uint8, DType::bf16, DType::fp32, DType::int64}) {
    for (const int dimension : {0, 1, 2, -1, -3}) check({3, 5, 6}, dtype, dimension);
  }
  check({0, 4, 3}, DType::fp32, 1);
  if (!on_cuda()) check({3, 1001, 37}, DType::int32, 1);  // rows that span the threads' pieces
}

TEST_P(Arithmetic, GradientsFlowThroughSlicesAndConcatenation) {
  for (const DType dtype : kDtypes) {
    const Tensor x = as_leaf(full({2, 4}, dtype, 1));
    const std::vector<IndexRange> ranges{{0, 1}, {1, 2}, {3, 4}};
    const Tensors pieces = slices(x, -1, ranges);
    const Tensor joined = concatenate(
        Tensors{pieces[2], full({2, 1}, dtype, 1), pieces[0], pieces[2], slice(x, 1, 0, 1)}, 1);
    const Floats upstream{1, 2, 3, 4, 5, 10, 20, 30, 40, 50};
    add_gradient(joined, upload(Tensor::from(upstream, {2, 5}).to(dtype)));
    tape().backward();
    EXPECT_EQ(floats_of(take_gradient(x)), Floats({8, 0, 0, 5, 80, 0, 0, 50}));
  }
}

INSTANTIATE_ON_EACH_DEVICE(Arithmetic);

}  // namespace
}  // namespace rondo::test
