#include "rondo/kernels/decoder_ops.h"
#include "rondo/models/blocks.h"
#include "rondo/models/mixers.h"
#include "rondo/models/norm_weight.h"
#include "rondo/models/projections.h"

namespace rondo {
namespace {

class SelfAttention final : public Mixer {
 public:
  SelfAttention(const DecoderConfig& config, const BlockConfig& block, const std::string& path)
      : heads_(config.heads),
        frequencies_(config.inverse_frequencies),
        rotated_(2 * std::ssize(frequencies_)),
        rope_scale_(config.rope_scale),
        eps_(config.norm_eps),
        window_(block.window),
        is_gated_(config.gated_attention),
        qkv_(add_module("", Projections(config, path, config.hidden_size,
                                        {{"q_proj", width(heads_.query) * (is_gated_ ? 2 : 1)},
                                         {"k_proj", width(heads_.key_value)},
                                         {"v_proj", width(heads_.key_value)}},
                                        config.qkv_bias))),
        output_(add_module("", Projections(config, path, width(heads_.query),
                                           {{"o_proj", config.hidden_size}}, config.output_bias))) {
    frequencies_.resize(heads_.size / 2);
    if (config.qk_norm) {
      const Initializer start = NormWeight::initializer(config);
      query_norm_ = {config, add_parameter("q_norm.weight", {heads_.size}, start)};
      key_norm_ = {config, add_parameter("k_norm.weight", {heads_.size}, start)};
    }
    if (config.attention_sinks)
      sinks_ = add_parameter("sinks", {heads_.query}, {.stddev = config.initializer_stddev});
  }

  Tensor operator()(const Tensor& x, const Value& input) const override {
    const Tensor& positions = input["positions"].tensor();
    if (!is_gated_) {
      return output_(mix(qk_norm_rope(qkv_(x), positions, heads_,
                                      {frequencies_, rope_scale_, query_norm_, key_norm_, eps_}),
                         input));
    }
    const std::int64_t tokens = x.size(0);
    const std::vector<Tensor> parts = split_with_sizes(
        qkv_(x), {2 * width(heads_.query), width(heads_.key_value), width(heads_.key_value)}, 1);
    const std::vector<Tensor> halves =
        chunk(reshape(parts[0], {tokens, heads_.query, 2L * heads_.size}), 2, 2);
    const Tensor queries = pair_up(flatten(halves[0], 1));
    const Tensor qkv =
        qk_norm_rope(cat({queries, pair_up(parts[1]), parts[2]}, 1), positions, heads_,
                     {frequencies_, 1, paired_norm(query_norm_), paired_norm(key_norm_), eps_});
    return output_(mul(mix(qkv, input), sigmoid(flatten(halves[1], 1))));
  }

 private:
  std::int64_t width(int heads) const { return std::int64_t{heads} * heads_.size; }

  // Where only the start of a head is rotated, this moves its second half to the head's middle, as
  // qk_norm_rope expects. The rest then turns at a frequency of 0. Scores do not depend on the
  // order.
  Tensor pair_up(const Tensor& x) const {
    const Shape runs = {x.numel() / heads_.size, heads_.size / rotated_, 2, rotated_ / 2};
    return reshape(transpose(reshape(x, runs), 1, 2), x.shape());
  }

  // It takes YaRN's factor, which is for the rotated part alone.
  Tensor paired_norm(const Tensor& weight) const {
    if (rope_scale_ == 1) return pair_up(weight);
    return pair_up(
        cat({mul(slice(weight, 0, 0, rotated_), rope_scale_), slice(weight, 0, rotated_)}));
  }

  Tensor mix(const Tensor& qkv, const Value& input) const {
    const AttentionOptions options{window_, sinks_};
    if (const Value* cache = find_entry(input, "cache")) {
      const Tensor& slots = input["slots"].tensor();
      store_keys(cache->tensor(), qkv, slots, heads_);
      if (find_entry(input, "offsets") == nullptr)
        return attend_to_cache(qkv, cache->tensor(), slots, input["positions"].tensor(), heads_,
                               options);
    }
    return attend(qkv, input["offsets"].tensor(), input["max_length"].integer(), heads_, options);
  }

  Heads heads_;
  std::vector<float> frequencies_;
  std::int64_t rotated_;
  float rope_scale_, eps_;
  std::int64_t window_;
  bool is_gated_;
  const Projections &qkv_, &output_;
  NormWeight query_norm_, key_norm_;
  Parameter sinks_;
};

}  // namespace

std::shared_ptr<Mixer> make_attention(const DecoderConfig& config, const BlockConfig& block,
                                      const std::string& path) {
  return std::make_shared<SelfAttention>(config, block, path);
}

}  // namespace rondo
