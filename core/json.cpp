#include "rondo/core/json.h"

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo {
namespace {

// Copying and printing a value recurse, so unbounded nesting would overflow the stack.
constexpr int kMaxDepth = 256;

void check_depth(std::string_view text, std::string_view origin) {
  int depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      RONDO_CHECK(++depth <= kMaxDepth, "{}: JSON is nested over {} deep", origin, kMaxDepth);
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view origin) {
  check_depth(text, origin);
  try {
    return Json::parse(text);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);  // "[json.exception.parse_error.101] "
    fail("{}: not valid JSON: {}", origin, cause.substr(0, 240));
  }
}

Json read_json_object(const std::filesystem::path& path) {
  Json value = parse_json(read_file(path), path.string());
  RONDO_CHECK(value.is_object(), "{}: expected a JSON object, found {}", path.string(),
              value.type_name());
  return value;
}

}  // namespace rondo
