#include "rondo/tools/train/jsonl_reader.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"

namespace rondo {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kBatchBytes = std::size_t{4} << 20;
constexpr std::size_t kMaxLineBytes = std::size_t{64} << 20;
constexpr std::size_t kNowhere = std::string_view::npos;

/// Without white space or a byte-order mark, which files joined by `cat` have on later lines too.
std::string_view trim_front(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  return text.substr(std::min(text.find_first_not_of(" \t\r\n"), text.size()));
}

/// What a file that starts so looks like; empty if it may be JSONL.
std::string_view other_format(std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\x1F\x8B", "a gzip file"},
      {"\x28\xB5\x2F\xFD", "a Zstandard file"},
      {"\xFD\x37zXZ", "an xz file"},
      {"PK\x03\x04", "a zip archive or a spreadsheet"},
      {"PAR1", "a Parquet file"},
      {"ARROW1", "an Arrow file"},
      {"\xFF\xFF\xFF\xFF", "an Arrow file"},
      {"\xFF\xFE\0\0"sv, "UTF-32 text"},
      {"\0\0\xFE\xFF"sv, "UTF-32 text"},
      {"\xFF\xFE", "UTF-16 text"},
      {"\xFE\xFF", "UTF-16 text"},
      {"{\0"sv, "UTF-16 text"},
      {"\0{"sv, "UTF-16 text"},
      {"version https://git-lfs", "a Git LFS pointer (`git lfs pull` fetches the data)"},
  };
  for (const auto& [signature, format] : kSignatures) {
    if (start.starts_with(signature)) return format;
  }
  start = trim_front(start);
  const std::string_view line = start.substr(0, start.find_first_of("\r\n"));
  if (line.starts_with('[')) return "a JSON array";
  if (line == "{") return "JSON with an object spread over several lines";
  if (line.empty() || line.starts_with('{')) return {};
  if (line.starts_with("```")) return "Markdown, with a code fence as its first line";
  if (line.starts_with('#') || line.starts_with("//")) return "text that starts with a comment";
  if (line.find('\0') != kNowhere) return "a binary file";
  return line.find_first_of(",;\t") != kNowhere ? "CSV or plain text" : "plain text";
}

}  // namespace

JsonlReader::JsonlReader(const std::filesystem::path& path) : file_(File::open(path)) {
  read_more();
  const std::string_view format = other_format(buffer_);
  RONDO_CHECK(format.empty(),
              "{}: this looks like {}. Expected JSONL in UTF-8: one object on each line, such as "
              "{{\"text\": \"...\"}}. Convert the file to that.",
              path.string(), format);
}

void JsonlReader::read_more() {
  std::size_t used = buffer_.size();
  buffer_.resize(used + kBatchBytes);
  while (!at_end_ && used < buffer_.size()) {
    const std::size_t count = file_.read_some(&buffer_[used], buffer_.size() - used);
    at_end_ = count == 0;
    used += count;
  }
  buffer_.resize(used);
}

std::vector<JsonlReader::Line> JsonlReader::take_whole_lines() {
  std::vector<Line> lines;
  while (taken_ < buffer_.size()) {
    const std::string_view rest = std::string_view(buffer_).substr(taken_);
    const std::size_t length =
        std::find_if(rest.begin(), rest.end(), [](char c) { return c == '\n' || c == '\r'; }) -
        rest.begin();
    // A last CR may be half of a CRLF.
    if (length + 1 >= rest.size() && !at_end_) break;
    taken_ += std::min(rest.size(), length + (rest.substr(length).starts_with("\r\n") ? 2 : 1));
    const Line line{next_number_++, rest.substr(0, length)};
    if (!trim_front(line.text).empty()) lines.push_back(line);
  }
  return lines;
}

std::vector<JsonlReader::Line> JsonlReader::next_batch() {
  while (true) {
    std::vector<Line> lines = take_whole_lines();
    if (!lines.empty() || at_end_) return lines;
    buffer_.erase(0, std::exchange(taken_, 0));
    RONDO_CHECK(buffer_.size() <= kMaxLineBytes,
                "{}, line {}: the line is over the limit of {}. Split it into shorter rows.",
                file_.path().string(), next_number_, format_bytes(kMaxLineBytes));
    read_more();
  }
}

}  // namespace rondo
