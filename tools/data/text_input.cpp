#include "rondo/tools/data/text_input.h"

#include <iconv.h>
#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo {
namespace {

using namespace std::string_view_literals;

constexpr std::size_t kPieceBytes = std::size_t{1} << 18;
constexpr std::size_t kHeadBytes = 1024;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

void refuse_other_formats(std::string_view start, const std::string& name) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {"\x28\xB5\x2F\xFD", "a Zstandard file. Unpack it, or give --data <(zstd -dc FILE)"},
      {"\xFD\x37zXZ", "an xz file. Unpack it, or give --data <(xz -dc FILE)"},
      {"BZh91AY", "a bzip2 file. Unpack it, or give --data <(bzip2 -dc FILE)"},
      {"\x1F\x8B", "gzipped twice. Unpack it once"},
      {"PK\x03\x04", "a zip archive or a spreadsheet. Unpack it, or save it as CSV in UTF-8"},
      {"\xD0\xCF\x11\xE0", "a spreadsheet or a document. Save it as CSV in UTF-8, or as text"},
      {"%PDF-", "a PDF file. Extract its text first"},
      {"PAR1\x15", "Parquet, which is read only from a plain file. Save it to one, unpacked"},
      {"ARROW1\0"sv, "Arrow, which is read only from a plain file. Save it to one, unpacked"},
      {"version https://git-lfs", "a Git LFS pointer. `git lfs pull` fetches the data"},
  };
  for (const auto& [signature, advice] : kSignatures)
    RONDO_CHECK(!start.starts_with(signature), "{}: this is {}.", name, advice);
  RONDO_CHECK(start.size() < 262 || start.substr(257, 5) != "ustar" || start[99] != '\0',
              "{}: this is a tar archive. Unpack it, and give the folder.", name);
}

// Empty for UTF-8. Without a mark, the zeros beside a first ASCII letter tell.
std::string encoding_of(std::string_view start, const std::string& otherwise) {
  if (start.starts_with(kByteOrderMark)) return "";
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  if (start.starts_with("\xFF\xFE")) return "UTF-16LE";
  if (start.starts_with("\xFE\xFF")) return "UTF-16BE";
  if (start.size() < 4 || !otherwise.empty()) return otherwise;
  if (start[0] != '\0' && start[1] == '\0' && start[2] != '\0') return "UTF-16LE";
  if (start[0] == '\0' && start[1] != '\0') return "UTF-16BE";
  return "";
}

}  // namespace

class TextInput::Bytes {
 public:
  explicit Bytes(const std::filesystem::path& path) : file_(File::open(path)), held_(read_piece()) {
    if (!held_.starts_with("\x1F\x8B")) return;
    if (inflateInit2(&stream_, MAX_WBITS + 16) != Z_OK) throw std::bad_alloc();
    is_gzip_ = true;
    offer_held();
  }
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  ~Bytes() {
    if (is_gzip_) inflateEnd(&stream_);
  }

  /// Empty at the end.
  std::string next() {
    if (is_gzip_) return inflate_piece();
    return held_.empty() ? read_piece() : std::exchange(held_, {});
  }

 private:
  std::string read_piece() {
    std::string piece(kPieceBytes, '\0');
    std::size_t size = 0;
    while (size < piece.size() && !at_end_) {
      const std::size_t count = file_.read_some(&piece[size], piece.size() - size);
      at_end_ = count == 0;
      size += count;
    }
    piece.resize(size);
    return piece;
  }

  void offer_held() {
    stream_.next_in = reinterpret_cast<Bytef*>(held_.data());
    stream_.avail_in = held_.size();
  }

  std::string inflate_piece() {
    std::string piece(kPieceBytes, '\0');
    stream_.next_out = reinterpret_cast<Bytef*>(piece.data());
    stream_.avail_out = piece.size();
    while (stream_.avail_out > 0) {
      if (stream_.avail_in == 0) {
        held_ = read_piece();
        offer_held();
      }
      const bool is_between_members = stream_.total_in == 0;
      if (is_between_members && stream_.avail_in == 0) break;
      const int status = inflate(&stream_, Z_NO_FLUSH);
      RONDO_CHECK(status == Z_OK || status == Z_STREAM_END,
                  "{}: the gzip data is {}. Download or pack the file again.",
                  file_.path().string(), status == Z_BUF_ERROR ? "cut short" : "damaged");
      if (status == Z_STREAM_END) inflateReset(&stream_);
    }
    piece.resize(piece.size() - stream_.avail_out);
    return piece;
  }

  File file_;
  bool at_end_ = false;
  std::string held_;
  bool is_gzip_ = false;
  z_stream stream_{};
};

