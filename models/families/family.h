#pragma once

#include <optional>
#include <string_view>

#include "rondo/models/decoder_config.h"
#include "rondo/models/settings.h"

namespace rondo {

/// What sets a family apart, and transformers' defaults for keys that a config may leave out.
struct Family {
  std::string_view model_type;
  std::string_view architecture;
  std::optional<std::int64_t> head_size = {};
  std::optional<std::int64_t> key_value_heads = {};
  std::int64_t max_positions = 0;
  double norm_eps = 1e-6;
  /// Set if it may rotate only the start of each head. For text, its multimodal RoPE is the plain
  /// one.
  std::optional<double> rotated_share = {};
  std::optional<std::int64_t> intermediate_size = {};
  /// Runs once the keys that all families share have been read.
  void (*customize)(const Settings& settings, DecoderConfig& config) = nullptr;
};

/// Each is defined in a file of this folder.
// clang-format off
#define RONDO_FAMILIES(X) \
  X(kLlama)               \
  X(kMistral)             \
  X(kQwen2)               \
  X(kQwen3)               \
  X(kQwen3Moe)            \
  X(kQwen35)              \
  X(kQwen35Moe)           \
  X(kGptOss)
// clang-format on

#define RONDO_DECLARE_FAMILY(name) extern const Family name;
RONDO_FAMILIES(RONDO_DECLARE_FAMILY)
#undef RONDO_DECLARE_FAMILY

// What several families read alike.

/// The key `sliding_window`, or 0 if that is null.
std::int64_t read_window(const Settings& settings, std::int64_t fallback);
/// Gives `window` to the blocks that `layer_types` calls sliding. Returns false without that key.
bool apply_layer_types(const Settings& settings, std::int64_t window, DecoderConfig& config);
/// Qwen's configs name a window even when it is switched off, or starts after the last block.
void read_qwen_windows(const Settings& settings, DecoderConfig& config);
/// The number of experts, and how many a token uses.
ExpertsConfig read_experts(const Settings& settings, std::int64_t per_token,
                           std::int64_t count = 128);

}  // namespace rondo
