// Llama 2 and 3, and the models that are published as such: Yi and SmolLM2, for example.

#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = config.output_bias = settings.flag("attention_bias", false);
  config.mlp_bias = settings.flag("mlp_bias", false);
  apply_layer_types(settings, 0, config);
  if (config.hidden_size % config.heads.query != 0)
    settings.refuse("hidden_size", "transformers needs a multiple of num_attention_heads");
}

}  // namespace

const Family kLlama{.model_type = "llama",
                    .architecture = "LlamaForCausalLM",
                    .max_positions = 2048,
                    .customize = customize};

}  // namespace rondo
