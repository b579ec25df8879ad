#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = true;
  read_qwen_windows(settings, config);
}

}  // namespace

const Family kQwen2{.model_type = "qwen2",
                    .architecture = "Qwen2ForCausalLM",
                    .key_value_heads = 32,
                    .max_positions = 32768,
                    .customize = customize};

}  // namespace rondo
