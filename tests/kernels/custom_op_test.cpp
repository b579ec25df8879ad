#include "rondo/kernels/custom_op.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/autograd.h"
#include "rondo/core/eager.h"
#include "rondo/tests/kernels/harness.h"
#include "rondo/tests/support/paths.h"
#include "squared_relu.h"

// What a program uses around the ops: ops of its own, gradcheck and Eager.

namespace rondo::test {
namespace {

#define EXPECT_REFUSED(call, words) \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, error_of([&] { call; }))

// y = 3 x, by a kernel, with `backward`.
Tensor tripled(const Tensor& x, std::function<Tensors(const Tensor&)> backward) {
  const Tensor y = empty(x.shape(), x.dtype());
  run_kernel("tripled", {x, y}, {.cpu = [](std::span<const KernelTensor> tensors) {
               const std::span<float> from = tensors[0].elements<float>();
               std::transform(from.begin(), from.end(), tensors[1].elements<float>().begin(),
                              [](float value) { return 3 * value; });
             }});
  return with_backward("tripled", {x}, y, std::move(backward));
}

TEST(Gradcheck, FindsEachKindOfWrongBackward) {
  const auto message = [](Tensors (*backward)(const Tensor&)) {
    const GradcheckResult result =
        gradcheck([&](const Tensors& in) { return tripled(in[0], backward); },
                  {Tensor::from(std::vector<float>{0.5F})});
    EXPECT_EQ(result.passed, result.message.empty());
    return result.message.substr(0, result.message.find(", but"));
  };
  const std::string start = "the derivative of the result's element 0 by element 0 of input 0 is ";
  EXPECT_EQ(message([](const Tensor& dy) { return Tensors{dy * 3}; }), "");
  EXPECT_EQ(message([](const Tensor& dy) { return Tensors{dy * 3.01}; }),
            start + "3.01 by backward");
  EXPECT_EQ(message([](const Tensor& dy) { return Tensors{dy * 0 + 3}; }),
            start + "-1.5 by backward");
  EXPECT_EQ(message([](const Tensor&) { return Tensors(1); }), start + "0 by backward");
  EXPECT_NE(message([](const Tensor& dy) { return Tensors{dy * NAN}; }), "");
  EXPECT_REFUSED(message([](const Tensor&) { return Tensors(); }),
                 "tripled: backward returned 0 gradients for 1 inputs");
  EXPECT_REFUSED(message([](const Tensor& dy) { return Tensors{sum(dy)}; }),
                 "tripled: backward returned fp32 [] for input 0, which is fp32 [1]");
}

TEST(Gradcheck, RefusesWhatItCannotCheck) {
  const auto first = [](const Tensors& in) { return to_dtype(in[0], DType::fp32); };
  EXPECT_REFUSED(gradcheck(first, {Tensor::zeros({1}, DType::bf16)}), "hold fp32 or integers");
  EXPECT_REFUSED(gradcheck(first, {Tensor::zeros({1}, DType::int32)}), "nothing to check");
  for (const char* device : {"gpu", "cuda:", "cuda:-1", "cuda:0,1"})
    EXPECT_REFUSED(gradcheck(first, {}, {.device = device}), "is not a device");
}

class CustomOp : public InContext {};

TEST_P(CustomOp, HasSeveralOutputsAndABackwardInOps) {
  const auto function = [](const Tensors& in) {
    const Tensor &a = in[0], &b = in[1];
    const Tensors outputs =
        with_backward("three", in, {a * b, argmax(a), a - b}, [a, b](const Tensors& dy) {
          EXPECT_FALSE(dy[1].defined());
          return Tensors{dy[0] * b + dy[2], dy[0] * a - dy[2]};
        });
    return dropout(outputs[0], 0.25);
  };
  const Tensor x = Tensor::from(std::vector<float>{0.5F, -1, 2});
  const GradcheckResult result =
      gradcheck(function, {x, x}, {.device = on_cuda() ? "cuda:0" : "host"});
  EXPECT_TRUE(result.passed) << result.message;

  // Here backward runs where ops are recorded.
  const Tensor leaf = as_leaf(upload(x));
  tape().backward(sum(function({leaf, leaf})));
  EXPECT_EQ(floats_of(take_gradient(leaf)), std::vector<float>({1, -2, 4}));
}

TEST_P(CustomOp, CanAskInBackwardWhichGradientsAreWanted) {
  const Tensor a = as_leaf(full({1}, DType::fp32, 2));
  const Tensor b = full({1}, DType::fp32, 3);
  tape().backward(sum(with_backward("product", {a, b}, a * b, [a, b](const Tensor& dy) {
    EXPECT_FALSE(needs_gradient(b));
    return Tensors{needs_gradient(a) ? dy * b : Tensor(), Tensor()};
  })));
  const Tensor gradient = take_gradient(a);
  ASSERT_TRUE(gradient.defined());
  EXPECT_EQ(floats_of(gradient), std::vector<float>({3}));
}

TEST_P(CustomOp, RunsTheExamplesKernel) {
  const Tensor x = Tensor::from(std::vector<float>{-1, 0.5F, 3});
  EXPECT_EQ(floats_of(squared_relu(to_device(x))), std::vector<float>({0, 0.25F, 9}));
  const GradcheckResult result = gradcheck([](const Tensors& in) { return squared_relu(in[0]); },
                                           {x}, {.device = on_cuda() ? "cuda:0" : "host"});
  EXPECT_TRUE(result.passed) << result.message;
}

TEST_P(CustomOp, NamesAMissingKernel) {
  EXPECT_REFUSED(run_kernel("mine", {}, {}),
                 on_cuda() ? "mine: the op has no CUDA kernel" : "mine: the op has no CPU kernel");
}

INSTANTIATE_ON_EACH_DEVICE(CustomOp);

// y = x weight + bias, and a count of its passes.
class Affine final : public Layer {
 public:
  Value forward(const Value& x) const override {
    passes.set(passes + 1);
    return x.tensor() * weight + bias;
  }

