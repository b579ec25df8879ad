#include "rondo/tools/images/model_card.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/settings.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFile = "config.json";
constexpr const char* kVersionKey = "rondo_format_version";
constexpr int kFormatVersion = 1;

std::vector<double> read_numbers(const Settings& settings, const char* key, std::size_t count,
                                 std::vector<double> fallback) {
  const Json* list = settings.find(key);
  if (list == nullptr && fallback.size() == count) return fallback;
  if (list == nullptr || !list->is_array() || list->size() != count ||
      !std::all_of(list->begin(), list->end(), [](const Json& item) { return item.is_number(); })) {
    settings.refuse(key, fmt::format("expected a list of {} numbers", count));
  }
  return list->get<std::vector<double>>();
}

Preprocessing read_preprocessing(const Settings& settings) {
  Preprocessing how;
  const std::vector<double> size = read_numbers(settings, "input_size", 3, {3, 224, 224});
  if ((size[0] != 1 && size[0] != 3) || std::min(size[1], size[2]) < 1 ||
      std::max(size[1], size[2]) > kLargestImageSide) {
    settings.refuse("input_size", fmt::format("expected 1 or 3 channels, and a height and a width "
                                              "from 1 to {}",
                                              kLargestImageSide));
  }
  how.size = {static_cast<int>(size[1]), static_cast<int>(size[2])};
  how.mean = read_numbers(settings, "mean", static_cast<std::size_t>(size[0]), how.mean);
  how.deviation = read_numbers(settings, "std", how.mean.size(), how.deviation);
  if (std::ranges::min(how.deviation) <= 0) settings.refuse("std", "expected numbers above 0");
  how.crop_share = settings.number("crop_pct", how.crop_share);
  if (how.crop_share < 0.1 || how.crop_share > 1)
    settings.refuse("crop_pct", "expected a number from 0.1 to 1");
  if (settings.text("crop_mode", "center") != "center")
    settings.refuse("crop_mode", "Rondo has only \"center\"");
  const std::string interpolation = settings.text("interpolation", "bilinear");
  if (interpolation != "bilinear" && interpolation != "bicubic")
    settings.refuse("interpolation", "expected \"bilinear\" or \"bicubic\"");
  if (interpolation == "bicubic") how.interpolation = Interpolation::bicubic;
  return how;
}

// The name under which torchvision and timm have this model, if they do.
std::optional<std::string> architecture_of(const ResNetConfig& config) {
  for (const char* name : {"resnet18", "resnet34", "resnet50", "resnet101", "resnet152"}) {
    const ResNetConfig plain = resnet_config(name).value();
    if (config.block == plain.block && config.layers == plain.layers &&
        config.width == plain.width && !config.small_images) {
      return name;
    }
  }
  return std::nullopt;
}

}  // namespace

ModelCard read_model_card(const fs::path& folder) {
  const fs::path file = folder / kFile;
  std::error_code error;
  if (!fs::exists(file, error)) return {};
  const Json json = read_json_object(file);
  const Settings settings(json, file.string() + ": ");
  if (settings.find("model_type") != nullptr) {
    settings.refuse("model_type",
                    "this is a model of transformers. Images need a ResNet under timm's or "
                    "torchvision's names, and a language model needs files of rows as its --data.");
  }
  if (settings.count(kVersionKey, kFormatVersion) > kFormatVersion)
    settings.refuse(kVersionKey, "a newer Rondo wrote this model. Upgrade to read it.");
  ModelCard card{.architecture = settings.text("architecture", ""),
                 .is_own = settings.find(kVersionKey) != nullptr};
  if (const Json* names = settings.find("label_names")) {
    if (!names->is_array() ||
        !std::all_of(names->begin(), names->end(), [](const Json& n) { return n.is_string(); })) {
      settings.refuse("label_names", "expected a list of strings");
    }
    card.classes = names->get<std::vector<std::string>>();
  }
  if (settings.find("pretrained_cfg") != nullptr)
    card.preprocessing = read_preprocessing(settings.section("pretrained_cfg"));
  return card;
}

void write_model_card(const fs::path& folder, const ResNetConfig& config,
                      const std::vector<std::string>& classes, const Preprocessing& preprocessing) {
  Json json = {{kVersionKey, kFormatVersion}};
  if (const auto name = architecture_of(config)) json["architecture"] = *name;
  json["num_classes"] = config.num_classes;
  if (config.in_channels != 3) json["model_args"] = {{"in_chans", config.in_channels}};
  json["label_names"] = classes;
  const auto [height, width] = preprocessing.size;
  const bool is_cubic = preprocessing.interpolation == Interpolation::bicubic;
  json["pretrained_cfg"] = {{"input_size", {preprocessing.channels(), height, width}},
                            {"interpolation", is_cubic ? "bicubic" : "bilinear"},
                            {"crop_pct", preprocessing.crop_share},
                            {"crop_mode", "center"},
                            {"mean", preprocessing.mean},
                            {"std", preprocessing.deviation},
                            {"num_classes", config.num_classes},
                            {"classifier", "fc"}};
  write_file(folder / kFile, json.dump(2) + '\n');
}

}  // namespace rondo::images
