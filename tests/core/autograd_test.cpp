#include "rondo/core/autograd.h"

#include <gmock/gmock.h>

#include "rondo/core/context.h"
#include "rondo/core/elementwise.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/sparse_gradient.h"
#include "rondo/tests/support/bare_module.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

/// Hands one gradient tensor to both inputs, as a residual connection does.
Tensor plus(const Tensor& a, const Tensor& b) {
  Tensor out = empty(a.shape(), a.dtype());
  record({&a, &b}, {&out}, [](Gradients& gradients) {
    gradients.add(0, gradients.of_output());
    gradients.add(1, gradients.of_output());
  });
  sum_into(out, a, b);
  return out;
}

/// Adds into a sink, as a product does for its weights.
Tensor twice(const Tensor& a) {
  Tensor out = empty(a.shape(), a.dtype());
  record({&a}, {&out}, [a](Gradients& gradients) {
    const Tensor sink = gradients.sink(0, a);
    for (int i = 0; i < 2; ++i) sum_into(sink, sink, gradients.of_output());
  });
  sum_into(out, a, a);
  return out;
}

class Autograd : public OnEachDevice {
 protected:
  Context enter(const Context::Options& options) {
    if (!device_) {
      device_ = make_device(GetParam());
      stream_ = &device_->add_stream();
    }
    return {*stream_, *device_, options};
  }

  std::shared_ptr<Device> device_;
  Stream* stream_ = nullptr;
  Tape tape_;
};
INSTANTIATE_ON_EACH_DEVICE(Autograd);

TEST_P(Autograd, SumsOverPathsWithoutChangingASharedGradient) {
  const Context context = enter({.tape = &tape_});
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor x = as_leaf(full({2}, dtype, 1)), y = as_leaf(full({2}, dtype, 10));
    const Tensor unused = as_leaf(zeros({2}, dtype)), constant = full({2}, dtype, 100);
    plus(unused, x);
    const Tensor out = plus(plus(plus(twice(x), constant), x), plus(x, y));
    EXPECT_THAT(floats_of(out), ElementsAre(114, 114));
    const Tensor seed = upload(Tensor::from(std::vector<float>{1, -3}).to(dtype));
    add_gradient(out, seed);
    tape_.backward();

    const Tensor of_x = take_gradient(x);
    EXPECT_EQ(of_x.dtype(), dtype);
    EXPECT_THAT(floats_of(of_x), ElementsAre(4, -12));
    EXPECT_THAT(floats_of(take_gradient(y)), ElementsAre(1, -3));
    EXPECT_THAT(floats_of(seed), ElementsAre(1, -3));
    for (const Tensor& none : {x, unused, constant}) EXPECT_FALSE(take_gradient(none).defined());
  }
}

TEST_P(Autograd, RecordsOnlyWithATapeAndAnInputThatWantsIt) {
  const Context outer = enter({.tape = &tape_});
  const Tensor constant = zeros({1}, DType::fp32), x = as_leaf(constant);
  EXPECT_FALSE(requires_grad(twice(constant)));
  {
    const Context inner = enter({});
    EXPECT_FALSE(requires_grad(twice(x)));
  }
  EXPECT_TRUE(requires_grad(twice(x)));
}

TEST_P(Autograd, ReleasesEachOpsTensorsAsSoonAsItHasRun) {
  const Context context = enter({.tape = &tape_});
  const Tensor x = as_leaf(full({1}, DType::fp32, 1));
  Tensor y = cast(x, DType::fp32);
  std::size_t in_use_at_the_end = 0;
  record({&x}, {&y}, [&](Gradients&) { in_use_at_the_end = device_->bytes_in_use(); });
  for (int i = 0; i < 10; ++i) y = twice(y);
  EXPECT_EQ(device_->bytes_in_use(), 12 * kAlignment);
  tape_.backward(y);
  EXPECT_EQ(in_use_at_the_end, 3 * kAlignment);  // x, y and one gradient
}

