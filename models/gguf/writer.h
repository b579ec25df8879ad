#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "rondo/core/tensor.h"

// GGUF, version 3: llama.cpp's file of settings, vocabulary and tensors.

namespace rondo::gguf {

/// With GGML's numbers for them.
enum class Type : std::uint32_t { fp32 = 0, q8_0 = 8, bf16 = 30 };

/// The elements of a row that share a scale in Q8_0.
constexpr std::int64_t kQ8Block = 32;

class Metadata {
 public:
  void add_text(const std::string& key, std::string_view text);
  void add_count(const std::string& key, std::int64_t count);
  void add_number(const std::string& key, double number);
  void add_flag(const std::string& key, bool flag);
  void add_list(const std::string& key, std::span<const std::string> texts);
  void add_list(const std::string& key, std::span<const std::int32_t> integers);
  void add_list(const std::string& key, std::span<const float> numbers);

  std::uint64_t size() const { return size_; }
  const std::string& bytes() const { return bytes_; }

 private:
  void begin(const std::string& key, std::uint32_t type);

  std::uint64_t size_ = 0;
  std::string bytes_;
};

struct Rows {
  std::string name;
  Shape shape;
  Type type;
  /// Supplies one run along the last dimension. Several threads call it at once.
  std::function<void(std::int64_t row, float* out)> read;
};

/// Streams the tensors through a small buffer. An older file stays until this one is complete.
void write(const std::filesystem::path& path, const Metadata& metadata,
           std::span<const Rows> tensors);

}  // namespace rondo::gguf
