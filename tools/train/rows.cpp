#include "rondo/tools/train/rows.h"

#include <fmt/format.h>

#include "rondo/tools/data/json_text.h"

namespace rondo {

void Rows::add_json(std::string object) {
  if (objects_.use_count() != 1)
    objects_ = std::make_shared<std::vector<std::string>>(json().begin(), json().end());
  objects_->push_back(std::move(object));
}

void Rows::add_text(std::string_view text) {
  add_json(fmt::format(R"({{"text":{}}})", json_string(text)));
}

void Rows::add_messages(const std::vector<Message>& messages) {
  std::string turns;
  for (const Message& message : messages) {
    turns += fmt::format(R"({}{{"role":{},"content":{}}})", turns.empty() ? "" : ",",
                         json_string(message.role), json_string(message.content));
  }
  add_json(fmt::format(R"({{"messages":[{}]}})", turns));
}

void Rows::add_tokens(std::span<const std::int32_t> input_ids,
                      std::span<const std::int32_t> labels) {
  std::string object = fmt::format(R"({{"input_ids":[{}])", fmt::join(input_ids, ","));
  if (!labels.empty()) object += fmt::format(R"(,"labels":[{}])", fmt::join(labels, ","));
  add_json(object + '}');
}

std::span<const std::string> Rows::json() const {
  return objects_ ? std::span<const std::string>(*objects_) : std::span<const std::string>();
}

}  // namespace rondo