TEST_P(Autograd, AnOutputIsTheRootOnlyIfItsGradientIsExactlyOne) {
  const Context context = enter({.tape = &tape_});
  const auto is_root = [&](const std::function<Tensor(const Tensor&)>& make_loss) {
    const Tensor x = as_leaf(zeros({}, DType::fp32));
    Tensor out = zeros({}, DType::fp32), ignored = zeros({}, DType::fp32);
    bool root = false;
    record({&x}, {&out, &ignored}, [&](Gradients& gradients) {
      EXPECT_FALSE(gradients.of_output(1).defined());
      root = gradients.output_is_root();
    });
    tape_.backward(make_loss(out));
    return root;
  };
  EXPECT_TRUE(is_root([](const Tensor& out) { return out; }));
  EXPECT_FALSE(is_root(twice));
  EXPECT_FALSE(is_root([](const Tensor& out) {
    add_gradient(out, full({}, DType::fp32, 2));
    return out;
  }));
}

TEST_P(Autograd, ParametersAddIntoTheirBlocksFp32Sum) {
  const auto module = std::make_shared<BareModule>();
  const Parameter frozen = module->add_parameter("frozen", {2}, {.mean = 3});
  const Parameter weight = module->add_parameter("weight", {2}, {.mean = 5});
  initialize({module}, DType::bf16, 0);
  ParameterBlock& block = *state_of(weight).block();
  EXPECT_THAT(error_of([&] { twice(weight); }), HasSubstr("inside a layer"));

  const Context unbound = enter({});
  EXPECT_THAT(error_of([&] { twice(weight); }), HasSubstr("does not declare"));
  // bf16 could not tell 1003 from 1004.
  const Binding binding{&block,
                        upload(block.weights()),
                        full({block.elements()}, DType::fp32, 1000),
                        nullptr,
                        {&frozen, 1}};
  const Context context = enter({.bindings = {&binding, 1}, .tape = &tape_});
  const Tensor out = plus(plus(twice(weight), weight), frozen);
  EXPECT_THAT(floats_of(out), ElementsAre(18, 18));
  tape_.backward(out);
  std::vector<float> expected(block.elements(), 1000);
  std::fill_n(expected.begin() + state_of(weight).offset(), 2, 1003);
  EXPECT_EQ(floats_of(binding.gradient), expected);
}

TEST_P(Autograd, ARecomputationRepeatsItsKeysAndStopsAtTheLastSavePoint) {
  Context first = enter({.random_key = RandomKey(1)});
  const Tensor x = full({1}, DType::fp32, 1);
  twice(twice(x));
  ASSERT_EQ(first.save_points(), 2);
  const Tensor marker = zeros({1}, DType::fp32);

  Context again = enter({.random_key = RandomKey(1), .recompute_save_points = 2});
  const Tensor needed = twice(x);
  twice(needed);
  sum_into(marker, x, x);
  EXPECT_THAT(floats_of(needed), ElementsAre(2));
  EXPECT_THAT(floats_of(marker), ElementsAre(0));
  const RandomKey key = first.next_random_key();
  EXPECT_TRUE(again.next_random_key() == key);
  EXPECT_FALSE(again.next_random_key() == key);
}

TEST_P(Autograd, OpsRefuseATensorFromTheHost) {
  const Context context = enter({});
  const Tensor here = zeros({1}, DType::fp32), absent, there = Tensor::zeros({7}, DType::fp32);
  EXPECT_THAT(error_of([&] {
                check_resident("op", {&here, &absent, &there});
              }),
              HasSubstr("op: the tensor [7] is not on the device"));
}

TEST(SparseGradient, SumsRowsInFp32AndReportsTheChangeInSquares) {
  const Tensor dense = Tensor::from(std::vector<float>{1, 1, 2, 3}).to(DType::bf16);
  const Tensor row = Tensor::from(std::vector<float>{1, -1}).to(DType::bf16);
  SparseGradient sparse;
  for (int i = 0; i < 510; ++i) sparse.add(2, address_of(row), DType::bf16, 2);
  EXPECT_EQ(sparse.add_to(dense), 512 * 512 + 508 * 508 - 2 * 2 - 3 * 3);
  EXPECT_THAT(floats_of(dense), ElementsAre(1, 1, 512, -508));
}

}  // namespace
}  // namespace rondo::test
