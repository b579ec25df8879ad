#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/models/nn.h"

namespace rondo {

enum class ResNetBlock { basic, bottleneck };

struct ResNetConfig {
  ResNetBlock block = ResNetBlock::basic;
  /// How many blocks each group has. Each group is twice as wide as the one before.
  std::vector<int> layers = {2, 2, 2, 2};
  std::int64_t width = 64;
  std::int64_t in_channels = 3;
  std::int64_t num_classes = 1000;
  /// The stem is a 3x3 convolution of half the width, with no stride or pooling, and the first
  /// group has a stride of 2 like the others.
  bool small_images = false;
};

/// Of "resnet18", "resnet34", "resnet50", "resnet101" or "resnet152", which have 1,000 classes, or
/// of "resnet-cifar", which is for small images and has 100. Nothing for any other name.
std::optional<ResNetConfig> resnet_config(std::string_view name);

/// torchvision's ResNet, with its names and first weights. Its layers are the stem, each block, and
/// the head. It takes images [batch, height, width, channels] in fp32, bf16 or fp16, and returns
/// logits [batch, classes] in the weights' dtype.
class ResNet : public nn::Sequential {
 public:
  /// With no weights yet: see `initialize`, or use `load_resnet`.
  explicit ResNet(const ResNetConfig& config);

  const ResNetConfig& config() const { return config_; }
  /// Writes the folder's model.safetensors in fp32, after any update that is under way.
  void save(const std::filesystem::path& folder) const;

 private:
  ResNetConfig config_;
};

struct ResNetOptions {
  /// What the devices compute in. By default bf16 where there is a GPU, else fp32.
  std::optional<DType> dtype = {};
  /// If stored weights have another number, the head starts afresh.
  std::optional<std::int64_t> num_classes = {};
  /// Stored weights must have this number.
  std::optional<std::int64_t> in_channels = {};
  std::uint64_t seed = 0;
  Log log = {};
};

/// `source` is a name that `resnet_config` knows, for random weights. Or it has torchvision's or
/// timm's weights, whose shapes give the config: a safetensors file, a folder, or a hub id such as
/// "timm/resnet18.a1_in1k".
ResNet load_resnet(const std::string& source, const ResNetOptions& options = {});

}  // namespace rondo
