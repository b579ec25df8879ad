#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace rondo {

/// A new LoRA adapter on a frozen base; see docs/lora.md.
struct LoraOptions {
  /// 0 for none.
  std::int64_t rank = 0;
  /// The adapter's product is scaled by alpha / rank. By default twice the rank.
  std::optional<double> alpha = {};
  /// On the adapter's input.
  std::optional<double> dropout = {};
  /// Projections, such as "q_proj", or "attention", "mlp" or "all". By default all of them in a
  /// dense model, and attention's in a mixture of experts.
  std::vector<std::string> targets = {};
  /// Modules that are trained whole beside it, such as "embed_tokens" and "lm_head".
  std::vector<std::string> train_modules = {};
};

/// How a frozen base's projections are stored.
enum class Quantize { none, nf4 };

}  // namespace rondo
