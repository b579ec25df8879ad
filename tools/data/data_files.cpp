#include "rondo/tools/data/data_files.h"

#include <glob.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <iterator>
#include <sstream>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/row_reader.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

// A link to a folder above it would never end.
constexpr int kDeepestFolder = 16;

std::string lower(std::string text) {
  for (char& letter : text)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

bool is_hidden(const fs::path& path) {
  const std::string name = path.filename();
  return name.starts_with('.') || name.starts_with("__") || name.starts_with("~$");
}

// What lies beside a data set and describes it.
bool is_description(const fs::path& file) {
  constexpr std::string_view kStems[] = {"readme",       "license",      "licence",
                                         "credits",      "dataset_info", "dataset_infos",
                                         "dataset_dict", "_success"};
  return std::ranges::count(kStems, lower(file.stem())) > 0 || file.filename() == "state.json";
}

// Calls `visit` for each file until it returns false.
void walk(const fs::path& folder, const std::function<bool(const fs::path&)>& visit) {
  try {
    fs::recursive_directory_iterator entry(folder, fs::directory_options::follow_directory_symlink);
    for (; entry != fs::recursive_directory_iterator(); ++entry) {
      RONDO_CHECK(entry.depth() < kDeepestFolder,
                  "{}: folders are nested over {} deep. Does a link lead back up?",
                  entry->path().string(), kDeepestFolder);
      if (is_hidden(*entry)) {
        entry.disable_recursion_pending();
      } else if (!entry->is_directory() && !is_description(*entry) && !visit(*entry)) {
        return;
      }
    }
  } catch (const fs::filesystem_error& error) {
    fail("{}: cannot list its files: {}", folder.string(), error.code().message());
  }
}

// Without its format and its shard's number: "ptb.test-00000-of-00002.txt.gz" has "ptb" and "test".
std::vector<std::string> words_of(fs::path name, bool is_file) {
  if (is_file && lower(name.extension()) == ".gz") name = name.stem();
  std::string text = lower(is_file ? name.stem() : name);
  std::ranges::replace_if(
      text, [](char letter) { return letter < 'a' || letter > 'z'; }, ' ');
  std::istringstream stream(text);
  std::vector<std::string> words{std::istream_iterator<std::string>(stream), {}};
  if (!words.empty() && words.back() == "of") words.pop_back();
  return words;
}

// By a word that begins or ends the last name in its path that has one.
WantedSplit split_of(const fs::path& relative) {
  constexpr std::pair<std::string_view, WantedSplit> kWords[] = {
      {"train", WantedSplit::train},      {"training", WantedSplit::train},
      {"test", WantedSplit::test},        {"validation", WantedSplit::validation},
      {"valid", WantedSplit::validation}, {"val", WantedSplit::validation},
      {"dev", WantedSplit::validation},   {"eval", WantedSplit::validation}};
  for (fs::path path = relative; path.has_filename(); path = path.parent_path()) {
    const std::vector<std::string> words = words_of(path.filename(), path == relative);
    for (const auto& [word, split] : kWords) {
      if (!words.empty() && (words.front() == word || words.back() == word)) return split;
    }
  }
  return WantedSplit::train;
}

Paths files_in(const fs::path& folder, WantedSplit wanted, const Log& log) {
  std::array<Paths, 3> splits;
  const auto of = [&](WantedSplit split) -> Paths& { return splits[static_cast<int>(split)]; };
  Paths others;
  walk(folder, [&](const fs::path& file) {
    (is_named_as_data(file) ? of(split_of(file.lexically_relative(folder))) : others)
        .push_back(file);
    return true;
  });
  const std::size_t all = splits[0].size() + splits[1].size() + splits[2].size();
  RONDO_CHECK(
      all > 0,
      "{}: the folder has no .jsonl, .json, .csv, .tsv, .parquet, .arrow, .txt or .md file. "
      "For other names, give a glob in quotes, such as '{}'.",
      folder.string(), (folder / "*.log").string());
  if (!others.empty()) {
    say(log.warning, "{}: left out {} of no known format, such as {}", folder.string(),
        count_of(std::ssize(others), "file"), std::ranges::min(others).string());
  }
  for (const WantedSplit split :
       {wanted, WantedSplit::validation, WantedSplit::test, WantedSplit::train}) {
    if (of(wanted).empty()) wanted = split;
  }
  Paths files = std::move(of(wanted));
  std::ranges::sort(files);
  if (files.size() < all) {
    say(log.warning,
        "{}: reading {}, such as {}, and not the {} named as another split. A glob reads all that "
        "it matches.",
        folder.string(), count_of(std::ssize(files), "file"), files[0].string(),
        all - files.size());
  }
  return files;
}

Paths expand(const fs::path& pattern) {
  glob_t found{};
  ::glob(pattern.c_str(), GLOB_BRACE | GLOB_NOSORT, nullptr, &found);
  Paths paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

bool is_glob(const fs::path& path) {
  std::error_code error;
  return path.native().find_first_of("*?[{") != std::string::npos && !fs::exists(path, error);
}

Paths find_data_files(const fs::path& path, WantedSplit split, const Log& log) {
  Paths files;
  for (const fs::path& match : is_glob(path) ? expand(path) : Paths{path}) {
    std::error_code error;
    const Paths more = fs::is_directory(match, error) ? files_in(match, split, log) : Paths{match};
    files.insert(files.end(), more.begin(), more.end());
  }
  RONDO_CHECK(!files.empty(), "{}: no such file, and none matches it as a glob. Check the path.",
              path.string());
  return files;
}

bool holds_rows(const fs::path& folder) {
  constexpr int kEnough = 200;
  int rows = 0;
  int others = 0;
  walk(folder, [&](const fs::path& file) {
    ++(is_named_as_data(file) ? rows : others);
    return rows + others < kEnough;
  });
  return rows > 0 && rows >= others;
}

}  // namespace rondo
