#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "rondo/models/resnet.h"
#include "rondo/tools/images/batches.h"

namespace rondo::images {

constexpr int kLargestImageSide = 4096;

/// What an image model's config.json says, in timm's format. Weights alone have an empty card.
struct ModelCard {
  /// Such as "resnet18".
  std::string architecture;
  /// Empty if it names none.
  std::vector<std::string> classes;
  std::optional<Preprocessing> preprocessing;
  /// Whether a run of Rondo's wrote it.
  bool is_own = false;
};

ModelCard read_model_card(const std::filesystem::path& folder);
void write_model_card(const std::filesystem::path& folder, const ResNetConfig& config,
                      const std::vector<std::string>& classes, const Preprocessing& preprocessing);

}  // namespace rondo::images