class TextInput::Decoder {
 public:
  explicit Decoder(std::string encoding)
      : encoding_(std::move(encoding)), converter_(iconv_open("UTF-8", encoding_.c_str())) {
    RONDO_CHECK(reinterpret_cast<std::intptr_t>(converter_) != -1,
                "--encoding is '{}', which this system does not know. `iconv -l` lists the names.",
                encoding_);
  }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;
  ~Decoder() { iconv_close(converter_); }

  const std::string& encoding() const { return encoding_; }

  /// Converts in place, up to any fault, and returns whether there was none. Empty is the end.
  bool convert(std::string& bytes) {
    if (bytes.empty()) return rest_.empty();
    rest_ += bytes;
    bytes.resize(8 * rest_.size());
    char* in = rest_.data();
    char* out = bytes.data();
    std::size_t in_left = rest_.size();
    std::size_t out_left = bytes.size();
    const bool is_good = iconv(converter_, &in, &in_left, &out, &out_left) != SIZE_MAX ||
                         errno == EINVAL;  // a character goes on in the next piece
    rest_.erase(0, rest_.size() - in_left);
    bytes.resize(bytes.size() - out_left);
    return is_good;
  }

 private:
  std::string encoding_;
  iconv_t converter_;
  std::string rest_;
};

TextInput::TextInput(const std::filesystem::path& path, const std::string& encoding)
    : name_(path.string()), bytes_(std::make_unique<Bytes>(path)) {
  std::string start = bytes_->next();
  refuse_other_formats(start, name_);
  if (std::string found = encoding_of(start, encoding); !found.empty())
    decoder_ = std::make_unique<Decoder>(std::move(found));
  append(std::move(start));
  const std::string_view first = peek(kHeadBytes).substr(0, kHeadBytes);
  RONDO_CHECK(std::ranges::count(first, '\0') < 2,
              "{}: this is a binary file, of no format that Rondo reads. If it is text, give its "
              "--encoding.",
              name_);
  skip_byte_order_mark();
}

TextInput::TextInput(TextInput&&) noexcept = default;
TextInput::~TextInput() = default;

void TextInput::append(std::string bytes) {
  at_end_ = bytes.empty();
  const bool is_good = !decoder_ || decoder_->convert(bytes);
  text_.erase(0, std::exchange(begin_, 0));
  for (std::string_view rest = bytes; !rest.empty();) {
    if (std::exchange(follows_cr_, false) && rest.front() == '\n') rest.remove_prefix(1);
    const std::size_t length = std::min(rest.find('\r'), rest.size());
    text_ += rest.substr(0, length);
    if (length == rest.size()) break;
    text_ += '\n';
    follows_cr_ = true;
    rest.remove_prefix(length + 1);
  }
  RONDO_CHECK(is_good,
              "{}, line {}: the text is not valid {}. Save the file as UTF-8, or give the right "
              "--encoding.",
              name_, line_ + std::count(text_.begin(), text_.end(), '\n'), decoder_->encoding());
}

std::string_view TextInput::peek(std::size_t bytes) {
  while (text_.size() - begin_ < bytes && !at_end_) append(bytes_->next());
  return std::string_view(text_).substr(begin_);
}

bool TextInput::reach(std::size_t offset) {
  if (at_end_) return false;
  RONDO_CHECK(offset <= kMaxRowBytes,
              "{}, line {}: the row is over the limit of {}. Split it into shorter rows, or close "
              "a quote or a bracket that was left open.",
              name_, line_, format_bytes(kMaxRowBytes));
  return offset < peek(offset + 1).size();
}

std::string_view TextInput::peek_line(std::size_t offset) {
  std::size_t end = offset;
  while (has(end)) {
    const std::string_view rest = peek(0);
    end = std::min(rest.find('\n', end), rest.size());
    if (end < rest.size()) break;
  }
  return peek(0).substr(offset, end - offset);
}

void TextInput::skip(std::size_t bytes) {
  const std::string_view skipped = peek(0).substr(0, bytes);
  line_ += std::count(skipped.begin(), skipped.end(), '\n');
  begin_ += skipped.size();
}

void TextInput::skip_byte_order_mark() {
  while (peek(kByteOrderMark.size()).starts_with(kByteOrderMark)) skip(kByteOrderMark.size());
}

bool TextInput::skip_space() {
  for (skip_byte_order_mark(); has(0); skip_byte_order_mark()) {
    if (" \t\n"sv.find((*this)[0]) == std::string_view::npos) return true;
    skip(1);
  }
  return false;
}

}  // namespace rondo
