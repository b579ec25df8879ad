#include "rondo/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

// Frequencies are computed in fp32 and in transformers' order of operations: at position 100,000,
// one unit in the last place of a frequency turns a head by up to a hundredth of a radian.

namespace rondo {
namespace {

constexpr double kDefaultTheta = 10000;
constexpr double kTurn = 2 * std::numbers::pi;
constexpr const char* kOriginalLength = "original_max_position_embeddings";

// As in transformers 5, the older key wins if a config has both.
const char* rope_key(const Settings& config) {
  return config.section("rope_scaling").json().empty() ? "rope_parameters" : "rope_scaling";
}

double theta_of(const Settings& config, const Settings& rope) {
  return rope.positive("rope_theta", config.positive("rope_theta", kDefaultTheta));
}

std::string type_of(const Settings& rope) {
  return rope.text("rope_type", rope.text("type", "default"));
}

// Long wavelengths are stretched, short ones are kept, and those between are blended.
void apply_llama3(const Settings& rope, double original_length, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor"));
  const double low = rope.positive("low_freq_factor");
  const double high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "expected more than low_freq_factor");
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTurn);
    if (wavelength > static_cast<float>(original_length / low)) {
      frequency /= factor;
    } else if (wavelength >= static_cast<float>(original_length / high)) {
      const float smooth =
          (1 / wavelength * static_cast<float>(original_length) - static_cast<float>(low)) /
          static_cast<float>(high - low);
      frequency = (1 - smooth) * frequency / factor + smooth * frequency;
    }
  }
}

// Peng et al., 2023. `periods` are the reciprocals of the plain frequencies.
Rope make_yarn(const Settings& rope, double theta, double original_length,
               std::int64_t max_positions, const std::vector<float>& periods) {
  const double factor =
      rope.positive("factor", static_cast<double>(max_positions) / original_length);
  const auto or_default = [&](const char* key, double fallback) {
    const double value = rope.number(key, 0);
    return value != 0 ? value : fallback;
  };
  const double size = 2.0 * static_cast<double>(periods.size());
  const auto pair_that_turns = [&](double turns) {
    return size * std::log(original_length / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = pair_that_turns(or_default("beta_fast", 32));
  double high = pair_that_turns(or_default("beta_slow", 1));
  // In transformers, a null is false.
  if (rope.flag("truncate", !rope.json().contains("truncate"))) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, size - 1);
  if (low == high) high += 0.001;

  Rope result;
  for (std::size_t i = 0; i < periods.size(); ++i) {
    const float ramp =
        (static_cast<float>(i) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    result.inverse_frequencies.push_back(
        1 / (static_cast<float>(factor) * periods[i]) * (1 - kept) + 1 / periods[i] * kept);
  }

  const auto magnitude = [&](double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1;
  };
  const double mscale = rope.number("mscale", 0);
  const double mscale_all = rope.number("mscale_all_dim", 0);
  const double scale =
      mscale != 0 && mscale_all != 0 ? magnitude(mscale) / magnitude(mscale_all) : magnitude(1);
  result.scale = static_cast<float>(rope.number("attention_factor", scale));
  return result;
}

}  // namespace

Rope read_rope(const Settings& config, int head_size, std::int64_t max_positions,
               std::optional<double> rotated_share) {
  const Settings rope = config.section(rope_key(config));
  constexpr const char* kShare = "partial_rotary_factor";
  const Settings& with_share = rope.find(kShare) != nullptr ? rope : config;
  const double share = with_share.positive(kShare, rotated_share.value_or(1));
  if (!rotated_share && (share != 1 || config.number(kShare, 1) != 1))
    (share != 1 ? with_share : config)
        .refuse(kShare, "Rondo rotates whole heads only in this family");
  const int rotated = static_cast<int>(head_size * std::min(share, 2.0));
  if (rotated == 0 || rotated % 2 != 0 || head_size % rotated != 0)
    with_share.refuse(kShare, "the rotated part must be an even divisor of a head");
  head_size = rotated;
  for (const char* key : {"full_attention", rotated_share ? "" : "mrope_section"}) {
    if (rope.find(key) != nullptr) rope.refuse(key, "Rondo does not implement this kind of RoPE");
  }

  const double theta = theta_of(config, rope);
  std::vector<float> periods;
  Rope result;
  for (int i = 0; i < head_size; i += 2) {
    periods.push_back(
        std::pow(static_cast<float>(theta), static_cast<float>(i) / static_cast<float>(head_size)));
    result.inverse_frequencies.push_back(1 / periods.back());
  }
  const double original_length = config.positive(
      kOriginalLength, rope.positive(kOriginalLength, static_cast<double>(max_positions)));

  const std::string type = type_of(rope);
  if (type == "linear") {
    for (float& frequency : result.inverse_frequencies)
      frequency /= static_cast<float>(rope.positive("factor"));
  } else if (type == "llama3") {
    apply_llama3(rope, original_length, result.inverse_frequencies);
  } else if (type == "yarn") {
    result = make_yarn(rope, theta, original_length, max_positions, periods);
  } else if (type != "default") {
    rope.refuse(rope.find("rope_type") != nullptr ? "rope_type" : "type",
                "Rondo implements default, linear, llama3 and yarn RoPE");
  }
  return result;
}

void spell_rope_portably(Json& config) {
  const Settings settings(config, {});
  const Settings rope = settings.section(rope_key(settings));
  const double theta = theta_of(settings, rope);
  Json scaling;
  if (const std::string type = type_of(rope); type != "default") {
    scaling = rope.json();
    scaling.erase("rope_theta");
    scaling["rope_type"] = type;
  }
  config.erase("rope_parameters");
  config["rope_theta"] = theta;
  config["rope_scaling"] = std::move(scaling);
}

}  // namespace rondo
