#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace rondo {

/// One turn of a conversation.
struct Message {
  std::string role;
  std::string content;
};

/// Data in memory, in place of a file. Each row is treated as a line of a file would be, and is
/// checked when a run reads it. Copies are cheap, and do not see each other's additions.
class Rows {
 public:
  /// Any row that docs/data.md describes, as one JSON object.
  void add_json(std::string object);
  void add_text(std::string_view text);
  void add_messages(const std::vector<Message>& messages);
  /// `labels` are unshifted, with -100 for those to leave out. Without them, all tokens count.
  void add_tokens(std::span<const std::int32_t> input_ids,
                  std::span<const std::int32_t> labels = {});

  /// Valid until the next addition.
  std::span<const std::string> json() const;
  bool empty() const { return json().empty(); }

 private:
  std::shared_ptr<std::vector<std::string>> objects_;
};

}  // namespace rondo
