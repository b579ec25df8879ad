#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/tools/train/trainer.h"

// What `rondo generate` does; see docs/generation.md. Each option is the flag of the same name.

namespace rondo {

struct Generation {
  /// Its prompt's place among the rows, from 0.
  std::int64_t index = 0;
  std::int64_t prompt_tokens = 0;
  /// The new tokens, with the stop token if one came.
  std::vector<std::int32_t> ids;
  /// UTF-8, without the stop token. Empty if the model has no tokenizer.
  std::string text;
  /// It ended with a stop token, and not at `max_new_tokens`.
  bool has_stopped = false;
  /// The model has a tokenizer.
  bool has_text = false;
};

struct GenerateOptions {
  /// Its `data` or `rows` are prompts, in place of `prompt` or `input_ids`. What concerns only
  /// labels and micro-batches is not looked at.
  JobOptions job;
  std::optional<std::string> prompt = {};
  std::vector<std::int32_t> input_ids = {};
  /// A plain text is a user's message, to be answered through the chat template.
  bool chat = false;
  /// For conversations that have no system message. It implies `chat`.
  std::string system = {};

  std::int64_t max_new_tokens = 256;
  bool ignore_eos = false;
  /// By default as generation_config.json says. A temperature of 0 is greedy.
  std::optional<double> temperature = {};
  std::optional<std::int64_t> top_k = {};
  std::optional<double> top_p = {};
  std::optional<double> repetition_penalty = {};
  std::uint64_t seed = 0;

  /// Both are called on the caller's thread. The pieces of a text are whole UTF-8 characters, and
  /// those of a batch's prompts alternate. Results come in the order of their prompts.
  std::function<void(std::int64_t index, std::string_view piece)> on_text = {};
  std::function<void(const Generation&)> on_result = {};
};

/// `should_stop` is asked after each token, and a stop throws Cancelled.
std::vector<Generation> generate(const GenerateOptions& options, const Log& log = {});
/// The same with a model in memory; see `train`.
std::vector<Generation> generate(const CausalLm& model, const GenerateOptions& options,
                                 const Log& log = {});

}  // namespace rondo
