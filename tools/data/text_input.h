#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace rondo {

/// The longest row of any format.
constexpr std::size_t kMaxRowBytes = std::size_t{64} << 20;

/// A file or a pipe as UTF-8 whose lines end in LF: unpacked if it is gzipped, converted from its
/// encoding, and with each CRLF or CR replaced. UTF-8 is passed on unchecked.
class TextInput {
 public:
  /// `encoding` is for a file that does not show its own. Refuses one that is no text, by name.
  TextInput(const std::filesystem::path& path, const std::string& encoding);
  TextInput(TextInput&&) noexcept;
  ~TextInput();

  const std::string& name() const { return name_; }
  /// Of the next byte, from 1.
  std::int64_t line() const { return line_; }

  /// What comes next: at least `bytes`, unless the text ends before. Valid until the next peek.
  std::string_view peek(std::size_t bytes);
  /// Whether there is a byte at that distance, which must be within kMaxRowBytes.
  bool has(std::size_t offset) { return begin_ + offset < text_.size() || reach(offset); }
  /// Only where `has` said so.
  char operator[](std::size_t offset) const { return text_[begin_ + offset]; }
  /// From that distance, which is within the text, up to the next LF or the end.
  std::string_view peek_line(std::size_t offset = 0);

  /// Of those that were peeked at. A count beyond the end stops there.
  void skip(std::size_t bytes);
  /// Files that were joined by `cat` have them on later lines too.
  void skip_byte_order_mark();
  /// Returns whether anything follows.
  bool skip_space();

 private:
  class Bytes;
  class Decoder;

  bool reach(std::size_t offset);
  void append(std::string bytes);

  std::string name_;
  std::unique_ptr<Bytes> bytes_;
  std::unique_ptr<Decoder> decoder_;  // null for UTF-8
  std::string text_;
  std::size_t begin_ = 0;
  std::int64_t line_ = 1;
  bool follows_cr_ = false;
  bool at_end_ = false;
};

}  // namespace rondo
