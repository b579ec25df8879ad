#include "rondo/kernels/expert_gate.h"
#include "rondo/models/families/family.h"

namespace rondo {
namespace {

void customize(const Settings& settings, DecoderConfig& config) {
  config.qkv_bias = config.output_bias = settings.flag("attention_bias", true);
  config.attention_sinks = true;
  config.experts = read_experts(settings, 4);
  config.experts.style = ExpertsConfig::Style::gpt_oss;
  config.experts.width = config.intermediate_size;
  config.experts.are_mxfp4 =
      settings.section("quantization_config").text("quant_method", "") == "mxfp4";
  if (config.experts.are_mxfp4 && (config.hidden_size % 32 != 0 || config.experts.width % 32 != 0))
    settings.refuse("quantization_config", "MXFP4 needs widths that are multiples of 32");
  if (settings.number("swiglu_limit", kGateLimit) != kGateLimit)
    settings.refuse("swiglu_limit", "transformers' gate, and so Rondo's, is clamped at 7");
  if (settings.find("rope_parameters") == nullptr && settings.find("rope_theta") == nullptr)
    settings.refuse("rope_parameters", "expected this, or rope_theta");

  const std::int64_t window = read_window(settings, 128);
  const bool has_types = apply_layer_types(settings, window, config);
  for (std::size_t i = 0; i < config.blocks.size(); ++i) {
    config.blocks[i].has_experts = true;
    if (!has_types && i % 2 == 0) config.blocks[i].window = window;
  }
}

}  // namespace

const Family kGptOss{.model_type = "gpt_oss",
                     .architecture = "GptOssForCausalLM",
                     .head_size = 64,
                     .key_value_heads = 8,
                     .max_positions = 131072,
                     .norm_eps = 1e-5,
                     .customize = customize};

}  // namespace rondo
