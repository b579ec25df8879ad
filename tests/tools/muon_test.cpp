// The example of an optimizer of one's own, against torch.optim.

#include "rondo/tools/examples/muon.h"

#include <gtest/gtest.h>

#include "rondo/core/json.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/models/state_dict.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

// Under TotalOfOutputs, its weight's gradient is its input.
class Weighing final : public Layer {
 public:
  explicit Weighing(const Shape& shape) : weight(add_parameter("weight", shape, {})) {}
  Value forward(const Value& x) const override { return x.tensor() * weight; }

  Parameter weight;
};

class TotalOfOutputs final : public Loss {
 public:
  Tensor forward(const Value& y, const Value& /*labels*/) const override { return sum(y.tensor()); }
};

Tensor weights_after(const Muon& muon, const Tensor& initial, const Tensor& gradients) {
  const auto layer = std::make_shared<Weighing>(initial.shape());
  initialize({layer}, DType::fp32, 0);
  layer->weight.write(initial);
  Pipeline pipeline(Runtime({.devices = "cpu"}), {layer}, {.run = {.micro_batches = 1}});
  for (std::int64_t step = 0; step < gradients.size(0); ++step) {
    const Tensor gradient = view(gradients, step * initial.numel(), initial.shape());
    pipeline.forward_backward(gradient, gradient, std::make_shared<TotalOfOutputs>());
    pipeline.step(muon);
  }
  pipeline.synchronize();
  return layer->weight.read();
}

TEST(Muon, MatchesPyTorchOnTheSharedReference) {
  // The reference's own figure for what orthogonalising in fp32 changes. Weights move by 0.15.
  constexpr double kTolerance = 1e-3;
  const std::filesystem::path folder = shared_dir() / "reference/optim";
  SKIP_WITHOUT(folder);
  const StateDict inputs = load_safetensors(folder / "inputs.safetensors");
  const StateDict results = load_safetensors(folder / "expected.safetensors");
  const Json cases = read_json_object(folder / "cases.json").at("cases");
  int compared = 0;
  for (const Json& entry : cases) {
    if (entry.at("optimizer") != "Muon") continue;
    const Json& given = entry.at("hyperparameters");
    const Muon muon({given["lr"], given["weight_decay"], given["momentum"], given["nesterov"],
                     given["adjust_lr_fn"] == "match_rms_adamw"});
    for (const std::string& name : entry.at("parameters").get<std::vector<std::string>>()) {
      const Tensor actual = weights_after(muon, inputs.at(name + ".initial").to(DType::fp32),
                                          inputs.at(name + ".gradients").to(DType::fp32));
      const Tensor& expected = results.at(entry.at("name").get<std::string>() + '.' + name);
      for (std::int64_t i = 0; i < expected.numel(); ++i) {
        ASSERT_NEAR(actual.elements<float>()[i], expected.elements<float>()[i], kTolerance)
            << entry.at("name") << ' ' << name << " at " << i;
      }
      ++compared;
    }
  }
  EXPECT_EQ(compared, 4);
}

}  // namespace
}  // namespace rondo::test
