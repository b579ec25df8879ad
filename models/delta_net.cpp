#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/blocks.h"
#include "rondo/models/mixers.h"
#include "rondo/models/projections.h"

namespace rondo {
namespace {

class DeltaNet final : public Mixer {
 public:
  DeltaNet(const DecoderConfig& config, const std::string& path)
      : heads_(config.delta_heads),
        taps_(config.conv_taps),
        eps_(config.norm_eps),
        qkv_(add_projections(config, path, config.hidden_size,
                             {{"in_proj_qkv", heads_.qkv_width()}})),
        gate_(add_projections(config, path, config.hidden_size,
                              {{"in_proj_z", heads_.value_width()}})),
        rates_(add_projections(config, path, config.hidden_size,
                               {{"in_proj_b", heads_.value}, {"in_proj_a", heads_.value}})),
        output_(add_projections(config, path, heads_.value_width(),
                                {{"out_proj", config.hidden_size}})),
        conv_(add_parameter("conv1d.weight", {heads_.qkv_width(), 1, taps_},
                            {.stddev = config.initializer_stddev})),
        step_bias_(add_parameter("dt_bias", {heads_.value}, {.mean = 1})),
        // Rates from 1 to 16.
        log_rates_(add_parameter("A_log", {heads_.value}, {.mean = 1.386F, .bound = 1.386F})),
        norm_(add_parameter("norm.weight", {heads_.value_size}, {.mean = 1})) {}

  Tensor operator()(const Tensor& x, const Value& input) const override {
    const std::int64_t tokens = x.size(0);
    const auto wide = [](const Tensor& tensor) { return to_dtype(tensor, DType::fp32); };
    const std::vector<Tensor> rates = chunk(wide(rates_(x)), 2, 1);
    const Tensor log_decays = -exp(wide(log_rates_)) * softplus(rates[1] + wide(step_bias_));

    const Value* offsets = find_entry(input, "offsets");
    CarriedState carried;
    if (const Value* cache = find_entry(input, "cache"))
      carried = {cache->list()[0].tensor(), input["places"].tensor(), offsets == nullptr};
    const Tensor mixed = delta_rule(
        silu(convolve(qkv_(x), input)), log_decays, sigmoid(rates[0]),
        offsets != nullptr ? offsets->tensor() : input["one_each"].tensor(), heads_, carried);
    const Tensor normed =
        rms_norm(reshape(mixed, {tokens, heads_.value, heads_.value_size}), norm_, eps_);
    return output_(flatten(normed, 1) * silu(gate_(x)));
  }

 private:
  const Projections& add_projections(const DecoderConfig& config, const std::string& path,
                                     std::int64_t in, const Projections::Outputs& outputs) {
    return add_module("", Projections(config, path, in, outputs, /*with_bias=*/false));
  }

  Tensor convolve(const Tensor& x, const Value& input) const {
    const Tensor weight = transpose(squeeze(conv_, 1), 0, 1);
    const Value* cache = find_entry(input, "cache");
    if (cache == nullptr) return short_conv(x, weight, input["positions"].tensor());

    const Tensor& recent = cache->list()[1].tensor();
    const Tensor& places = input["places"].tensor();
    const std::int64_t width = x.size(1);
    if (find_entry(input, "offsets") != nullptr) {
      const Tensor padded = cat({zeros({1, width}, x.dtype()), x});
      const Tensor last = index_select(padded, 0, input["last_tokens"].tensor());
      store_rows(recent, places, reshape(last, {places.numel(), taps_ * width}));
      return short_conv(x, weight, input["positions"].tensor());
    }
    const Tensor window = cat({slice(index_select(recent, 0, places), 1, width), x}, 1);
    store_rows(recent, places, window);
    const Tensor terms = to_dtype(reshape(window, {x.size(0), taps_, width}), DType::fp32) *
                         to_dtype(weight, DType::fp32);
    return to_dtype(sum(terms, 1), x.dtype());
  }

  DeltaHeads heads_;
  std::int64_t taps_;
  float eps_;
  const Projections &qkv_, &gate_, &rates_, &output_;
  Parameter conv_, step_bias_, log_rates_, norm_;
};

}  // namespace

std::shared_ptr<Mixer> make_delta_net(const DecoderConfig& config, const std::string& path) {
  return std::make_shared<DeltaNet>(config, path);
}

}  // namespace rondo
