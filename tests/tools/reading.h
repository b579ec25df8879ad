#pragma once

#include <gmock/gmock.h>

#include "rondo/core/file.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tests/support/paths.h"
#include "rondo/tools/data/read_dataset.h"

namespace rondo::test {

using Ids = std::vector<std::int32_t>;
using Texts = std::vector<std::string>;

inline Ids to_vector(std::span<const std::int32_t> ids) { return {ids.begin(), ids.end()}; }

/// Reads files that a test writes, with a tiny tokenizer and ChatML.
class Reading : public testing::Test {
 protected:
  Dataset read_source(const DataSource& source) {
    warnings_.clear();
    infos_.clear();
    return read_dataset(source, options_,
                        {.info = [&](std::string_view text) { infos_.emplace_back(text); },
                         .warning = [&](std::string_view text) { warnings_.emplace_back(text); }});
  }
  Dataset read_path(const std::filesystem::path& path) { return read_source({.file = path}); }
  Dataset read(std::string_view contents) { return read_path(put(file_, contents)); }

  std::string error(std::string_view contents) {
    return error_of([&] { read(contents); });
  }

  std::filesystem::path put(const std::filesystem::path& name, std::string_view contents) const {
    std::filesystem::path file = folder_ / name;
    create_directories(file.parent_path());
    File::create(file).write(contents);
    return file;
  }

  /// The text of tokens or labels, without the ignored ones.
  std::string text_of(std::span<const std::int32_t> ids) const {
    Ids kept = to_vector(ids);
    std::erase(kept, -100);
    return tokenizer_.decode(kept);
  }

  /// Each row's text with its labels in brackets, and ChatML's tokens shortened to < and >.
  Texts shown(const Dataset& data) const {
    Texts rows;
    for (std::int64_t r = 0; r < data.size(); ++r) {
      const Row row = data[r];
      std::string& text = rows.emplace_back();
      for (std::size_t begin = 0, end = 0; begin < row.labels.size(); begin = end) {
        const bool is_label = row.labels[begin] != -100;
        while (end < row.labels.size() && (row.labels[end] != -100) == is_label) ++end;
        const std::string part = text_of(row.input_ids.subspan(begin, end - begin));
        text += is_label ? '[' + part + ']' : part;
      }
      for (const auto& [from, to] : {std::pair<std::string, std::string>("<|begin|>", ""),
                                     {"<|im_start|>", "<"},
                                     {"<|im_end|>", ">"}}) {
        for (auto at = text.find(from); at != text.npos; at = text.find(from))
          text.replace(at, from.size(), to);
      }
    }
    return rows;
  }

  static std::string exchange(const std::string& question, const std::string& answer) {
    return "<user\n" + question + ">\n<assistant\n[" + answer + ">]\n";
  }

  TempDir folder_;
  std::filesystem::path file_ = folder_ / "rows.jsonl";
  // Both its template and its tokenizer add BOS.
  DataOptions options_{.model_dir = fixtures_dir() / "models/llama_bias",
                       .vocab_size = 300,
                       .max_length = 1000,
                       .read = {.use_data_cache = false}};
  Tokenizer tokenizer_ = Tokenizer::load(options_.model_dir / "tokenizer.json");
  Texts warnings_;
  Texts infos_;
};

}  // namespace rondo::test
