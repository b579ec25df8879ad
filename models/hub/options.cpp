#include "rondo/models/hub/options.h"

#include <cctype>
#include <charconv>
#include <initializer_list>

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo::hub {
namespace {

namespace fs = std::filesystem;

std::string trim(const std::string& text) {
  constexpr const char* kSpace = " \t\r\n";
  const std::size_t begin = text.find_first_not_of(kSpace);
  return begin == text.npos ? "" : text.substr(begin, text.find_last_not_of(kSpace) + 1 - begin);
}

bool is_true(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text == "1" || text == "on" || text == "yes" || text == "true";
}

}  // namespace

Options options_from_environment(const std::function<const char*(const char*)>& get) {
  const auto first_of = [&](std::initializer_list<const char*> names) -> std::string {
    for (const char* name : names) {
      const char* value = get(name);
      if (value != nullptr && *value != '\0') return value;
    }
    return {};
  };
  const fs::path user_home = first_of({"HOME"});
  const auto path_or = [&](std::initializer_list<const char*> names, const fs::path& fallback) {
    const std::string value = first_of(names);
    if (value.empty()) return fallback;
    return value.starts_with("~/") ? user_home / value.substr(2) : fs::path(value);
  };

  Options options;
  const fs::path home =
      path_or({"HF_HOME"}, path_or({"XDG_CACHE_HOME"}, user_home / ".cache") / "huggingface");
  options.cache = path_or({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  options.offline = is_true(first_of({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  options.ca_bundle = first_of({"SSL_CERT_FILE", "CURL_CA_BUNDLE"});

  if (const std::string url = first_of({"HF_ENDPOINT"}); !url.empty()) {
    RONDO_CHECK(url.starts_with("https://") || url.starts_with("http://"),
                "HF_ENDPOINT must begin with https:// or http://");
    options.endpoint = url.substr(0, url.find_last_not_of('/') + 1);
  }
  if (const std::string text = first_of({"HF_HUB_DOWNLOAD_TIMEOUT"}); !text.empty()) {
    int seconds = 0;
    std::from_chars(text.data(), text.data() + text.size(), seconds);
    RONDO_CHECK(seconds > 0, "HF_HUB_DOWNLOAD_TIMEOUT must be a number of seconds, not '{}'", text);
    options.stall_timeout = std::chrono::seconds(seconds);
  }

  options.token = trim(first_of({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}));
  const fs::path token_file = path_or({"HF_TOKEN_PATH"}, home / "token");
  std::error_code unreadable;
  if (options.token.empty() && !options.offline && fs::is_regular_file(token_file, unreadable)) {
    options.token = trim(read_file(token_file));
  }
  return options;
}

}  // namespace rondo::hub
