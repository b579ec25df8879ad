#pragma once

#include <filesystem>

// What is read of a model's folder.

namespace rondo {

constexpr const char* kModelConfig = "config.json";
constexpr const char* kGenerationConfig = "generation_config.json";
constexpr const char* kNamedTemplates = "additional_chat_templates";
constexpr const char* kModelFiles[] = {kModelConfig,
                                       kGenerationConfig,
                                       "tokenizer.json",
                                       "tokenizer_config.json",
                                       "chat_template.jinja",
                                       "special_tokens_map.json",
                                       "added_tokens.json",
                                       "vocab.json",
                                       "merges.txt",
                                       "tokenizer.model",
                                       "preprocessor_config.json",
                                       "video_preprocessor_config.json"};

/// A model folder is not trusted: a link in it could have a private file copied into an export.
/// Throws if a file that would be read is no plain file, or leads outside the folder to anywhere
/// but a hub cache's blobs. RONDO_TRUST_LINKS=1 allows any link.
void check_model_folder(const std::filesystem::path& folder);

}  // namespace rondo
