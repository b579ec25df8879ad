#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rondo/tools/data/token_store.h"

namespace rondo {

/// Of each row once, whatever its weight.
struct DataSummary {
  std::int64_t rows = 0;
  /// After cutting, like `label_tokens`.
  std::int64_t tokens = 0;
  std::int64_t label_tokens = 0;
  std::int64_t rows_cut = 0;
  std::int64_t rows_without_labels = 0;
  /// The tokens of the longest row, after cutting.
  std::int64_t longest = 0;
};

/// The numbers below `count`, which is at least 1. With a seed, they are shuffled anew each epoch.
std::vector<std::int64_t> epoch_order(std::int64_t count, std::optional<std::uint64_t> seed,
                                      std::uint64_t epoch);

/// Which of `count` rows are held out: that share, but at least one, and never all. It does not
/// depend on a run's seed, so that runs can be compared.
std::vector<bool> choose_held_out(std::int64_t count, double share);

/// Tokenised rows in file order, each of at least one token.
class Dataset {
 public:
  /// What one --data gave.
  struct Part {
    std::string name;
    std::shared_ptr<const TokenStore> store;
    double weight = 1;
    /// Places in the store. Empty for all of it.
    std::vector<std::int64_t> chosen = {};
    DataSummary summary = {};

    std::int64_t rows_in_epoch() const;
  };

  Dataset() = default;
  Dataset(std::vector<Part> parts, std::optional<std::int32_t> end_of_turn_id);
  /// Rows of one length, with uniformly random tokens that are all labels.
  static Dataset random(std::int64_t rows, std::int64_t length, std::int64_t vocab_size,
                        std::uint64_t seed);

  std::int64_t size() const { return summary_.rows; }
  Row operator[](std::int64_t index) const;
  /// Reads none of its tokens.
  bool has_labels(std::int64_t index) const;

  const std::vector<Part>& parts() const { return parts_; }
  const DataSummary& summary() const { return summary_; }
  /// Of the tokens, the labels and the weights.
  std::string checksum() const;
  std::size_t bytes_in_memory() const;
  /// The token with which the chat template ends an answer. Set if the data had conversations.
  std::optional<std::int32_t> end_of_turn_id() const { return end_of_turn_id_; }

  /// The rows of an epoch, each as often as its part's weight says. A fraction of a part is the
  /// next fraction in each epoch, so that all of its rows come up.
  std::vector<std::int64_t> epoch(std::uint64_t number, std::optional<std::uint64_t> seed) const;
  std::int64_t rows_in_epoch() const;

  /// Moves that share of the rows to the result. Those from one row of the data stay together.
  Dataset hold_out(double share);

 private:
  std::pair<const TokenStore*, std::int64_t> locate(std::int64_t index) const;

  std::vector<Part> parts_;
  DataSummary summary_;
  std::optional<std::int32_t> end_of_turn_id_;
};

}  // namespace rondo
