// The text models of Qwen3.5, dense and with experts. Most of their blocks have a DeltaNet in place
// of attention.

#include <fmt/core.h>

#include "rondo/kernels/heads.h"
#include "rondo/models/families/family.h"

namespace rondo {
namespace {

constexpr std::int64_t kMostHeads = 4096;
constexpr std::int64_t kMostTaps = 64;

std::int64_t read_up_to(const Settings& settings, const char* key, std::int64_t fallback,
                        std::int64_t most) {
  const std::int64_t count = settings.count(key, fallback);
  if (count > most) settings.refuse(key, fmt::format("expected at most {}", most));
  return count;
}

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = config.output_bias = settings.flag("attention_bias", false);
  config.qk_norm = config.gated_attention = config.norms_less_one = true;
  const auto read = [&](const char* key, std::int64_t fallback, std::int64_t most) {
    return static_cast<int>(read_up_to(settings, key, fallback, most));
  };
  config.delta_heads = {read("linear_num_key_heads", 16, kMostHeads),
                        read("linear_num_value_heads", 32, kMostHeads),
                        read("linear_key_head_dim", 128, kMaxHeadSize),
                        read("linear_value_head_dim", 128, kMaxHeadSize)};
  if (config.delta_heads.value % config.delta_heads.key != 0)
    settings.refuse("linear_num_key_heads", "expected a divisor of linear_num_value_heads");
  config.conv_taps = read("linear_conv_kernel_dim", 4, kMostTaps);

  const Json* types = settings.find("layer_types");
  const auto interval = static_cast<std::size_t>(settings.count("full_attention_interval", 4));
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    if (types != nullptr && types->at(i) != "full_attention" && types->at(i) != "linear_attention")
      settings.refuse("layer_types", "expected full_attention or linear_attention for each block");
    config.blocks[i].is_linear =
        types != nullptr ? types->at(i) == "linear_attention" : (i + 1) % interval != 0;
  }
}

void customize_mixture(const Settings& settings, DecoderConfig& config) {
  customize(settings, config);
  config.experts = read_experts(settings, 8, 256);
  config.experts.width = settings.count("moe_intermediate_size", 512);
  config.experts.shared_width = settings.count("shared_expert_intermediate_size", 512);
  for (BlockConfig& block : config.blocks) block.has_experts = true;
}

}  // namespace

const Family kQwen35{.model_type = "qwen3_5_text",
                     .architecture = "Qwen3_5ForCausalLM",
                     .head_size = 256,
                     .key_value_heads = 4,
                     .max_positions = 32768,
                     .rotated_share = 0.25,
                     .customize = customize};

const Family kQwen35Moe{.model_type = "qwen3_5_moe_text",
                        .architecture = "Qwen3_5MoeForCausalLM",
                        .head_size = 256,
                        .key_value_heads = 2,
                        .max_positions = 32768,
                        .rotated_share = 0.25,
                        .intermediate_size = 1,  // it has no dense block
                        .customize = customize_mixture};

}  // namespace rondo
