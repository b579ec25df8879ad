#include <algorithm>
#include <charconv>
#include <cmath>

#include "rondo/core/device.h"
#include "rondo/kernels/custom_op.h"
#include "rondo/kernels/operands.h"

namespace rondo {
namespace {

using Tensors = std::vector<Tensor>;

// The function that gradcheck is given, on its device.
class Probe final : public Allocator {
 public:
  Probe(std::function<Tensor(const Tensors&)> function, const std::string& device)
      : function_(std::move(function)) {
    if (device == "host") return;
    const char* end = device.data() + device.size();
    int index = -1;
    RONDO_CHECK(device.starts_with("cuda:") &&
                    std::from_chars(device.data() + 5, end, index).ptr == end && index >= 0,
                "gradcheck: '{}' is not a device. Use host or cuda:0.", device);
    const CudaDevices cuda = find_cuda_devices();
    RONDO_CHECK(index < cuda.count, "gradcheck: there is no {}: {}", device,
                cuda.count == 0 ? cuda.problem : "fewer devices are visible");
    device_ = make_cuda_device(index, {.bypass_arena = true});
    stream_ = &device_->add_stream();
  }

  std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& stream) override {
    return device_ ? device_->allocate(bytes, stream) : allocate_host(bytes);
  }

  Tensor value(const Tensors& inputs) {
    const Context context(*stream_, *this, {.is_training = true});
    Tensors arguments;
    return call(inputs, arguments).to_host();
  }

  // One for each input, or no tensor if backward did not reach it.
  Tensors gradients(const Tensors& inputs, const Tensor& of_output) {
    Tape tape;
    Tensors arguments;
    const Context context(*stream_, *this);
    {
      const Context recording(*stream_, *this, {.tape = &tape, .is_training = true});
      add_gradient(call(inputs, arguments), copy_here(of_output));
    }
    tape.backward();
    for (Tensor& argument : arguments) argument = take_gradient(argument).to_host();
    return arguments;
  }

 private:
  Tensor call(const Tensors& inputs, Tensors& arguments) {
    for (const Tensor& input : inputs) {
      const Tensor copy = copy_here(input);
      arguments.push_back(input.dtype() == DType::fp32 ? as_leaf(copy) : copy);
    }
    Tensor output = function_(arguments);
    RONDO_CHECK(output.defined() && output.dtype() == DType::fp32,
                "gradcheck: the function must return an fp32 tensor");
    return output;
  }

  std::function<Tensor(const Tensors&)> function_;
  std::shared_ptr<Device> device_;
  HostStream host_stream_;
  Stream* stream_ = &host_stream_;
};

// The derivatives of all the output's elements by one element of an input.
std::vector<double> central_differences(Probe& probe, Tensors inputs, std::size_t input,
                                        std::int64_t element, double eps) {
  const Tensor original = inputs[input];
  const auto value_at = [&](float place) {
    inputs[input] = copy_on_heap(original);
    inputs[input].elements<float>()[element] = place;
    return probe.value(inputs);
  };
  const auto low = static_cast<float>(original.elements<float>()[element] - eps);
  const auto high = static_cast<float>(original.elements<float>()[element] + eps);
  const Tensor below = value_at(low);
  const Tensor above = value_at(high);
  RONDO_CHECK(below.shape() == above.shape(),
              "gradcheck: the result's shape depends on the values");
  std::vector<double> slopes(above.numel());
  const float* from = address_of<float>(below);
  const float* to = address_of<float>(above);
  for (std::size_t i = 0; i < slopes.size(); ++i)
    slopes[i] = (double{to[i]} - from[i]) / (double{high} - low);
  return slopes;
}

struct Miss {
  // The error, over what is allowed.
  double excess = 0;
  std::size_t output = 0;
  double slope = 0;
};

// No one step suits fp32: a bend needs a small one, and a large result's rounding a large one. So
// each derivative is held to the nearest of three estimates, which are made only as needed.
Miss worst_miss(const std::vector<double>& derivatives, const GradcheckOptions& options,
                const std::function<std::vector<double>(double eps)>& slopes_at) {
  std::vector<Miss> misses(derivatives.size());
  Miss worst;
  for (const double factor : {1.0, 0.125, 8.0}) {
    const std::vector<double> slopes = slopes_at(factor * options.eps);
    for (std::size_t i = 0; i < misses.size(); ++i) {
      const double slope = slopes.at(i);
      const double excess =
          std::abs(derivatives[i] - slope) / (options.atol + options.rtol * std::abs(slope));
      if (factor == 1 || excess < misses[i].excess)
        misses[i] = {std::isnan(excess) ? HUGE_VAL : excess, i, slope};
    }
    worst = *std::max_element(misses.begin(), misses.end(),
                              [](const Miss& a, const Miss& b) { return a.excess < b.excess; });
    if (worst.excess <= 1) break;
  }
  return worst;
}

}  // namespace

GradcheckResult gradcheck(const std::function<Tensor(const Tensors&)>& function,
                          const Tensors& inputs, const GradcheckOptions& options) {
  RONDO_CHECK(options.eps > 0 && options.atol > 0 && options.rtol >= 0,
              "gradcheck: eps and atol must be positive, and rtol not negative");
  std::int64_t variables = 0;
  for (const Tensor& input : inputs) {
    RONDO_CHECK(input.on_host() && (input.dtype() == DType::fp32 || !is_floating(input.dtype())),
                "gradcheck: each input must be in host memory, and hold fp32 or integers");
    if (input.dtype() == DType::fp32) variables += input.numel();
  }
  Probe probe(function, options.device);
  const Shape shape = probe.value(inputs).shape();
  RONDO_CHECK(variables > 0 && numel(shape) > 0,
              "gradcheck: there is nothing to check, with {} fp32 elements in the inputs and {} in "
              "the result",
              variables, numel(shape));

  constexpr float kSeed = -2;  // not 1, which would hide a backward that ignores it
  std::vector<Tensors> claimed;
  for (std::int64_t output = 0; output < numel(shape); ++output) {
    const Tensor one_hot = Tensor::zeros(shape, DType::fp32);
    one_hot.elements<float>()[output] = kSeed;
    claimed.push_back(probe.gradients(inputs, one_hot));
  }

  GradcheckResult result{.passed = true};
  double worst = 1;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (inputs[input].dtype() != DType::fp32) continue;
    for (std::int64_t element = 0; element < inputs[input].numel(); ++element) {
      std::vector<double> derivatives;
      for (const Tensors& gradients : claimed) {
        const float* gradient = address_of<float>(gradients[input]);
        derivatives.push_back(gradient != nullptr ? gradient[element] / kSeed : 0);
      }
      const Miss miss = worst_miss(derivatives, options, [&](double eps) {
        return central_differences(probe, inputs, input, element, eps);
      });
      if (miss.excess <= worst) continue;
      worst = miss.excess;
      result = {false,
                fmt::format("the derivative of the result's element {} by element {} of input {} "
                            "is {:.6g} by backward, but {:.6g} by finite differences",
                            miss.output, element, input, derivatives[miss.output], miss.slope)};
    }
  }
  return result;
}

}  // namespace rondo
