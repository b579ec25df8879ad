#include "rondo/models/resnet.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/device.h"
#include "rondo/core/parameter_block.h"
#include "rondo/models/hub/hub.h"
#include "rondo/models/settings.h"
#include "rondo/models/state_dict.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kBottleneckExpansion = 4;
constexpr std::size_t kMaxGroups = 8;

// It keeps the image's size but for its stride, and starts with He's weights.
nn::Conv2d convolution(std::int64_t in, std::int64_t out, std::int64_t size, std::int64_t stride) {
  const Initializer he{.stddev = std::sqrt(2 / static_cast<float>(out * size * size))};
  return {in,
          out,
          size,
          {.stride = stride, .padding = size / 2, .bias = false, .weight_initializer = he}};
}

class Stem final : public Layer {
 public:
  Stem(std::int64_t in, std::int64_t out, bool is_small)
      : conv_(add_module("conv1", convolution(in, out, is_small ? 3 : 7, is_small ? 1 : 2))),
        norm_(add_module("bn1", nn::BatchNorm2d(out))),
        pools_(!is_small) {}

  Value forward(const Value& input) const override {
    RONDO_CHECK(is_floating(input.tensor().dtype()),
                "a ResNet takes normalised images in fp32, bf16 or fp16, not {}",
                to_string(input.tensor().dtype()));
    const Tensor x = norm_.with_relu(conv_(to_dtype(input.tensor(), Tensor(conv_.weight).dtype())));
    return pools_ ? max_pool2d(x, 3, {.stride = 2, .padding = 1}) : x;
  }

 private:
  const nn::Conv2d& conv_;
  const nn::BatchNorm2d& norm_;
  bool pools_;
};

class Block final : public Layer {
 public:
  Block(ResNetBlock kind, std::int64_t in, std::int64_t width, std::int64_t stride) : out_(in) {
    if (kind == ResNetBlock::basic) {
      add_step(width, 3, stride);
      add_step(width, 3, 1);
    } else {
      add_step(width, 1, 1);
      add_step(width, 3, stride);
      add_step(width * kBottleneckExpansion, 1, 1);
    }
    if (stride != 1 || in != out_) {
      downsample_ = &add_module(
          "downsample", nn::Sequential(convolution(in, out_, 1, stride), nn::BatchNorm2d(out_)));
    }
  }

  std::int64_t out_channels() const { return out_; }

  Value forward(const Value& input) const override {
    const Tensor shortcut =
        downsample_ != nullptr ? (*downsample_)(input.tensor()) : input.tensor();
    Tensor x = input.tensor();
    for (const Step& step : steps_)
      x = step.norm.with_relu(step.conv(x), &step == &steps_.back() ? shortcut : Tensor());
    return x;
  }

 private:
  struct Step {
    const nn::Conv2d& conv;
    const nn::BatchNorm2d& norm;
  };

  void add_step(std::int64_t out, std::int64_t size, std::int64_t stride) {
    const std::string number = std::to_string(steps_.size() + 1);
    steps_.push_back({add_module("conv" + number, convolution(out_, out, size, stride)),
                      add_module("bn" + number, nn::BatchNorm2d(out))});
    out_ = out;
  }

  std::int64_t out_;
  std::vector<Step> steps_;
  const nn::Sequential* downsample_ = nullptr;
};

class Head final : public Layer {
 public:
  Head(std::int64_t in, std::int64_t classes) : fc_(add_module("fc", nn::Linear(in, classes))) {}

  Value forward(const Value& input) const override {
    return fc_(flatten(adaptive_avg_pool2d(input.tensor(), 1), 1));
  }

 private:
  const nn::Linear& fc_;
};

// Some of timm's variants, such as resnetblur50, have the plain model's tensors and other layers.
void check_architecture(const fs::path& file) {
  if (!fs::exists(file)) return;
  const Json json = read_json_object(file);
  const Settings settings(json, file.string() + ": ");
  const std::string name = settings.text("architecture", "resnet0");
  const std::string_view family =
      std::string_view(name).substr(0, name.find_last_not_of("0123456789") + 1);
  RONDO_CHECK(family == "resnet",
              "{}: the architecture is {}. Rondo has the plain ResNets, such as resnet18.",
              file.string(), name);
}

ResNetConfig config_of(const StateDict& state, const fs::path& origin) {
  const auto shape_of = [&](const std::string& name, int rank) {
    const auto entry = state.find(name);
    RONDO_CHECK(entry != state.end() && entry->second.rank() == rank && entry->second.numel() > 0,
                "{}: there is no {} with {} dimensions, so this is not a ResNet under "
                "torchvision's or timm's names",
                origin.string(), name, rank);
    return entry->second.shape();
  };
  const Shape stem = shape_of("conv1.weight", 4);
  ResNetConfig config{.block = state.contains("layer1.0.conv3.weight") ? ResNetBlock::bottleneck
                                                                       : ResNetBlock::basic,
                      .layers = {},
                      .width = shape_of("layer1.0.conv1.weight", 4)[0],
                      .in_channels = stem[1],
                      .num_classes = shape_of("fc.weight", 2)[0],
                      .small_images = stem[2] == 3};
  while (config.layers.size() < kMaxGroups) {
    int blocks = 0;
    while (state.contains(fmt::format("layer{}.{}.conv1.weight", config.layers.size() + 1, blocks)))
      ++blocks;
    if (blocks == 0) break;
    config.layers.push_back(blocks);
  }
  return config;
}

}  // namespace

