#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/tools/data/data_source.h"

namespace rondo {

struct Prompt {
  /// Among the rows, counting those that were skipped.
  std::int64_t index = 0;
  std::vector<std::int32_t> ids;
  /// It went through the chat template, whose turns may end with a token of their own.
  bool is_chat = false;
  std::optional<std::int32_t> end_of_turn_id = {};
  /// See Example.
  std::vector<std::string> warnings = {};
};

/// See GenerateOptions.
struct PromptStyle {
  bool chat = false;
  std::string system;
};

/// Reads the rows that training does. An answer at a row's end may be absent, and is left out.
std::vector<Prompt> read_prompts(const DataSource& source, const DataOptions& options,
                                 const PromptStyle& style, const Log& log);

}  // namespace rondo
