#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/core/file.h"
#include "rondo/core/tensor.h"

namespace rondo {

struct StoredTensor {
  std::string name;
  DType dtype;
  Shape shape;
  /// Which of the reader's files holds it, and from which byte of that file on.
  std::size_t file = 0;
  std::uint64_t offset = 0;
};

/// Opening checks every header against its file, so a damaged model is an InputError before any
/// tensor is read. Nothing is mapped: a file that shrinks later is an error too, not a SIGBUS.
/// Thread-safe.
class SafetensorsReader {
 public:
  static SafetensorsReader open_file(const std::filesystem::path& path);
  /// Opens the shards that model.safetensors.index.json names, or else model.safetensors. Other
  /// files are never read.
  static SafetensorsReader open_folder(const std::filesystem::path& folder);

  /// In the order of their bytes, which is the fastest to read.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  /// Null if there is none of that name.
  const StoredTensor* find(std::string_view name) const;
  const std::filesystem::path& file_of(const StoredTensor& tensor) const;

  /// Reads `count` elements from `first` on, in the stored dtype.
  void read(const StoredTensor& tensor, std::int64_t first, std::int64_t count, void* out) const;
  Tensor read(const StoredTensor& tensor) const;

 private:
  SafetensorsReader() = default;
  void add_file(const std::filesystem::path& path);
  void add_shards(const std::filesystem::path& index_path);

  std::vector<File> files_;
  std::vector<StoredTensor> tensors_;
  std::map<std::string, std::size_t, std::less<>> by_name_;
};

struct TensorSource {
  std::string name;
  DType dtype;
  Shape shape;
  /// Supplies `count` elements from `first` on, in `dtype`. Called on the writer's thread.
  std::function<void(std::int64_t first, std::int64_t count, void* out)> read;
};

/// Streams the tensors through a small buffer, and returns once they are on the disk. The same
/// tensors give the same bytes. An older file stays as it is until the new one is complete.
void write_safetensors(const std::filesystem::path& path, std::span<const TensorSource> tensors);

/// Likewise writes a model's weights as transformers does, creating `folder` if need be: one file,
/// or an index and shards of at most `shard_bytes` of data (a larger tensor is alone in its shard).
/// What remains of older weights in the folder is removed.
void write_safetensors_folder(const std::filesystem::path& folder,
                              std::span<const TensorSource> tensors, std::uint64_t shard_bytes);

/// Throws InputError if the disk of `folder`, which need not exist, is too small for the tensors.
/// Not for weights that are only in memory: a disk may take more than it says, so those are tried.
void check_room_for(const std::filesystem::path& folder, std::span<const TensorSource> tensors);

}  // namespace rondo
