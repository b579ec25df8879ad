#pragma once

#include <optional>

#include "rondo/core/json.h"
#include "rondo/core/safetensors.h"

// Qwen3.5 is published with a vision tower and a head that predicts further tokens. Rondo trains
// its text model, under the names that transformers' AutoModelForCausalLM gives that, and carries
// the other tensors through to the export.

namespace rondo {

/// The text model's part, as a config of its own.
Json text_config_of(Json config);
/// The object in `config` that has the text model's keys.
Json& text_section_of(Json& config);

bool is_carried(std::string_view name);
/// "model.norm.weight" is published as "model.language_model.norm.weight".
std::string published_name(const std::string& name);
std::string text_name(std::string name);

/// Those of a reader's tensors. The sources keep its files open.
std::vector<TensorSource> carried_tensors(const std::shared_ptr<const SafetensorsReader>& reader);
/// The text model's tensors under the names that `config` calls for, and the `carried` ones.
std::vector<TensorSource> as_published(std::vector<TensorSource> text, const Json& config,
                                       const std::vector<TensorSource>& carried);

/// Where a checkpoint has them.
constexpr const char* kCarriedFile = "carried.safetensors";

}  // namespace rondo
