#include <algorithm>
#include <cmath>

#include "rondo/core/autograd.h"
#include "rondo/core/elementwise.h"
#include "rondo/kernels/slice.h"
#include "rondo/tests/kernels/harness.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

class BadInput : public InContext {};

Tensor ones(Shape shape, DType dtype = DType::fp32) { return full(std::move(shape), dtype, 1); }
Tensor ints(const Indices& values) { return upload(Tensor::from(values)); }

Tensor ones_with_nan(const Shape& shape, DType dtype, std::int64_t index) {
  std::vector<float> values(numel(shape), 1);
  values[index] = NAN;
  return upload(Tensor::from(values, shape).to(dtype));
}

// A character for each element: N for NaN, else a dot.
std::string nans_of(const Tensor& tensor) {
  std::string marks;
  for (const float value : floats_of(tensor)) marks += std::isnan(value) ? 'N' : '.';
  return marks;
}

#define EXPECT_REFUSED(call, words) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error_of([&] { call; }))

TEST_P(BadInput, WrongShapesAreRefused) {
  const Tensor x = ones({3, 12});
  const Tensor three = ints({0, 1, 2});
  const std::vector<float> two_pairs{1, 0.5F};
  const Heads heads{1, 1, 4};
  EXPECT_REFUSED(add(x, ones({12, 3})), "add: the shapes [3, 12] and [12, 3] do not broadcast");
  EXPECT_REFUSED(add(x, Tensor()), "add: b is missing");
  EXPECT_REFUSED(sub(x, ones({3})), "sub: the shapes [3, 12] and [3] do not broadcast");
  EXPECT_REFUSED(mul(ones({0}), x), "mul: the shapes [0] and [3, 12] do not broadcast");
  EXPECT_REFUSED(sum({}), "sum: the tensor is missing");
  EXPECT_REFUSED(slice(x, 2, 0, 1), "the shape [3, 12] has no dimension 2");
  EXPECT_REFUSED(slices(x, -1, std::vector<IndexRange>{{5, 13}}), "[5, 13) is not within [0, 12)");
  EXPECT_REFUSED(concatenate({}, 0), "there are no tensors");
  EXPECT_REFUSED(concatenate(Tensors{x, ones({3, 4})}, 0), "[3, 12] and fp32 [3, 4] differ");
  EXPECT_REFUSED(linear(x, ones({4, 11})), "weight must be [out, 12], not [4, 11]");
  EXPECT_REFUSED(linear(x, ones({4, 12}), ones({3})), "bias has the shape [3], expected [4]");
  EXPECT_REFUSED(linear(ones({}), x), "linear: expected a tensor with a dimension");
  EXPECT_REFUSED(embedding(ones({3}), three), "expected two dimensions");
  EXPECT_REFUSED(rms_norm(x, ones({3}), 1), "weight has the shape [3], expected [12]");
  EXPECT_REFUSED(residual_rms_norm(x, ones({12}), ones({12}), 1), "residual has the shape [12]");
  EXPECT_REFUSED(swiglu(ones({2, 3})), "must be even");
  EXPECT_REFUSED(qk_norm_rope(x, ints({0}), heads, {two_pairs}), "positions has the shape [1]");
  EXPECT_REFUSED(qk_norm_rope(x, three, {4, 1, 2}, {two_pairs}), "2 frequencies are not one for");
  EXPECT_REFUSED(qk_norm_rope(x, three, heads, {two_pairs, 1, ones({4})}), "key_norm is missing");
  EXPECT_REFUSED(attention(x, three, 3, {3, 2, 4}), "3 query heads cannot share 2");
  EXPECT_REFUSED(attention(x, three, 3, {1, 1, 257}), "the head size 257");
  EXPECT_REFUSED(attention(x, three, 3, {2, 1, 4}), "qkv has the shape [3, 12], expected [3, 16]");
  EXPECT_REFUSED(attention(x, ints({}), 3, heads), "offsets has the shape [0]");
  EXPECT_REFUSED(attention(x, ints({0, 3}), 2, heads), "cannot hold 3 tokens");
  EXPECT_REFUSED(linear_cross_entropy(x, ones({5, 3}), three, three), "found [3, 12] and [5, 3]");
  EXPECT_REFUSED(linear_cross_entropy(x, x, three, ints({0})), "targets has the shape [1]");
  EXPECT_REFUSED(linear_cross_entropy(x, ones({0, 12}), three, three), "no classes");
}

TEST_P(BadInput, WrongDtypesAndPlacesAreRefused) {
  const Tensor x = ones({2, 2});
  EXPECT_REFUSED(linear(x, ones({2, 2}, DType::bf16)), "the dtypes fp32 and bf16 differ");
  EXPECT_REFUSED(swiglu(ints({1, 2})), "expected fp32, bf16 or fp16, found int32");
  EXPECT_REFUSED(to_dtype(x, DType::fp64), "int32 or int64, found fp64");
  for (const double p : {-0.1, 1.1, double{NAN}}) EXPECT_REFUSED(dropout(x, p), "from 0 to 1");
  EXPECT_REFUSED(embedding(x, x), "ids must be an int32 tensor");
  EXPECT_REFUSED(add(x, Tensor::zeros({2, 2}, DType::fp32)), "is not on the device");
}

