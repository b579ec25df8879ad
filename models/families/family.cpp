#include "rondo/models/families/family.h"

#include <fmt/core.h>

namespace rondo {

std::int64_t read_window(const Settings& settings, std::int64_t fallback) {
  if (settings.json().contains("sliding_window") && settings.find("sliding_window") == nullptr)
    return 0;
  return settings.count("sliding_window", fallback);
}

bool apply_layer_types(const Settings& settings, std::int64_t window, DecoderConfig& config) {
  const Json* types = settings.find("layer_types");
  for (std::size_t i = 0; types != nullptr && i < config.blocks.size(); ++i) {
    const std::string type = types->at(i).dump(-1, ' ', true);
    if (type == R"("full_attention")") continue;
    if (type != R"("sliding_attention")") {
      settings.refuse(
          "layer_types",
          fmt::format("Rondo implements full_attention and sliding_attention, not {:.40}", type));
    }
    if (window == 0)
      settings.refuse("layer_types", "it has sliding_attention, and no sliding_window is in use");
    config.blocks[i].window = window;
  }
  return types != nullptr;
}

void read_qwen_windows(const Settings& settings, DecoderConfig& config) {
  const std::int64_t window =
      settings.flag("use_sliding_window", false) ? read_window(settings, 4096) : 0;
  if (apply_layer_types(settings, window, config) || window == 0) return;
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    if (static_cast<double>(i) >= settings.number("max_window_layers", 28))
      config.blocks[i].window = window;
  }
}

ExpertsConfig read_experts(const Settings& settings, std::int64_t per_token, std::int64_t count) {
  constexpr std::int64_t kMaxExperts = 4096;
  // transformers 4 and 5 spell the count differently.
  const ExpertsConfig experts{
      .count = settings.count("num_local_experts", settings.count("num_experts", count)),
      .per_token = settings.count("num_experts_per_tok", per_token)};
  if (experts.count > kMaxExperts || experts.per_token > experts.count) {
    settings.refuse("num_experts_per_tok",
                    fmt::format("a token cannot use {} of {} experts, and a block has at most {}",
                                experts.per_token, experts.count, kMaxExperts));
  }
  return experts;
}

}  // namespace rondo
