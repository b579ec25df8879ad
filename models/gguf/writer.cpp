#include "rondo/models/gguf/writer.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"

namespace rondo::gguf {
namespace {

constexpr std::uint32_t kVersion = 3;
constexpr std::int64_t kAlignment = 32;
constexpr std::int64_t kElementsAtOnce = 1 << 22;
constexpr std::int64_t kElementsPerPiece = 1 << 16;
enum ValueType : std::uint32_t {
  kUint32 = 4,
  kInt32 = 5,
  kFloat = 6,
  kBool = 7,
  kText = 8,
  kList = 9
};

template <class Number>
void append(std::string& bytes, Number number) {
  bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
}

void append_text(std::string& bytes, std::string_view text) {
  append<std::uint64_t>(bytes, text.size());
  bytes += text;
}

std::int64_t bytes_of(Type type, std::int64_t elements) {
  if (type == Type::q8_0) return elements / kQ8Block * (2 + kQ8Block);
  return elements * (type == Type::fp32 ? 4 : 2);
}

// Each block is an fp16 scale, and its elements as multiples of that.
void encode(std::span<const float> row, Type type, char* out) {
  if (type != Type::q8_0)
    return convert(row.data(), DType::fp32, out, type == Type::fp32 ? DType::fp32 : DType::bf16,
                   std::ssize(row));
  for (; !row.empty(); row = row.subspan(kQ8Block)) {
    float largest = 0;
    for (const float value : row.first(kQ8Block)) largest = std::max(largest, std::abs(value));
    const float scale = largest / 127;
    const float inverse = std::isnormal(scale) ? 1 / scale : 0;
    convert(&scale, DType::fp32, out, DType::fp16, 1);
    out += 2;
    for (const float value : row.first(kQ8Block))
      *out++ = static_cast<char>(std::lround(value * inverse));
  }
}

void write_rows(File& file, const Rows& tensor) {
  const std::int64_t width = tensor.shape.back();
  const std::int64_t rows = numel(tensor.shape) / width;
  const std::int64_t row_bytes = bytes_of(tensor.type, width);
  std::string buffer;
  for (std::int64_t first = 0; first < rows; first += ceil_div(kElementsAtOnce, width)) {
    const std::int64_t count = std::min(ceil_div(kElementsAtOnce, width), rows - first);
    buffer.resize(count * row_bytes);
    parallel_for(count, ceil_div(kElementsPerPiece, width),
                 [&](std::int64_t begin, std::int64_t end) {
                   std::vector<float> values(width);
                   for (std::int64_t row = begin; row < end; ++row) {
                     tensor.read(first + row, values.data());
                     encode(values, tensor.type, &buffer[row * row_bytes]);
                   }
                 });
    file.write(buffer);
  }
  file.write(std::string(round_up(rows * row_bytes, kAlignment) - rows * row_bytes, '\0'));
}

}  // namespace

void Metadata::begin(const std::string& key, std::uint32_t type) {
  ++size_;
  append_text(bytes_, key);
  append(bytes_, type);
}

void Metadata::add_text(const std::string& key, std::string_view text) {
  begin(key, kText);
  append_text(bytes_, text);
}

void Metadata::add_count(const std::string& key, std::int64_t count) {
  begin(key, kUint32);
  append(bytes_, static_cast<std::uint32_t>(count));
}

void Metadata::add_number(const std::string& key, double number) {
  begin(key, kFloat);
  append(bytes_, static_cast<float>(number));
}

void Metadata::add_flag(const std::string& key, bool flag) {
  begin(key, kBool);
  append(bytes_, flag);
}

void Metadata::add_list(const std::string& key, std::span<const std::string> texts) {
  begin(key, kList);
  append(bytes_, kText);
  append<std::uint64_t>(bytes_, texts.size());
  for (const std::string& text : texts) append_text(bytes_, text);
}

void Metadata::add_list(const std::string& key, std::span<const std::int32_t> integers) {
  begin(key, kList);
  append(bytes_, kInt32);
  append<std::uint64_t>(bytes_, integers.size());
  for (const std::int32_t integer : integers) append(bytes_, integer);
}

void Metadata::add_list(const std::string& key, std::span<const float> numbers) {
  begin(key, kList);
  append(bytes_, kFloat);
  append<std::uint64_t>(bytes_, numbers.size());
  for (const float number : numbers) append(bytes_, number);
}

void write(const std::filesystem::path& path, const Metadata& metadata,
           std::span<const Rows> tensors) {
  std::string header = "GGUF";
  append(header, kVersion);
  append<std::uint64_t>(header, tensors.size());
  append(header, metadata.size());
  header += metadata.bytes();
  std::uint64_t offset = 0;
  for (const Rows& tensor : tensors) {
    append_text(header, tensor.name);
    append(header, static_cast<std::uint32_t>(tensor.shape.size()));
    for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size)
      append(header, *size);
    append(header, tensor.type);
    append(header, offset);
    offset += round_up(bytes_of(tensor.type, numel(tensor.shape)), kAlignment);
  }
  header.resize(round_up(std::ssize(header), kAlignment));
  const std::uint64_t free = free_disk_bytes(path).value_or(UINT64_MAX);
  RONDO_CHECK(header.size() + offset <= free,
              "{} would take {}, and the disk has {} free. Make room.", path.string(),
              format_bytes(header.size() + offset), format_bytes(free));

  const std::filesystem::path partial = partial_of(path);
  try {
    File file = File::create(partial);
    file.write(header);
    for (const Rows& tensor : tensors) write_rows(file, tensor);
    file.sync();
  } catch (...) {
    std::error_code ignored;
    std::filesystem::remove(partial, ignored);
    throw;
  }
  publish(partial, path);
}

}  // namespace rondo::gguf
