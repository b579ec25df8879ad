#include "rondo/tools/data/token_store.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <random>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/models/packing.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMostTokensInMemory = std::size_t{1} << 23;
// Each may map a whole folio of 2 MiB.
constexpr std::uint64_t kReadsBetweenReleases = 16;
constexpr std::string_view kMagic = "rondo tokens v1\n";
constexpr std::size_t kChecksumDigits = 32;

struct Trailer {
  std::uint64_t tokens;  // even, so that the entries are aligned
  std::uint64_t rows;
  std::uint64_t note_bytes;
  char of_rows[kChecksumDigits];
  char of_notes[kChecksumDigits];
  char magic[kMagic.size()];
};

std::string checksum_of_start(const File& file, std::uint64_t bytes) {
  Checksum checksum;
  std::string buffer(std::size_t{1} << 18, '\0');
  for (std::uint64_t done = 0; done < bytes; done += buffer.size()) {
    buffer.resize(std::min<std::uint64_t>(buffer.size(), bytes - done));
    file.read_at(done, buffer.data(), buffer.size());
    checksum.add(buffer);
  }
  return checksum.hex();
}

}  // namespace

std::shared_ptr<const TokenStore> TokenStore::open(const fs::path& path) {
  try {
    const File file = File::open(path);
    Trailer trailer{};
    if (file.size() < sizeof trailer) return nullptr;
    const std::uint64_t size = file.size() - sizeof trailer;
    file.read_at(size, &trailer, sizeof trailer);
    if (std::string_view(trailer.magic, kMagic.size()) != kMagic ||
        std::max({trailer.tokens, trailer.rows, trailer.note_bytes}) > size) {
      return nullptr;
    }
    const std::uint64_t bytes =
        trailer.tokens * sizeof(std::int32_t) + trailer.rows * sizeof(StoredRow);
    if (bytes + trailer.note_bytes != size) return nullptr;

    const auto store = std::make_shared<TokenStore>();
    store->notes_.resize(trailer.note_bytes);
    file.read_at(bytes, store->notes_.data(), trailer.note_bytes);
    store->checksum_ = checksum_of_start(file, bytes);
    if (store->checksum_ != std::string_view(trailer.of_rows, kChecksumDigits) ||
        Checksum().add(store->notes_).hex() !=
            std::string_view(trailer.of_notes, kChecksumDigits)) {
      return nullptr;
    }
    store->map(path, trailer.tokens, trailer.rows);
    return store;
  } catch (const Error&) {
    return nullptr;
  }
}

void TokenStore::map(const fs::path& file, std::uint64_t tokens, std::uint64_t rows) {
  mapped_bytes_ = tokens * sizeof(std::int32_t) + rows * sizeof(StoredRow);
  const int descriptor = ::open(file.c_str(), O_RDONLY | O_CLOEXEC);
  void* mapping = ::mmap(nullptr, mapped_bytes_, PROT_READ, MAP_PRIVATE, descriptor, 0);
  const int error = errno;
  if (descriptor >= 0) ::close(descriptor);
  if (mapping == MAP_FAILED)
    fail<Error>("{}: cannot map it: {}", file.string(), std::generic_category().message(error));
  mapping_ = mapping;
  tokens_ = {static_cast<const std::int32_t*>(mapping), tokens};
  entries_ = {reinterpret_cast<const StoredRow*>(tokens_.data() + tokens), rows};
  // Rows are shuffled, so reading ahead would fetch megabytes for each.
  ::madvise(mapping, tokens_.size_bytes(), MADV_RANDOM);
}

TokenStore::~TokenStore() {
  if (mapping_ != nullptr) ::munmap(mapping_, mapped_bytes_);
}

