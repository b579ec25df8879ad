#include "rondo/tools/train/run_files.h"

namespace rondo {

void for_each_step_line(std::string_view text,
                        const std::function<bool(const Json&, std::size_t)>& take) {
  for (std::size_t begin = 0, end = 0; (end = text.find('\n', begin)) != text.npos;
       begin = end + 1) {
    const Json line =
        Json::parse(text.substr(begin, end - begin), nullptr, /*allow_exceptions=*/false);
    if (!line.contains("step") || !line["step"].is_number_integer() || !take(line, end + 1)) return;
  }
}

}  // namespace rondo