TEST_P(BadInput, AFinalLossCannotBeUsedFurther) {
  const Tensor loss = linear_cross_entropy(as_leaf(ones({1, 2})), ones({3, 2}), ints({0}),
                                           ints({1}), {.is_final = true});
  add_gradient(loss, full({}, DType::fp32, 2));
  EXPECT_REFUSED(tape().backward(), "Leave is_final off");
}

TEST_P(BadInput, AnIdOutOfRangeGivesNanAndNoGradient) {
  for (const DType dtype : kDtypes) {
    const Tensor table = as_leaf(ones({3, 2}, dtype));
    const Tensor rows = embedding(table, ints({-1, 2, 3, INT32_MAX}));
    EXPECT_EQ(nans_of(rows), "NN..NNNN");
    add_gradient(rows, ones({4, 2}, dtype));
    tape().backward();
    EXPECT_EQ(floats_of(take_gradient(table)), std::vector<float>({0, 0, 0, 0, 1, 1}));
  }
}

TEST_P(BadInput, ThePaddingRowIsReadButGetsNoGradient) {
  const Tensor table = as_leaf(upload(Tensor::from(std::vector<float>{5, 6, 7}, {3, 1})));
  const Tensor rows = embedding(table, ints({1, 2, 1, 2, 0}), 1);
  EXPECT_EQ(floats_of(rows), std::vector<float>({6, 7, 6, 7, 5}));
  add_gradient(rows, ones({5, 1}));
  tape().backward();
  EXPECT_EQ(floats_of(take_gradient(table)), std::vector<float>({1, 0, 2}));
}

TEST_P(BadInput, ARowOrTargetOutOfRangeGivesNan) {
  for (const DType dtype : kDtypes) {
    const auto loss_of = [&](std::int32_t row, std::int32_t target) {
      const Tensor loss = linear_cross_entropy(as_leaf(ones({2, 4}, dtype)), ones({5, 4}, dtype),
                                               ints({0, row}), ints({0, target}));
      tape().backward(loss);
      return floats_of(loss)[0];
    };
    EXPECT_FLOAT_EQ(loss_of(1, 4), 2 * std::log(5));
    for (const std::int32_t target : {-1, 5, INT32_MAX})
      EXPECT_TRUE(std::isnan(loss_of(1, target)));
    for (const std::int32_t row : {-1, 2, INT32_MAX}) EXPECT_TRUE(std::isnan(loss_of(row, 4)));
  }
}

// The loss scaler finds an overflow only if NaN gets through every exponential.
TEST_P(BadInput, NanSpreadsOnlyToWhatDependsOnIt) {
  on_each_instruction_set([] {
    for (const DType dtype : kDtypes) {
      SCOPED_TRACE(to_string(dtype));
      EXPECT_EQ(nans_of(swiglu(ones_with_nan({6}, dtype, 1))), ".N.");
      EXPECT_EQ(nans_of(log_sigmoid(ones_with_nan({3}, dtype, 1))), ".N.");
      EXPECT_EQ(nans_of(rms_norm(ones_with_nan({2, 3}, dtype, 4), ones({3}, dtype), 1)), "...NNN");
      const Tensor second_key = ones_with_nan({5, 3}, dtype, 4);
      EXPECT_EQ(nans_of(attention(second_key, ints({0, 3, 5}), 3, {1, 1, 1})), ".NN..");
      const Tensor weight = ones_with_nan({20, 2}, dtype, 37);
      EXPECT_EQ(nans_of(linear_cross_entropy(ones({1, 2}, dtype), weight, ints({0}), ints({0}))),
                "N");
    }
  });
}

INSTANTIATE_ON_EACH_DEVICE(BadInput);

class HostAllocator : public Allocator {
  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
    return allocate_host(bytes);
  }
};

TEST(BadInputOnHost, IdsAndOffsetsAreChecked) {
  HostStream stream;
  HostAllocator allocator;
  const Context context(stream, allocator);
  EXPECT_REFUSED(embedding(ones({3, 2}), ints({0, 3})), "the id 3 is outside the table's 3 rows");
  const auto with_offsets = [](const Indices& offsets) {
    return error_of([&] { attention(ones({4, 3}), ints(offsets), 2, {1, 1, 1}); });
  };
  EXPECT_EQ(with_offsets({0, 2, 5}),
            "attention: offsets run from 0 to 5, expected from 0 to the 4 tokens");
  EXPECT_EQ(with_offsets({0, -1, 4}),
            "attention: offsets give sequence 0 a length of -1, expected from 0 to 2");
  EXPECT_EQ(with_offsets({0, 1, 4}),
            "attention: offsets give sequence 1 a length of 3, expected from 0 to 2");
}

}  // namespace
}  // namespace rondo::test
