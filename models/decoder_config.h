#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/dtype.h"
#include "rondo/kernels/delta_heads.h"
#include "rondo/kernels/head_layout.h"

namespace rondo {

class AdapterConfig;

struct ExpertsConfig {
  enum class Style {
    /// Three matrices [out, in] for each expert, with SwiGLU.
    qwen,
    /// Two tensors [experts, in, out], with the clamped gate. They and the router have biases.
    gpt_oss,
  };

  Style style = Style::qwen;
  std::int64_t count = 0;
  std::int64_t per_token = 0;
  std::int64_t width = 0;
  /// Whether a token's weights are scaled to add up to 1.
  bool normalizes = true;
  /// The folder holds them in MXFP4.
  bool are_mxfp4 = false;
  /// Of an MLP that every token uses too, through a gate of its own. 0 for none.
  std::int64_t shared_width = 0;
};

/// What sets one block apart from the others.
struct BlockConfig {
  bool has_experts = false;
  /// How many keys a query sees. 0 for all before it.
  std::int64_t window = 0;
  /// It has a DeltaNet in place of attention.
  bool is_linear = false;
};

/// Tokens that a run adds to the tokenizer.
struct NewTokens {
  std::int64_t first_id = 0;
  std::vector<std::string> texts = {};
};

/// What a run makes of a model, beyond its config.json.
struct Tuning {
  /// With one, only it trains.
  std::shared_ptr<const AdapterConfig> adapter;
  /// The adapter gives a tied head weights of its own.
  bool unties_head = false;
  /// Nothing trains, now or later.
  bool is_frozen = false;
  /// The 16-bit dtype that frozen matrices stay in where devices compute in fp32.
  std::optional<DType> narrow_dtype;
  bool uses_nf4 = false;
  /// Of the router's balancing loss.
  double balancing_coefficient = 0;
  /// Its rows are pairs; see pairs.h.
  bool compares_pairs = false;
  NewTokens new_tokens;
  /// Set if `vocab_size` has outgrown the folder's weights, which have so many rows.
  std::optional<std::int64_t> stored_vocab_size;
};

/// A pre-norm decoder with RoPE, grouped-query attention, and a gated MLP or a mixture of them.
struct DecoderConfig {
  std::int64_t vocab_size = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  std::vector<BlockConfig> blocks;
  Heads heads;
  /// For the start of a head, or all of it.
  std::vector<float> inverse_frequencies;
  float rope_scale = 1;
  float norm_eps = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool mlp_bias = false;
  bool qk_norm = false;
  bool attention_sinks = false;
  /// Each query head comes with a gate for its result.
  bool gated_attention = false;
  /// See NormWeight.
  bool norms_less_one = false;
  DeltaHeads delta_heads;
  std::int64_t conv_taps = 0;
  bool tied_head = false;
  ExpertsConfig experts;
  /// The token whose embedding is not trained through the look-up, or -1.
  std::int32_t padding_id = -1;
  float initializer_stddev = 0;
  /// The length that the model was made for.
  std::int64_t max_positions = 0;
  Tuning tuning;

  bool has_linear_blocks() const { return std::ranges::any_of(blocks, &BlockConfig::is_linear); }
  std::int64_t blocks_with_experts() const {
    std::int64_t count = 0;
    for (const BlockConfig& block : blocks) count += block.has_experts ? 1 : 0;
    return count;
  }
};

constexpr const char* kEmbeddingName = "model.embed_tokens.weight";
constexpr const char* kHeadName = "lm_head.weight";

}  // namespace rondo
