#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstring>
#include <optional>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/safetensors_format.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using namespace safetensors;
// Not the ordered kind, whose parser is quadratic in the tens of thousands of names of a large
// model. Nothing here copies or prints a value, so deep nesting does no harm.
using nlohmann::json;

constexpr std::uint64_t kLengthBytes = 8;
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr std::string_view kGetItAgain = "Download or export it again.";

[[noreturn]] void fail_damaged(const fs::path& path, std::string_view cause) {
  fail("{}: {}. The file is damaged. {}", path.string(), cause, kGetItAgain);
}

[[noreturn]] void fail_short(const File& file, std::uint64_t needed) {
  fail("{}: the file is truncated: it has {} bytes and needs at least {}. {}", file.path().string(),
       file.size(), needed, kGetItAgain);
}

void refuse_other_formats(const fs::path& path, std::string_view start) {
  RONDO_CHECK(!start.empty(), "{}: the file is empty. {}", path.string(), kGetItAgain);
  RONDO_CHECK(!start.starts_with("version https://git-lfs"),
              "{}: this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
              "repository.",
              path.string());
  if (start.size() > kLengthBytes && start[kLengthBytes] == '{') return;
  RONDO_CHECK(!start.starts_with("GGUF"),
              "{}: this is a GGUF file. Use the model's safetensors release.", path.string());
  RONDO_CHECK(!start.starts_with("PK\x03\x04"),
              "{}: this is a zip archive, as torch.save writes. Convert it to safetensors.",
              path.string());
}

std::string read_header(const File& file) {
  const std::uint64_t size = file.size();
  std::string start(std::min<std::uint64_t>(size, 32), '\0');
  file.read_at(0, start.data(), start.size());
  refuse_other_formats(file.path(), start);
  if (size < kLengthBytes) fail_short(file, kLengthBytes);

  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  RONDO_CHECK(length <= kMaxHeaderBytes,
              "{}: the header claims a length of {} bytes, so the file is damaged or is not "
              "safetensors. {}",
              file.path().string(), length, kGetItAgain);
  if (length > size - kLengthBytes) fail_short(file, kLengthBytes + length);
  std::string header(length, '\0');
  file.read_at(kLengthBytes, header.data(), length);
  return header;
}

/// Empty unless `entry[key]` is a list of numbers from 0 to 2^63 - 1.
std::optional<Shape> sizes_at(const json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape sizes;
  for (const json& size : *list) {
    if (!size.is_number_unsigned() || size.get<std::uint64_t>() > INT64_MAX) return std::nullopt;
    sizes.push_back(size.get<std::int64_t>());
  }
  return sizes;
}

DType dtype_named(const std::string& name, const fs::path& path, const std::string& tensor) {
  for (const DTypeName& known : kDTypeNames) {
    if (known.name == name) return known.dtype;
  }
  fail(
      "{}: tensor '{}' has the dtype {}, which is not supported. Use a release of the model in "
      "BF16, F16 or F32.",
      path.string(), tensor, name);
}

std::uint64_t bytes_of(const StoredTensor& tensor) {
  return numel(tensor.shape) * size_of(tensor.dtype);
}

StoredTensor parse_entry(const fs::path& path, const std::string& name, const json& entry,
                         std::uint64_t data_start) {
  const auto dtype = entry.find("dtype");
  const std::optional<Shape> shape = sizes_at(entry, "shape");
  const std::optional<Shape> range = sizes_at(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !range || range->size() != 2) {
    fail_damaged(path, fmt::format("tensor '{}' lacks a valid dtype, shape or data_offsets", name));
  }
  StoredTensor tensor{name, dtype_named(dtype->get<std::string>(), path, name), *shape};
  tensor.offset = data_start + (*range)[0];
  std::int64_t bytes = 0;
  try {
    bytes = static_cast<std::int64_t>(bytes_of(tensor));
  } catch (const InputError& error) {
    fail_damaged(path, fmt::format("tensor '{}': {}", name, error.what()));
  }
  if ((*range)[1] - (*range)[0] != bytes) {
    fail_damaged(path,
                 fmt::format("tensor '{}' has the data_offsets {}, but {} {} takes {} bytes", name,
                             to_string(*range), to_string(tensor.dtype), to_string(*shape), bytes));
  }
  return tensor;
}

/// Sorts the tensors by offset, and checks that they cover the file's data exactly once.
void check_coverage(const File& file, std::vector<StoredTensor>& tensors, std::uint64_t start) {
  std::stable_sort(tensors.begin(), tensors.end(), [](const auto& a, const auto& b) {
    return a.offset != b.offset ? a.offset < b.offset : bytes_of(a) < bytes_of(b);
  });
  std::uint64_t end = start;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const StoredTensor& tensor = tensors[i];
    if (tensor.offset < end) {
      fail_damaged(file.path(),
                   fmt::format("tensors '{}' and '{}' overlap", tensors[i - 1].name, tensor.name));
    }
    if (tensor.offset > end) {
      fail_damaged(file.path(), fmt::format("there is a gap before tensor '{}'", tensor.name));
    }
    end += bytes_of(tensor);
  }
  if (end > file.size()) fail_short(file, end);
  if (end < file.size()) {
    fail_damaged(file.path(), fmt::format("{} bytes follow the last tensor", file.size() - end));
  }
}

std::vector<StoredTensor> list_tensors(const File& file) {
  const std::string text = read_header(file);
  const json header = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!header.is_object()) fail_damaged(file.path(), "the header is not a JSON object");
  const std::uint64_t data_start = kLengthBytes + text.size();
  std::vector<StoredTensor> tensors;
  for (const auto& [name, entry] : header.get_ref<const json::object_t&>()) {
    if (name != kMetadataKey) tensors.push_back(parse_entry(file.path(), name, entry, data_start));
  }
  check_coverage(file, tensors, data_start);
  return tensors;
}

