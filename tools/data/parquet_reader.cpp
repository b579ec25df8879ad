#include "rondo/core/check.h"
#include "rondo/core/plugin.h"
#include "rondo/tools/data/row_reader.h"
#include "rondo/tools/parquet/plugin.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

auto* load_plugin(const fs::path& file) {
  const fs::path plugin = find_plugin("parquet");
  RONDO_CHECK(
      !plugin.empty(),
      "{}: this build reads no Parquet or Arrow files, as it lacks rondo/librondo_parquet.so. "
      "Build it with tools/build, which fetches Arrow, or convert the file to JSONL.",
      file.string());
  return reinterpret_cast<decltype(&rondo_open_columnar_1)>(
      load_from_plugin(plugin, "rondo_open_columnar_1"));
}

class ParquetReader final : public RowReader {
 public:
  ParquetReader(const fs::path& file, const Columns& columns) : name_(file.string()) {
    const auto open = load_plugin(file);
    const auto is_wanted = [&](const std::string& name) {
      return !columns.meaning_of(name).field.empty();
    };
    try {
      file_.reset(open(name_, is_wanted));
    } catch (const std::exception& error) {
      refuse(error);
    }
  }

  std::optional<RawRow> next() override {
    try {
      RawRow row{rows_ + 1, file_->next()};
      if (row.json.empty()) return std::nullopt;
      ++rows_;
      return row;
    } catch (const std::exception& error) {
      refuse(error);
    }
  }

  const char* unit() const override { return "row"; }

 private:
  [[noreturn]] void refuse(const std::exception& error) const {
    fail("{}: cannot read it{}: {:.300}. If it is cut short or damaged, download or save it again.",
         name_, rows_ > 0 ? fmt::format(" after row {}", rows_) : "", error.what());
  }

  std::string name_;
  std::unique_ptr<ColumnarFile> file_;
  std::int64_t rows_ = 0;
};

}  // namespace

std::unique_ptr<RowReader> read_parquet_rows(const fs::path& file, const Columns& columns) {
  return std::make_unique<ParquetReader>(file, columns);
}

}  // namespace rondo
