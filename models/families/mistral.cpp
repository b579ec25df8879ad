#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  const std::int64_t window = read_window(settings, 4096);
  if (apply_layer_types(settings, window, config)) return;
  for (BlockConfig& block : config.blocks) block.window = window;
}

}  // namespace

const Family kMistral{.model_type = "mistral",
                      .architecture = "MistralForCausalLM",
                      .key_value_heads = 8,
                      .max_positions = 131072,
                      .customize = customize};

}  // namespace rondo
