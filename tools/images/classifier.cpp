#include "rondo/tools/images/classifier.h"

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/models/hub/hub.h"
#include "rondo/models/state_dict.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;
using Names = std::vector<std::string>;

bool are_numbers(const Names& classes) { return classes == numbered_classes(std::ssize(classes)); }

bool are_the_same(Names first, Names second) {
  std::ranges::sort(first);
  std::ranges::sort(second);
  return first == second;
}

ResNet load_net(const ModelSource& source, bool from_scratch, const ResNetOptions& options,
                Stop& stop) {
  if (from_scratch && resnet_config(source.card.architecture))
    return load_resnet(source.card.architecture, options);
  ResNet stored = stop.while_downloading(options.log, [&](const Log& log) {
    ResNetOptions watched = options;
    watched.log = log;
    return load_resnet(source.name, watched);
  });
  if (!from_scratch || source.is_blank) return stored;
  ResNet fresh(stored.config());
  initialize(fresh.children(), *options.dtype, options.seed);
  return fresh;
}

// A model keeps the preprocessing that it was trained with, unless that was elsewhere and it is
// now trained anew. Otherwise small images are not enlarged, which would only cost time.
Preprocessing choose_preprocessing(const ModelSource& source, int channels, const ImageSet& data,
                                   std::optional<int> side, const TrainOptions* training) {
  const ModelCard& card = source.card;
  Preprocessing how = card.preprocessing.value_or(Preprocessing());
  if (how.channels() != channels) {
    how.mean.assign(channels, std::reduce(how.mean.begin(), how.mean.end()) / how.channels());
    how.deviation.assign(channels, std::reduce(how.deviation.begin(), how.deviation.end()) /
                                       static_cast<double>(how.deviation.size()));
  }
  const bool is_settled =
      card.preprocessing && (training == nullptr || (card.is_own && !training->from_scratch));
  if (side) {
    how.size = {*side, *side};
  } else if (!is_settled && data.image_size.height <= how.size.height &&
             data.image_size.width <= how.size.width) {
    how.size = data.image_size;
  }
  if (!is_settled && are_tiles(data, how.size)) how.crop_share = 1;
  return how;
}

}  // namespace

ModelSource::ModelSource(const std::string& model, const Log& log, Stop& stop)
    : name(model), is_blank(resnet_config(model).has_value()) {
  std::error_code error;
  if (is_blank || fs::is_regular_file(model, error)) return;
  RONDO_CHECK(fs::exists(model, error) || model.find('/') != std::string::npos,
              "there is no image model named '{}'. Use resnet18, resnet34, resnet50, resnet101, "
              "resnet152 or resnet-cifar, a folder, or a hub id such as timm/resnet18.a1_in1k.",
              model);
  card = read_model_card(stop.while_downloading(
      log, [&](const Log& watched) { return resolve_model(model, HubFiles::text, watched); }));
}

Classifier load_classifier(const ModelSource& source, const ImageSet& data, const JobOptions& job,
                           const TrainOptions* training, DType dtype, const Log& log, Stop& stop) {
  const bool from_scratch = source.is_blank || (training != nullptr && training->from_scratch);
  ResNetOptions options{
      .dtype = dtype, .seed = training != nullptr ? training->seed : 0, .log = log};
  if (training != nullptr || from_scratch) options.num_classes = std::ssize(data.classes);
  Classifier model{load_net(source, from_scratch, options, stop), source.card.classes};
  const ResNetConfig& config = model.net.config();
  RONDO_CHECK(config.in_channels == 1 || config.in_channels == 3,
              "{} takes {} channels, and images have 1 or 3. Choose another --model.", source.name,
              config.in_channels);
  if (options.num_classes && (from_scratch || !are_the_same(model.classes, data.classes))) {
    if (!from_scratch && model.classes.size() == data.classes.size()) {
      say(log.warning, "{} has as many classes as {}, so its head is kept, but under other names",
          source.name, data.origin.string());
    }
    model.classes = data.classes;
  }
  RONDO_CHECK(model.classes.empty() || std::ssize(model.classes) == config.num_classes,
              "{}: config.json has {} label_names, and fc.weight has {} classes. Check that they "
              "belong together.",
              source.name, model.classes.size(), config.num_classes);
  model.preprocessing = choose_preprocessing(source, static_cast<int>(config.in_channels), data,
                                             job.image_size, training);
  return model;
}

void Classifier::adopt_labels(ImageSet& set, const Log& log) const {
  std::unordered_map<std::string_view, std::int32_t> numbers;
  for (std::int32_t i = 0; i < std::ssize(classes); ++i) numbers.emplace(classes[i], i);
  const auto unknown = std::ranges::find_if(
      set.classes, [&](const std::string& name) { return !numbers.contains(name); });
  if (unknown == set.classes.end()) {
    std::vector<std::int32_t> renumbered;
    renumbered.reserve(set.classes.size());
    for (const std::string& name : set.classes) renumbered.push_back(numbers.at(name));
    for (std::int32_t& label : set.labels) label = renumbered[label];
    return;
  }
  // Where one side has only numbers, the order is all that there is to go by.
  const bool is_numbered = are_numbers(set.classes);
  RONDO_CHECK(is_numbered || are_numbers(classes),
              "{} has the class '{}', which the model lacks. Its classes are '{}'{}. Rename the "
              "class or remove it, or train on it first.",
              set.origin.string(), *unknown, classes[0],
              classes.size() > 1 ? fmt::format(" to '{}'", classes.back()) : "");
  const std::int64_t ours = net.config().num_classes;
  const std::int64_t theirs = std::ssize(set.classes);
  RONDO_CHECK(theirs == ours || (is_numbered && theirs < ours),
              "{} has {}, and the model has {}, with no names to match them by. Train it on these "
              "classes first.",
              set.origin.string(), count_of(theirs, "class", "es"), with_commas(ours));
  if (theirs != ours || !classes.empty()) {
    say(log.warning, "the classes of {} are taken to be {} of the model's {}, in the same order",
        set.origin.string(), theirs == ours ? "all" : fmt::format("the first {}", theirs),
        with_commas(ours));
  }
}

void Classifier::save(const fs::path& folder, DType dtype) const {
  StateDict state = state_dict(net);
  for (const NamedParameter& named : net.named_parameters()) {
    if (dtype != DType::fp32) state[named.name] = state[named.name].to(dtype);
  }
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail<Error>("{}: cannot create the folder: {}", folder.string(), error.message());
  save_safetensors(state, folder);
  write_model_card(folder, net.config(), classes, preprocessing);
}

}  // namespace rondo::images
