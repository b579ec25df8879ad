#pragma once

#include <span>
#include <string>
#include <string_view>

#include "rondo/tools/train/generator.h"

namespace rondo {

/// Sets what `rondo train --NAME VALUE` would. A switch takes "true" or "false". Throws InputError,
/// and then changes nothing. --model and --json are not among the names. Given
/// `generation`, the flags of `generation_flags` are too.
void set_flag(TrainOptions& options, const std::string& name, const std::string& value,
              GenerateOptions* generation = nullptr);

/// A flag's name with its dashes, and its value.
struct GivenFlag {
  std::string flag;
  std::string text;
};

/// A flag that the command line takes from here too.
template <class Options>
struct SharedFlag {
  std::string_view name;
  /// What it takes, for --help. Empty for a switch; with "=" if it may be repeated.
  const char* kind;
  const char* help;
  void (*set)(Options& options, const GivenFlag& given);
};

std::span<const SharedFlag<ReadOptions>> reading_flags();
std::span<const SharedFlag<TrainOptions>> checkpoint_flags();
/// What is made of the model's weights, in any command.
std::span<const SharedFlag<JobOptions>> base_flags();
std::span<const SharedFlag<TrainOptions>> tuning_flags();
std::span<const SharedFlag<GenerateOptions>> generation_flags();

/// PATH or PATH:WEIGHT. What exists under the whole name has no weight.
WeightedData read_weighted_data(const std::string& flag, const std::string& text);

}  // namespace rondo
