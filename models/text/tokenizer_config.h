#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>

namespace rondo {

/// What a model folder says about its tokenizer, besides `tokenizer.json`.
struct TokenizerConfig {
  struct TemplateSource {
    std::string text;
    /// For messages: the file, and the place in it.
    std::string origin;
  };

  /// Files that are absent leave their part empty.
  static TokenizerConfig load(const std::filesystem::path& folder);

  /// The template that transformers would choose. Throws InputError if there is none.
  const TemplateSource& chat_template(bool with_tools) const;

  std::filesystem::path folder;
  /// Such as "eos_token": "<|im_end|>".
  std::map<std::string, std::string, std::less<>> special_tokens;
  /// By name, such as "default" and "tool_use".
  std::map<std::string, TemplateSource, std::less<>> chat_templates;
};

}  // namespace rondo
