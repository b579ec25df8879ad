#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "rondo/core/json.h"
#include "rondo/models/text/pattern.h"

namespace rondo {

constexpr const char* kAdapterConfig = "adapter_config.json";
/// What follows a module's name in those of its adapter's matrices, [rank, in] and [out, rank].
constexpr const char* kLoraA = ".lora_A.weight";
constexpr const char* kLoraB = ".lora_B.weight";

inline bool is_lora_name(std::string_view name) {
  return name.ends_with(kLoraA) || name.ends_with(kLoraB);
}

struct LowRank {
  std::int64_t rank;
  double scale;
};

enum class ExpertMatrix { gate_up, down };

constexpr const char* name_of(ExpertMatrix matrix) {
  return matrix == ExpertMatrix::down ? "down_proj" : "gate_up_proj";
}

/// PEFT holds all the experts' matrices in A [experts * rank, in] and B [out, rank * experts].
struct ExpertLowRank : LowRank {
  /// What comes between the experts' module and "lora_A".
  std::string prefix;
  /// A has the outputs, and B the inputs, as some versions of PEFT wrote them.
  bool is_swapped;
};

/// PEFT's adapter_config.json, checked. Names are full, as in "model.layers.0.self_attn.q_proj".
class AdapterConfig {
 public:
  /// Refuses by name what Rondo does not implement. `origin` is for messages.
  AdapterConfig(Json json, const std::string& origin);
  static AdapterConfig read(const std::filesystem::path& folder);

  const Json& json() const { return json_; }
  std::int64_t rank() const { return rank_; }
  /// Such as "LoRA of rank 8, alpha 16 and dropout 0 on q_proj, v_proj".
  std::string summary() const;
  double dropout() const { return dropout_; }
  /// Empty for what it does not adapt.
  std::optional<LowRank> of_module(const std::string& name) const;
  std::optional<ExpertLowRank> of_experts(const std::string& module, ExpertMatrix matrix,
                                          bool inputs_first) const;
  /// Whether it holds that parameter or module whole.
  bool has_whole(std::string_view name) const;

 private:
  /// A regular expression for whole names, or a list of their endings.
  struct Selection {
    std::optional<tokens::Pattern> pattern;
    std::vector<std::string> endings;

    bool has(std::string_view name) const;
  };
  using Exceptions = std::vector<std::pair<tokens::Pattern, double>>;

  bool is_in_chosen_block(const std::string& name) const;
  LowRank low_rank_of(const std::string& name) const;

  Json json_;
  std::int64_t rank_ = 0;
  double alpha_ = 0;
  double dropout_ = 0;
  bool is_rank_stabilized_ = false;
  Selection modules_, excluded_, parameters_;
  std::vector<std::string> whole_;
  std::vector<std::string> chosen_blocks_;
  Exceptions ranks_, alphas_;
  /// Major, minor and patch.
  std::array<int, 3> version_{};
};

}  // namespace rondo