/// Judged by the name alone, since the hub's cache is made of links that lead out of the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

/// Each tensor's name, and its shard's path.
std::map<std::string, fs::path> read_index(const fs::path& path) {
  const std::string text = read_file(path);
  refuse_other_formats(path, text);
  const json index = json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!index.is_object()) fail_damaged(path, "the index is not a JSON object");
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) {
    fail_damaged(path, "the index has no \"weight_map\" from tensors to files");
  }
  std::map<std::string, fs::path> shard_of;
  for (const auto& [name, shard] : weight_map->get_ref<const json::object_t&>()) {
    if (!shard.is_string()) fail_damaged(path, fmt::format("tensor '{}' has no file name", name));
    const auto& file = shard.get_ref<const std::string&>();
    RONDO_CHECK(stays_inside(file),
                "{}: tensor '{}' is said to be in '{}', which is not inside the model's folder. "
                "Move the shard there and correct the index.",
                path.string(), name, file);
    shard_of[name] = path.parent_path() / fs::path(file).lexically_normal();
  }
  return shard_of;
}

/// A link to nothing counts, so that opening it says what is wrong.
bool is_listed(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(fs::symlink_status(path, ignored));
}

[[noreturn]] void fail_without_weights(const fs::path& folder) {
  std::error_code error;
  std::map<std::string, std::string> example;  // the first file name with each extension
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    std::string& first = example[entry.path().extension()];
    if (name != "training_args.bin" && (first.empty() || name < first)) first = name;
  }
  RONDO_CHECK(!error, "{}: cannot open: {}. Give the path of a model's folder.", folder.string(),
              error.message());
  const std::string problem =
      fmt::format("{}: there is no {} or {}", folder.string(), kWeightsName, kIndexName);
  RONDO_CHECK(example[".safetensors"].empty(),
              "{}, though there is {}. Add the index if that is a shard, or rename it if it holds "
              "the whole model.",
              problem, example[".safetensors"]);
  for (const char* extension : {".bin", ".pth", ".pt"}) {
    RONDO_CHECK(example[extension].empty(),
                "{}, only {}, and pickled weights are not read. Load the model in transformers "
                "and call save_pretrained, which writes safetensors.",
                problem, example[extension]);
  }
  RONDO_CHECK(example[".gguf"].empty(),
              "{}, only {}, and GGUF is not read. Use the model's safetensors release.", problem,
              example[".gguf"]);
  fail("{}. Give the folder that holds the model's weights.", problem);
}

}  // namespace

SafetensorsReader SafetensorsReader::open_file(const fs::path& path) {
  SafetensorsReader reader;
  reader.add_file(path);
  return reader;
}

SafetensorsReader SafetensorsReader::open_folder(const fs::path& folder) {
  if (!is_listed(folder / kIndexName)) {
    if (!is_listed(folder / kWeightsName)) fail_without_weights(folder);
    return open_file(folder / kWeightsName);
  }
  SafetensorsReader reader;
  reader.add_shards(folder / kIndexName);
  return reader;
}

void SafetensorsReader::add_file(const fs::path& path) {
  for (StoredTensor& tensor : list_tensors(files_.emplace_back(File::open(path)))) {
    const auto [earlier, is_new] = by_name_.emplace(tensor.name, tensors_.size());
    RONDO_CHECK(is_new,
                "{}: tensor '{}' is in {} too, so the shards are from different saves. Download or "
                "export the model again.",
                path.string(), tensor.name, file_of(tensors_[earlier->second]).string());
    tensor.file = files_.size() - 1;
    tensors_.push_back(std::move(tensor));
  }
}

void SafetensorsReader::add_shards(const fs::path& index_path) {
  const std::map<std::string, fs::path> shard_of = read_index(index_path);
  std::set<fs::path> shards;
  for (const auto& [name, shard] : shard_of) shards.insert(shard);
  for (const fs::path& shard : shards) {
    RONDO_CHECK(is_listed(shard), "{}: this shard is missing, though {} names it. {}",
                shard.string(), kIndexName, kGetItAgain);
    add_file(shard);
  }
  for (const auto& [name, shard] : shard_of) {
    const StoredTensor* tensor = find(name);
    RONDO_CHECK(tensor != nullptr && file_of(*tensor) == shard,
                "{}: tensor '{}' is not in this shard, though {} says so. The two are from "
                "different saves. Download or export the model again.",
                shard.string(), name, kIndexName);
  }
}

const StoredTensor* SafetensorsReader::find(std::string_view name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &tensors_[found->second];
}

const fs::path& SafetensorsReader::file_of(const StoredTensor& tensor) const {
  return files_[tensor.file].path();
}

void SafetensorsReader::read(const StoredTensor& tensor, std::int64_t first, std::int64_t count,
                             void* out) const {
  RONDO_CHECK(first >= 0 && count >= 0 && count <= numel(tensor.shape) - first,
              "{}: tensor '{}' of shape {} has no {} elements from {} on", file_of(tensor).string(),
              tensor.name, to_string(tensor.shape), count, first);
  const std::size_t size = size_of(tensor.dtype);
  files_[tensor.file].read_at(tensor.offset + first * size, out, count * size);
}

Tensor SafetensorsReader::read(const StoredTensor& tensor) const {
  Tensor values = Tensor::zeros(tensor.shape, tensor.dtype);
  read(tensor, 0, values.numel(), address_of(values));
  return values;
}

}  // namespace rondo
