#pragma once

#include "rondo/tools/images/model_card.h"
#include "rondo/tools/train/stop.h"

namespace rondo::images {

/// Where a model comes from. Finding that out fetches no weights.
struct ModelSource {
  ModelSource(const std::string& model, const Log& log, Stop& stop);

  std::string name;
  /// Whether `name` is that of an architecture, which has no weights.
  bool is_blank;
  ModelCard card;
};

/// A ResNet, with the meaning of its inputs and outputs.
struct Classifier {
  ResNet net;
  /// Empty if stored weights came without them.
  std::vector<std::string> classes;
  Preprocessing preprocessing;

  /// Renumbers the set's labels as this model's classes. Throws if that would be a guess.
  void adopt_labels(ImageSet& set, const Log& log) const;
  /// Writes model.safetensors and config.json. Batch norms' statistics stay in fp32.
  void save(const std::filesystem::path& folder, DType dtype) const;
};

/// To be trained on `data`, whose classes it gets, or with no `training` to be evaluated on it.
Classifier load_classifier(const ModelSource& source, const ImageSet& data, const JobOptions& job,
                           const TrainOptions* training, DType dtype, const Log& log, Stop& stop);

}  // namespace rondo::images
