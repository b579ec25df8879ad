#include "rondo/tools/data/token_cache.h"

#include <fmt/chrono.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>

#include "rondo/core/checksum.h"
#include "rondo/core/plugin.h"
#include "rondo/models/model_files.h"
#include "rondo/tools/data/row_encoder.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::uintmax_t kLeastBytesToCache = 1 << 20;
constexpr std::chrono::days kLifetime{30};
constexpr std::chrono::days kLifetimeOfPartial{1};

fs::path cache_folder(const ReadOptions& options) {
  if (!options.use_data_cache) return {};
  if (!options.data_cache.empty()) return options.data_cache;
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "rondo/data"), {"HOME", ".cache/rondo/data"}}) {
    const char* value = std::getenv(variable);
    if (value != nullptr && *value != '\0') return fs::path(value) / below;
  }
  return {};
}

// As much of the time as the text could show: none, the day, or all of it.
std::string time_shown_by(std::string_view text, std::time_t time) {
  if (text.find("strftime_now") == std::string_view::npos) return {};
  for (std::size_t at = text.find('%'); at < text.size() - 2; at = text.find('%', at + 1)) {
    const char code = text[at + 1] == '-' ? text[at + 2] : text[at + 1];
    if (std::string_view("HIMSTRXcklprsfzZ").find(code) != std::string_view::npos)
      return fmt::format("{:%F %T %z}", fmt::localtime(time));
  }
  return fmt::format("{:%F}", fmt::localtime(time));
}

class Key {
 public:
  template <class... Values>
  void add(const Values&... values) {
    (add_text(fmt::format("{}", values)), ...);
  }
  void add_map(const std::map<std::string, std::string>& map) {
    add(map.size());
    for (const auto& [name, value] : map) add(name, value);
  }
  std::string hex() const { return checksum_.hex(); }

 private:
  void add_text(const std::string& text) {
    checksum_.add(fmt::format("{}:", text.size())).add(text);
  }

  Checksum checksum_;
};

void add_settings(Key& key, const DataOptions& options) {
  const ReadOptions& read = options.read;
  std::error_code error;
  // Another build may have mended the tokenizer.
  key.add(fs::file_size(own_file(), error),
          fs::last_write_time(own_file(), error).time_since_epoch().count());
  key.add(options.vocab_size, options.max_length, static_cast<int>(options.train_on),
          static_cast<int>(read.data_format), read.encoding, static_cast<int>(read.document),
          read.skip_bad_rows, read.split_turns, options.has_pairs);
  key.add_map(read.columns);
  key.add_map(read.template_args);
  std::map<std::string, std::string> files = read_model_files(options.model_dir);
  if (const auto text = read_chat_template(read)) files["--chat-template"] = *text;
  key.add_map(files);
  for (const auto& [name, text] : files) {
    if (name.find("template") != std::string::npos || name == "tokenizer_config.json")
      key.add(time_shown_by(text, read.template_time.value_or(0)));
  }
}

}  // namespace

CacheEntry cache_entry_of(const std::vector<fs::path>& files, const DataOptions& options) {
  CacheEntry entry{cache_folder(options.read)};
  std::uintmax_t bytes = 0;
  for (const fs::path& file : files) {
    std::error_code no_plain_file;
    bytes += fs::file_size(file, no_plain_file);
    if (no_plain_file) return entry;
  }
  if (entry.folder.empty() || files.empty()) return entry;
  if (bytes < kLeastBytesToCache && options.read.data_cache.empty()) return entry;

  Key key;
  add_settings(key, options);
  for (const fs::path& file : files)
    key.add(file.filename().string(), checksum_of_file(file, options.on_progress));
  entry.name = key.hex() + ".tokens";
  return entry;
}

void tend_cache(const CacheEntry& entry) {
  if (entry.name.empty()) return;
  const auto now = fs::file_time_type::clock::now();
  std::error_code error;
  fs::last_write_time(entry.folder / entry.name, now, error);
  for (fs::directory_iterator file(entry.folder, error), end; !error && file != end;
       file.increment(error)) {
    // The folder may be the user's, so only names of Rondo's own making are removed.
    const std::string name = file->path().filename();
    const std::size_t digits = std::min(name.find_first_not_of("0123456789abcdef"), name.size());
    const bool is_whole = digits == 32 && name.substr(digits) == ".tokens";
    const bool is_partial = digits == 16 && name.substr(digits) == ".tokens.partial";
    std::error_code gone;
    const auto age = now - file->last_write_time(gone);
    if (!gone && ((is_whole && age > kLifetime) || (is_partial && age > kLifetimeOfPartial)))
      fs::remove(*file, gone);
  }
}

}  // namespace rondo
