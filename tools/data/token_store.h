#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "rondo/core/checksum.h"
#include "rondo/core/file.h"
#include "rondo/core/log.h"
#include "rondo/models/batch.h"

// Tokenised rows, in memory or in a file that is mapped. A file has each row's ids and, if they
// differ, its labels; then an entry for each row; then the notes; and a trailer.

namespace rondo {

struct StoredRow {
  /// In tokens.
  std::uint64_t offset : 61;
  std::uint64_t has_own_labels : 1;
  /// It comes from the same row of the data as the one before.
  std::uint64_t continues : 1;
  std::uint64_t is_cut : 1;
  std::int32_t length;
  std::int32_t label_tokens;
};

class TokenStore {
 public:
  /// Null if the file is absent, is of another version, or is not as it was written.
  static std::shared_ptr<const TokenStore> open(const std::filesystem::path& file);

  TokenStore() = default;
  TokenStore(const TokenStore&) = delete;
  TokenStore& operator=(const TokenStore&) = delete;
  ~TokenStore();

  std::span<const StoredRow> entries() const { return entries_; }
  Row operator[](std::int64_t index) const;
  /// Of the rows alone, so it does not depend on how they were saved.
  const std::string& checksum() const { return checksum_; }
  const std::string& notes() const { return notes_; }
  /// What it holds of RAM, which for a file is nothing.
  std::size_t bytes_in_memory() const {
    return own_tokens_.size() * sizeof(std::int32_t) + own_entries_.size() * sizeof(StoredRow);
  }

 private:
  friend class TokenWriter;

  void map(const std::filesystem::path& file, std::uint64_t tokens, std::uint64_t rows);

  std::span<const std::int32_t> tokens_;
  std::span<const StoredRow> entries_;
  std::string checksum_;
  std::string notes_;
  std::vector<std::int32_t> own_tokens_;
  std::vector<StoredRow> own_entries_;
  void* mapping_ = nullptr;
  std::size_t mapped_bytes_ = 0;
  mutable std::atomic<std::uint64_t> reads_ = 0;
};

class TokenWriter {
 public:
  /// The rows become the file `name` in `folder`. With no name, they go to a temporary file there
  /// once they are many; with no folder, they stay in memory.
  explicit TokenWriter(std::filesystem::path folder = {}, std::string name = {});
  TokenWriter(const TokenWriter&) = delete;
  TokenWriter& operator=(const TokenWriter&) = delete;
  ~TokenWriter();

  /// A row has at least one token.
  const StoredRow& add(const Row& row, bool continues = false, bool is_cut = false);
  std::int64_t size() const { return std::ssize(entries_); }
  /// If few rows cannot be written, it warns, and they stay in memory.
  std::shared_ptr<const TokenStore> finish(std::string notes, const Log& log);

 private:
  void write(const void* data, std::size_t bytes);

  std::filesystem::path folder_;
  std::string name_;
  std::optional<File> file_;
  std::uint64_t written_tokens_ = 0;
  std::vector<std::int32_t> tokens_;
  std::vector<StoredRow> entries_;
  Checksum checksum_;
};

}  // namespace rondo
