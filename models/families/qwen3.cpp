#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = config.output_bias = settings.flag("attention_bias", false);
  config.qk_norm = true;
  read_qwen_windows(settings, config);
}

}  // namespace

const Family kQwen3{.model_type = "qwen3",
                    .architecture = "Qwen3ForCausalLM",
                    .head_size = 128,
                    .key_value_heads = 32,
                    .max_positions = 32768,
                    .customize = customize};

}  // namespace rondo