Row TokenStore::operator[](std::int64_t index) const {
  // Pages that were read would count as the run's memory. They stay in the kernel's cache.
  if (mapping_ != nullptr && ++reads_ % kReadsBetweenReleases == 0)
    ::madvise(mapping_, mapped_bytes_, MADV_DONTNEED);
  const StoredRow& row = entries_[index];
  return {tokens_.subspan(row.offset, row.length),
          tokens_.subspan(row.offset + (row.has_own_labels ? row.length : 0), row.length)};
}

TokenWriter::TokenWriter(fs::path folder, std::string name)
    : folder_(std::move(folder)), name_(std::move(name)) {}

TokenWriter::~TokenWriter() {
  std::error_code ignored;
  if (file_) fs::remove(file_->path(), ignored);
}

void TokenWriter::write(const void* data, std::size_t bytes) {
  try {
    if (!file_) {
      // The tokens are as private as the data.
      std::error_code error;
      if (fs::create_directories(folder_, error))
        fs::permissions(folder_, fs::perms::owner_all, error);
      std::random_device random;
      file_ = File::create(
          partial_of(folder_ / fmt::format("{:08x}{:08x}.tokens", random(), random())));
    }
    file_->write(data, bytes);
  } catch (const Error& error) {
    fail<Error>("{}. Give --data-cache a folder with room for the tokens, or `off`", error.what());
  }
}

const StoredRow& TokenWriter::add(const Row& row, bool continues, bool is_cut) {
  if (tokens_.size() >= kMostTokensInMemory && !folder_.empty()) {
    write(tokens_.data(), std::span(tokens_).size_bytes());
    checksum_.add(tokens_.data(), std::span(tokens_).size_bytes());
    written_tokens_ += tokens_.size();
    tokens_.clear();
  }
  const bool has_own_labels = !std::ranges::equal(row.input_ids, row.labels);
  entries_.push_back({written_tokens_ + tokens_.size(), has_own_labels, continues, is_cut,
                      static_cast<std::int32_t>(row.input_ids.size()),
                      static_cast<std::int32_t>(count_labels(row))});
  tokens_.insert(tokens_.end(), row.input_ids.begin(), row.input_ids.end());
  if (has_own_labels) tokens_.insert(tokens_.end(), row.labels.begin(), row.labels.end());
  return entries_.back();
}

std::shared_ptr<const TokenStore> TokenWriter::finish(std::string notes, const Log& log) {
  if ((written_tokens_ + tokens_.size()) % 2 != 0) tokens_.push_back(0);
  const std::size_t token_bytes = std::span(tokens_).size_bytes();
  const std::size_t entry_bytes = std::span(entries_).size_bytes();
  const auto store = std::make_shared<TokenStore>();
  store->checksum_ =
      checksum_.add(tokens_.data(), token_bytes).add(entries_.data(), entry_bytes).hex();
  store->notes_ = std::move(notes);

  if (file_ || !name_.empty()) {
    Trailer trailer{written_tokens_ + tokens_.size(), entries_.size(), store->notes_.size()};
    store->checksum_.copy(trailer.of_rows, kChecksumDigits);
    Checksum().add(store->notes_).hex().copy(trailer.of_notes, kChecksumDigits);
    kMagic.copy(trailer.magic, kMagic.size());
    try {
      write(tokens_.data(), token_bytes);
      write(entries_.data(), entry_bytes);
      write(store->notes_.data(), store->notes_.size());
      write(&trailer, sizeof trailer);
      // No sync: after a crash, the checksum tells.
      store->map(file_->path(), trailer.tokens, trailer.rows);
      std::error_code not_kept;
      if (!name_.empty()) fs::rename(file_->path(), folder_ / name_, not_kept);
      return store;
    } catch (const Error& error) {
      if (written_tokens_ > 0) throw;
      if (log.warning) log.warning(fmt::format("the tokens are not cached: {}", error.what()));
    }
  }
  store->tokens_ = store->own_tokens_ = std::move(tokens_);
  store->entries_ = store->own_entries_ = std::move(entries_);
  return store;
}

}  // namespace rondo
