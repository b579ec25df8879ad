#include "rondo/tools/data/json_text.h"
#include "rondo/tools/data/row_reader.h"

namespace rondo {
namespace {

// A longer document ends with its line, so that a file of any size is read in little memory.
constexpr std::size_t kLongestDocument = std::size_t{16} << 20;

class TextReader final : public RowReader {
 public:
  TextReader(TextInput input, Document document) : input_(std::move(input)), document_(document) {}

  std::optional<RawRow> next() override {
    std::int64_t first_line = 0;
    std::string text;
    std::size_t end = 0;  // of the last line that is not blank
    for (input_.skip_byte_order_mark(); input_.has(0); input_.skip_byte_order_mark()) {
      const std::string_view line = input_.peek_line();
      const bool is_blank = line.find_first_not_of(" \t") == std::string_view::npos;
      if (text.empty()) first_line = input_.line();
      if (!is_blank) end = text.size() + line.size();
      if (end > 0) text.append(line) += '\n';
      input_.skip(line.size() + 1);
      const bool ends = document_ == Document::line || text.size() > kLongestDocument ||
                        (document_ == Document::paragraph && is_blank);
      if (end > 0 && ends) break;
    }
    if (end == 0) return std::nullopt;
    text.resize(end);
    return RawRow{first_line, "{\"text\":" + json_string(text) + '}'};
  }

 private:
  TextInput input_;
  Document document_;
};

}  // namespace

std::unique_ptr<RowReader> read_text_rows(TextInput input, Document document) {
  return std::make_unique<TextReader>(std::move(input), document);
}

}  // namespace rondo
