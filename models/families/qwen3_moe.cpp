#include <algorithm>

#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = config.output_bias = settings.flag("attention_bias", false);
  config.qk_norm = true;
  config.experts = read_experts(settings, 8);
  config.experts.width = settings.count("moe_intermediate_size", 768);
  config.experts.normalizes = settings.flag("norm_topk_prob", false);

  const std::int64_t window =
      settings.flag("use_sliding_window", false) ? read_window(settings, 4096) : 0;
  const std::int64_t step = settings.count("decoder_sparse_step", 1);
  const Json* dense = settings.find("mlp_only_layers");
  if (dense != nullptr && !dense->is_array())
    settings.refuse("mlp_only_layers", "expected a list of blocks' numbers");
  for (std::int64_t i = 0; i < std::ssize(config.blocks); ++i) {
    const bool is_dense = dense != nullptr && std::count(dense->begin(), dense->end(), Json(i)) > 0;
    config.blocks[i] = {!is_dense && (i + 1) % step == 0, window};
  }
}

}  // namespace

const Family kQwen3Moe{.model_type = "qwen3_moe",
                       .architecture = "Qwen3MoeForCausalLM",
                       .key_value_heads = 4,
                       .max_positions = 32768,
                       .customize = customize};

}  // namespace rondo
