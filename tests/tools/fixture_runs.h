#pragma once

#include <map>

#include "rondo/tests/support/paths.h"
#include "rondo/tools/train/set_flag.h"

namespace rondo::test {

using Flags = std::map<std::string, std::string>;

/// Short runs on a fixture's model, with the command's flags.
class FixtureRuns : public testing::Test {
 protected:
  TrainOptions options_for(const std::filesystem::path& model, Flags flags) const {
    flags.insert({{"data", model / "train.jsonl"},
                  {"out", out_},
                  {"devices", "cpu"},
                  {"batch-size", "4"},
                  {"steps", "4"},
                  {"lr", "1e-2"}});
    TrainOptions options{.job = {.model = model}};
    for (const auto& [name, value] : flags) set_flag(options, name, value);
    return options;
  }

  TrainResult tune(const std::filesystem::path& model, const Flags& flags) {
    std::filesystem::remove_all(out_);
    return train(options_for(model, flags), log_);
  }

  /// Starts a run, and stops it as a signal would.
  TrainResult tune_until(std::int64_t last_step, const std::filesystem::path& model,
                         const Flags& flags) {
    std::filesystem::remove_all(out_);
    TrainOptions options = options_for(model, flags);
    std::int64_t step = 0;
    options.on_step = [&](const StepReport& report) { step = report.step; };
    options.job.should_stop = [&] { return step >= last_step; };
    return train(options);
  }

  double loss_of(const std::filesystem::path& model, const std::filesystem::path& adapter,
                 const std::filesystem::path& rows_from) const {
    return evaluate({.model = model,
                     .data = rows_from / "train.jsonl",
                     .batch_size = 4,
                     .runtime = {"cpu"},
                     .adapter = adapter},
                    log_)
        .loss;
  }

  std::filesystem::path merged(const std::filesystem::path& model,
                               const std::filesystem::path& adapter,
                               std::optional<DType> dtype) const {
    merge_adapter({model, adapter, scratch_ / "merged", dtype, /*overwrite=*/true});
    return scratch_ / "merged";
  }

  TempDir scratch_;
  std::filesystem::path out_ = scratch_ / "run";
  std::string warnings_;
  Log log_{.warning = [this](std::string_view text) { warnings_ += text; }};
};

}  // namespace rondo::test