  Parameter weight = add_parameter("weight", {2}, {.mean = 2});
  Parameter bias = add_parameter("bias", {}, {.mean = 1});
  Buffer passes = add_buffer("passes", Tensor::zeros({}, DType::fp32));
};

TEST(Eager, RunsAModuleForwardAndBackward) {
  for (const DType dtype : kDtypes) {
    const auto layer = std::make_shared<Affine>();
    initialize({layer}, dtype, 0);
    layer->bias.set_trainable(false);
    {
      Eager eager({layer, layer});
      const Tensor x = eager.variable(Tensor::from(Floats{256, 2, 1, 4}, {2, 2}).to(dtype));
      for (int pass = 0; pass < 2; ++pass) eager.backward(sum(layer->forward(x).tensor()));
      EXPECT_EQ(floats_of(eager.gradient(x)), Floats(4, 4));
      EXPECT_EQ(floats_of(eager.gradient(layer->weight)), Floats({514, 12})) << "bf16 lacks 257";
      EXPECT_EQ(floats_of(eager.gradient(layer->bias)), Floats({0}));
      layer->weight.write(Tensor::from(Floats{0, 1}));
      EXPECT_EQ(floats_of(layer->forward(x).tensor()), Floats({1, 3, 1, 5}));
    }
    EXPECT_EQ(floats_of(layer->passes.read()), Floats({3}));
  }
}

TEST(Eager, KeepsTheOpsThatALossDoesNotReach) {
  Eager eager;
  const Tensor generator = eager.variable(Tensor::from(Floats{2}));
  const Tensor critic = eager.variable(Tensor::from(Floats{5}));
  const Tensor fake = tripled(square(generator), [](const Tensor& dy) { return Tensors{3 * dy}; });
  eager.backward(sum(critic * detach(fake)));
  EXPECT_EQ(floats_of(eager.gradient(critic)), Floats{12});
  eager.discard_gradients();
  const Tensor loss = sum(critic * fake);
  eager.backward(loss);
  EXPECT_EQ(floats_of(eager.gradient(critic)), Floats{12});
  EXPECT_EQ(floats_of(eager.gradient(generator)), Floats{60});

  EXPECT_REFUSED(eager.backward(loss), "an earlier backward has run");
  EXPECT_REFUSED(eager.backward(sum(fake)), "an earlier backward has run");
  EXPECT_REFUSED(eager.gradient(fake), "did not come from Eager::variable");
  eager.backward(sum(generator));
  EXPECT_EQ(floats_of(eager.gradient(generator)), Floats{61});
}

TEST(Eager, ReleasesTheOpsThatNoTensorLeadsTo) {
  Eager eager;
  const Tensor x = eager.variable(Tensor::zeros({1}, DType::fp32));
  const std::weak_ptr<Storage> kept = TensorParts::storage(exp(x));
  EXPECT_FALSE(kept.expired());
  eager.backward(sum(x));
  EXPECT_TRUE(kept.expired());
}

TEST(Eager, SharesBuffersAndDiscardsGradientsWhileItLives) {
  const auto layer = std::make_shared<Affine>();
  initialize({layer}, DType::fp32, 0);
  Eager eager({layer});
  const Tensor x = Tensor::from(Floats{3, 4});
  eager.backward(sum((*layer)(x)));
  EXPECT_EQ(floats_of(layer->passes.read()), Floats{1});
  layer->passes.write(Tensor::from(Floats{10}, {}));
  const Tensor loss = sum((*layer)(x));
  eager.discard_gradients();
  eager.backward(loss);
  EXPECT_EQ(floats_of(layer->passes.read()), Floats{11});
  EXPECT_EQ(floats_of(eager.gradient(layer->weight)), Floats({3, 4}));
}

TEST(Eager, ChangesAndRecordsNothingInEvaluation) {
  const auto layer = std::make_shared<Affine>();
  initialize({layer}, DType::fp32, 0);
  const Tensor x = Tensor::zeros({2}, DType::fp32);
  {
    Eager eager({layer}, {.training = false, .gradients = false});
    const Tensor y = dropout(layer->forward(x).tensor());
    EXPECT_EQ(floats_of(y), std::vector<float>({1, 1}));
    EXPECT_REFUSED(eager.backward(sum(y)), "EagerOptions::gradients is off");
    EXPECT_REFUSED(eager.backward(y), "a loss is one fp32 number");
  }
  EXPECT_EQ(floats_of(layer->passes.read()), std::vector<float>({0}));
  const Eager without_modules;
  EXPECT_REFUSED(add(x, layer->weight), "give its module to Eager");
  EXPECT_REFUSED(without_modules.gradient(layer->weight), "in none of this Eager's modules");
}

}  // namespace
}  // namespace rondo::test
