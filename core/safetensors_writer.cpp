#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/safetensors_format.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using namespace safetensors;
using Sources = std::span<const TensorSource>;

constexpr std::size_t kBufferBytes = std::size_t{4} << 20;

/// Files that are written under other names, and take their own only when all are complete.
class Drafts {
 public:
  Drafts() = default;
  Drafts(const Drafts&) = delete;
  Drafts& operator=(const Drafts&) = delete;
  ~Drafts() {
    std::error_code ignored;
    for (const fs::path& path : paths_) fs::remove(partial_of(path), ignored);
  }

  /// Returns where to write what will become `path`.
  fs::path add(const fs::path& path) { return partial_of(paths_.emplace_back(path)); }
  bool has(const fs::path& path) const {
    return std::any_of(paths_.begin(), paths_.end(),
                       [&](const fs::path& own) { return path == own || path == partial_of(own); });
  }

  /// Renames the files in the order that they were added. They must share a folder.
  void publish() {
    for (const fs::path& path : paths_) {
      std::error_code error;
      fs::rename(partial_of(path), path, error);
      if (error) fail<Error>("{}: cannot write: {}", path.string(), error.message());
    }
    sync_folder(fs::absolute(paths_.front()).parent_path());
    paths_.clear();
  }

 private:
  std::vector<fs::path> paths_;
};

std::uint64_t bytes_of(const TensorSource& tensor) {
  return numel(tensor.shape) * size_of(tensor.dtype);
}

std::string_view name_of(DType dtype) {
  for (const DTypeName& known : kDTypeNames) {
    if (known.dtype == dtype) return known.name;
  }
  fail("safetensors cannot hold {}", to_string(dtype));
}

std::string json_string(std::string_view text) {
  constexpr std::string_view kSpecial = "\"\\\b\f\n\r\t";
  constexpr std::string_view kEscaped = "\"\\bfnrt";
  std::string out = "\"";
  for (const char c : text) {
    if (const std::size_t special = kSpecial.find(c); special != std::string_view::npos) {
      out += {'\\', kEscaped[special]};
    } else if (static_cast<unsigned char>(c) < 0x20) {
      out += fmt::format("\\u{:04x}", int{c});
    } else {
      out += c;
    }
  }
  return out + '"';
}

void check_names(const fs::path& path, Sources tensors) {
  std::set<std::string_view> names = {kMetadataKey};
  for (const TensorSource& tensor : tensors) {
    RONDO_CHECK(names.insert(tensor.name).second,
                "{}: the name '{}' is taken. Give each tensor its own.", path.string(),
                tensor.name);
  }
}

std::string make_header(const std::vector<const TensorSource*>& tensors) {
  std::string header = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadataKey);
  std::uint64_t offset = 0;
  for (const TensorSource* tensor : tensors) {
    const std::uint64_t end = offset + bytes_of(*tensor);
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          json_string(tensor->name), name_of(tensor->dtype),
                          fmt::join(tensor->shape, ","), offset, end);
    offset = end;
  }
  header += '}';
  header.resize(round_up(static_cast<std::int64_t>(header.size()), 8), ' ');
  return header;
}

void write_tensors(const fs::path& path, Sources tensors) {
  // Wider dtypes go first, so that each tensor is aligned for readers that map the file.
  std::vector<const TensorSource*> order;
  for (const TensorSource& tensor : tensors) order.push_back(&tensor);
  std::stable_sort(order.begin(), order.end(), [](const auto* a, const auto* b) {
    return size_of(a->dtype) > size_of(b->dtype);
  });

  const std::string header = make_header(order);
  const std::uint64_t length = header.size();
  File file = File::create(path);
  file.write(&length, sizeof length);
  file.write(header);
  const auto buffer = std::make_unique_for_overwrite<std::byte[]>(kBufferBytes);
  for (const TensorSource* tensor : order) {
    const std::int64_t elements = numel(tensor->shape);
    const auto piece = static_cast<std::int64_t>(kBufferBytes / size_of(tensor->dtype));
    for (std::int64_t first = 0; first < elements; first += piece) {
      const std::int64_t count = std::min(piece, elements - first);
      tensor->read(first, count, buffer.get());
      file.write(buffer.get(), count * size_of(tensor->dtype));
    }
  }
  file.sync();
}