std::optional<ResNetConfig> resnet_config(std::string_view name) {
  using enum ResNetBlock;
  if (name == "resnet18") return ResNetConfig{basic, {2, 2, 2, 2}};
  if (name == "resnet34") return ResNetConfig{basic, {3, 4, 6, 3}};
  if (name == "resnet50") return ResNetConfig{bottleneck, {3, 4, 6, 3}};
  if (name == "resnet101") return ResNetConfig{bottleneck, {3, 4, 23, 3}};
  if (name == "resnet152") return ResNetConfig{bottleneck, {3, 8, 36, 3}};
  if (name == "resnet-cifar")
    return ResNetConfig{.layers = {3, 4, 6, 3}, .num_classes = 100, .small_images = true};
  return std::nullopt;
}

ResNet::ResNet(const ResNetConfig& config) : config_(config) {
  const std::vector<int>& groups = config.layers;
  RONDO_CHECK(!groups.empty() && groups.size() <= kMaxGroups &&
                  *std::min_element(groups.begin(), groups.end()) > 0,
              "a ResNet has 1 to {} groups of at least one block, not {}", kMaxGroups,
              to_string(Shape(groups.begin(), groups.end())));
  std::int64_t channels = config.small_images ? config.width / 2 : config.width;
  append("", std::make_shared<Stem>(config.in_channels, channels, config.small_images));
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (int index = 0; index < groups[group]; ++index) {
      const int stride = index == 0 && (group > 0 || config.small_images) ? 2 : 1;
      const auto block =
          std::make_shared<Block>(config.block, channels, config.width << group, stride);
      append(fmt::format("layer{}.{}", group + 1, index), block);
      channels = block->out_channels();
    }
  }
  append("", std::make_shared<Head>(channels, config.num_classes));
}

void ResNet::save(const fs::path& folder) const {
  std::error_code error;
  fs::create_directories(folder, error);
  RONDO_CHECK(!error, "cannot make the folder {}: {}", folder.string(), error.message());
  save_safetensors(state_dict(*this), folder);
}

ResNet load_resnet(const std::string& source, const ResNetOptions& options) {
  DType dtype = options.dtype.value_or(DType::fp32);
  if (!options.dtype && find_cuda_devices().count > 0) dtype = DType::bf16;
  std::error_code unreadable;
  if (std::optional<ResNetConfig> config = resnet_config(source)) {
    if (options.log.warning && fs::exists(fs::path(source) / "model.safetensors", unreadable)) {
      options.log.warning(fmt::format(
          "{0} starts from random weights. For those in the folder of that name, give ./{0}",
          source));
    }
    config->num_classes = options.num_classes.value_or(config->num_classes);
    config->in_channels = options.in_channels.value_or(config->in_channels);
    ResNet model(*config);
    initialize(model.children(), dtype, options.seed);
    return model;
  }

  fs::path path = source;
  if (!fs::is_regular_file(path, unreadable)) {
    RONDO_CHECK(!source.starts_with("resnet") || fs::exists(path, unreadable) ||
                    source.find('/') != std::string::npos,
                "there is no ResNet named '{}'. Use resnet18, resnet34, resnet50, resnet101, "
                "resnet152 or resnet-cifar, a folder, or a hub id such as timm/resnet18.a1_in1k.",
                source);
    check_architecture(resolve_model(source, HubFiles::text, options.log) / "config.json");
    path = resolve_model(source, HubFiles::all, options.log);
  }
  StateDict state = load_safetensors(path);
  ResNetConfig config = config_of(state, path);
  RONDO_CHECK(
      options.in_channels.value_or(config.in_channels) == config.in_channels,
      "{}: conv1.weight takes {} channels, not {}. Convert the images, or start from random "
      "weights.",
      path.string(), config.in_channels, *options.in_channels);
  const std::int64_t stored_classes = config.num_classes;
  config.num_classes = options.num_classes.value_or(stored_classes);

  try {
    ResNet model(config);
    lay_out(model.children(), dtype);
    if (config.num_classes != stored_classes) {
      initialize({model.layers().back()}, dtype, options.seed);
      for (const auto& [name, fresh] : state_dict(*model.layers().back())) state[name] = fresh;
      if (options.log.info) {
        options.log.info(fmt::format("{} has {} classes, so a head for {} starts afresh", source,
                                     stored_classes, config.num_classes));
      }
    }
    load_state_dict(model, state);
    return model;
  } catch (const InputError& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

}  // namespace rondo
