#pragma once

#include "rondo/models/gguf/writer.h"
#include "rondo/models/language_model.h"

// A Hugging Face model as llama.cpp and Ollama take it. What they cannot compute is refused.

namespace rondo::gguf {

/// Its architecture and sizes.
void describe_model(LanguageModel& model, Type type, Metadata& metadata, const Log& log);
/// They read from `weights`. Matrices have `type` where their rows suit it.
std::vector<Rows> list_tensors(LanguageModel& model, const StoredWeights& weights, Type type);

/// The tokens that end an answer: those of generation_config.json, and the template's.
std::vector<std::int32_t> stop_tokens_of(LanguageModel& model);
/// Its tokenizer, chat template and stop tokens.
void describe_vocabulary(LanguageModel& model, Metadata& metadata, const Log& log);

/// Ollama's file for the GGUF of that name beside it.
std::string modelfile_of(LanguageModel& model, const std::string& name, const Log& log);

}  // namespace rondo::gguf