std::vector<Sources> cut_into_shards(Sources tensors, std::uint64_t shard_bytes) {
  std::vector<Sources> shards;
  std::size_t first = 0;
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (i > first && bytes + bytes_of(tensors[i]) > shard_bytes) {
      shards.push_back(tensors.subspan(first, i - first));
      first = i;
      bytes = 0;
    }
    bytes += bytes_of(tensors[i]);
  }
  shards.push_back(tensors.subspan(first));
  return shards;
}

std::string shard_name(std::size_t index, std::size_t count) {
  return fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, count);
}

std::string make_index(const std::vector<Sources>& shards) {
  std::vector<std::string> lines;
  std::uint64_t total_bytes = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const TensorSource& tensor : shards[i]) {
      lines.push_back(
          fmt::format(R"(    {}: "{}")", json_string(tensor.name), shard_name(i, shards.size())));
      total_bytes += bytes_of(tensor);
    }
  }
  return fmt::format(R"({{
  "metadata": {{
    "total_size": {}
  }},
  "weight_map": {{
{}
  }}
}}
)",
                     total_bytes, fmt::join(lines, ",\n"));
}

bool is_weights_file(std::string name) {
  if (name.ends_with(kPartialSuffix)) name.resize(name.size() - kPartialSuffix.size());
  return name == kWeightsName || name == kIndexName ||
         ::fnmatch("model-[0-9][0-9][0-9][0-9][0-9]-of-[0-9][0-9][0-9][0-9][0-9].safetensors",
                   name.c_str(), 0) == 0;
}

/// The index always goes, so that a crash cannot leave one that names both old and new shards.
void remove_older_weights(const fs::path& folder, const Drafts& drafts) {
  std::error_code error;
  std::vector<fs::path> older = {folder / kIndexName};
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (is_weights_file(entry.path().filename()) && !drafts.has(entry.path())) {
      older.push_back(entry.path());
    }
  }
  if (error) fail<Error>("{}: cannot list: {}", folder.string(), error.message());
  for (const fs::path& path : older) {
    fs::remove(path, error);
    if (error) fail<Error>("{}: cannot remove: {}", path.string(), error.message());
  }
}

}  // namespace

void write_safetensors(const fs::path& path, Sources tensors) {
  check_names(path, tensors);
  Drafts drafts;
  write_tensors(drafts.add(path), tensors);
  drafts.publish();
}

void write_safetensors_folder(const fs::path& folder, Sources tensors, std::uint64_t shard_bytes) {
  check_names(folder, tensors);
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) fail<Error>("{}: cannot create: {}", folder.string(), error.message());

  const std::vector<Sources> shards = cut_into_shards(tensors, shard_bytes);
  Drafts drafts;
  if (shards.size() == 1) {
    write_tensors(drafts.add(folder / kWeightsName), tensors);
  } else {
    for (std::size_t i = 0; i < shards.size(); ++i) {
      write_tensors(drafts.add(folder / shard_name(i, shards.size())), shards[i]);
    }
    write_file(drafts.add(folder / kIndexName), make_index(shards));
  }
  remove_older_weights(folder, drafts);
  drafts.publish();
}

void check_room_for(const fs::path& folder, Sources tensors) {
  std::uint64_t bytes = 0;
  for (const TensorSource& tensor : tensors) bytes += bytes_of(tensor);
  const std::uint64_t free = free_disk_bytes(folder).value_or(UINT64_MAX);
  RONDO_CHECK(bytes <= free,
              "{} has {} free, and the weights will take {}. Make room, or choose another --out.",
              nearest_existing(folder).string(), format_bytes(free), format_bytes(bytes));
}

}  // namespace rondo
