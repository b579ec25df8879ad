#include <gmock/gmock.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include <cmath>
#include <sstream>

#include "rondo/models/causal_lm.h"
#include "rondo/models/families.h"
#include "rondo/models/language_model.h"
#include "rondo/models/rope.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/model_copy.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::HasSubstr;

DecoderConfig read_config(const Json& config) {
  const TempDir folder;
  write_file(folder / "config.json", config.dump());
  return read_decoder_config(folder.path());
}

std::string load_error(const ModelCopy& model) {
  return error_of([&] { load_causal_lm(model.path()); });
}

void expect_same_weights(const fs::path& actual, const fs::path& expected, DType dtype) {
  const ModelCopy::Tensors wanted = read_tensors(expected);
  const ModelCopy::Tensors found = read_tensors(actual);
  ASSERT_EQ(found.size(), wanted.size());
  for (const auto& [name, tensor] : wanted) {
    EXPECT_EQ(found.at(name).dtype(), dtype);
    EXPECT_EQ(found.at(name).shape(), tensor.shape());
    EXPECT_TRUE(floats_of(found.at(name)) == floats_of(tensor)) << name;
  }
}

TEST(Fp16Model, KeepsTheCheckpointsValuesUnlessItIsLoadedFrozen) {
  const TempDir scratch;
  const fs::path folder = scratch / "model";
  load_causal_lm(fixtures_dir() / "models/qwen3_yarn", {.dtype = DType::fp32, .from_scratch = true})
      .save(folder, DType::fp32);
  const auto embedding = [&](const LoadOptions& options) {
    return load_causal_lm(folder, options).parameters().front().read();
  };
  const Tensor exact = embedding({.dtype = DType::fp32});
  ASSERT_FALSE(floats_of(exact) == floats_of(exact.to(DType::fp16)));
  EXPECT_TRUE(floats_of(embedding({.dtype = DType::fp16})) == floats_of(exact));
  EXPECT_TRUE(floats_of(embedding({.dtype = DType::fp16, .trainable = false})) ==
              floats_of(exact.to(DType::fp16)));
}

// Bytes of this process's memory that are mapped from files in `folder`.
std::size_t bytes_mapped_from(const fs::path& folder) {
  std::size_t bytes = 0;
  std::istringstream maps(read_file("/proc/self/maps"));
  for (std::string line; std::getline(maps, line);) {
    if (line.find(fs::canonical(folder).string()) == std::string::npos) continue;
    bytes +=
        std::stoull(line.substr(line.find('-') + 1), nullptr, 16) - std::stoull(line, nullptr, 16);
  }
  return bytes;
}

TEST(MappedWeights, LieInFilesAndHaveTheSameValues) {
  const fs::path source = fixtures_dir() / "models/qwen3_yarn";
  const TempDir swap, from_memory, from_files;
  struct statfs disk {};
  if (statfs(swap.path().c_str(), &disk) == 0 && disk.f_type == TMPFS_MAGIC) {
    GTEST_SKIP() << swap.path() << " is not on a disk";
  }
  LoadOptions options{.dtype = DType::fp32};
  load_causal_lm(source, options).save(from_memory.path(), DType::fp32);
  {
    options.map_weights = swap.path();
    const CausalLm model = load_causal_lm(source, options);
    std::size_t bytes = 0;
    for (const Parameter& parameter : model.parameters()) bytes += 4 * numel(parameter.shape());
    EXPECT_GE(bytes_mapped_from(swap.path()), bytes);
    model.save(from_files.path(), DType::fp32);
  }
  expect_same_weights(from_files.path(), from_memory.path(), DType::fp32);
  EXPECT_EQ(bytes_mapped_from(swap.path()), 0);
  EXPECT_TRUE(fs::is_empty(swap.path()));
}

TEST(Rope, HasTransformersFrequenciesInEitherSpelling) {
  const Json cases = parse_json(read_file(fixtures_dir() / "rope.json"), "rope.json");
  ASSERT_GT(cases.size(), 10U);
  for (const Json& entry : cases) {
    SCOPED_TRACE(entry["name"].get<std::string>());
    const DecoderConfig config = read_config(entry["config"]);
    EXPECT_THAT(
        config.inverse_frequencies,
        testing::Pointwise(testing::FloatEq(), entry["inv_freq"].get<std::vector<float>>()));
    EXPECT_FLOAT_EQ(config.rope_scale, entry["attention_scaling"].get<float>());

    Json respelt = entry["config"];
    spell_rope_portably(respelt);
    EXPECT_FALSE(respelt.contains("rope_parameters"));
    EXPECT_TRUE(respelt["rope_theta"].is_number());
    EXPECT_EQ(read_config(respelt).inverse_frequencies, config.inverse_frequencies);
    EXPECT_EQ(read_config(respelt).rope_scale, config.rope_scale);
  }
}

TEST(Config, GivesTheParameterCountsOfRealModelsWithoutAllocating) {
  const fs::path configs = shared_dir() / "reference/configs";
  SKIP_WITHOUT(configs);
  const Json counts = read_json_object(configs / "counts.json");
  for (const char* name : {"Qwen3-0.6B", "Qwen3-32B", "Qwen2.5-0.5B", "Llama-3.2-1B",
                           "Llama-3.1-8B", "Qwen3-30B-A3B", "Qwen3-235B-A22B", "gpt-oss-20b"}) {
    EXPECT_EQ(LanguageModel(configs / name, DType::bf16, {}, {}).parameter_count(),
              counts.at(name).at("parameters"))
        << name;
  }
}

TEST(Config, RefusesByNameWhatItDoesNotImplement) {
  const std::pair<const char*, const char*> cases[] = {
      {R"({"model_type": "mamba"})", "mamba"},
      {R"({"model_type": null})", "model_type is missing"},
      {R"({"architectures": ["Qwen3ForSequenceClassification"]})",
       "Qwen3ForSequenceClassification"},
      {R"({"hidden_act": "gelu"})", "hidden_act"},
      {R"({"attention_dropout": 0.1})", "attention_dropout"},
      {R"({"layer_types": ["full_attention", "sliding_attention", "full_attention"]})",
       "no sliding_window is in use"},
      {R"({"quantization_config": {"quant_method": "awq"}})", "quantised with awq"},
      {R"({"quantization_config": {"quant_method": "mxfp4"}})", "quantised with mxfp4"},
      {R"({"partial_rotary_factor": 0.5})", "partial_rotary_factor"},
      {R"({"rope_parameters": {"partial_rotary_factor": 0.5}})",
       "rope_parameters.partial_rotary_factor"},
      {R"({"rope_parameters": {"rope_type": "longrope"}})", "longrope"},
      {R"({"rope_scaling": {"type": "dynamic", "factor": 2}})", "dynamic"},
      {R"({"rope_scaling": {"type": "linear"}})", "rope_scaling.factor is missing"},
      {R"({"is_causal": false})", "is_causal"},
      {R"({"transformers_weights": "other.safetensors"})", "transformers_weights"},
      {R"({"layer_types": ["full_attention"]})", "layer_types has 1"},
      {R"({"model_type": "llama", "architectures": null, "hidden_size": 33})", "hidden_size"},
      {R"({"hidden_size": -64})", "hidden_size is -64"},
      {R"({"hidden_size": "64"})", "hidden_size"},
      {R"({"num_hidden_layers": 1000000000})", "num_hidden_layers"},
      {R"({"num_key_value_heads": 7})", "num_key_value_heads"},
      {R"({"head_dim": 63})", "head_dim"},
      {R"({"head_dim": 512})", "head_dim"},
      {R"({"pad_token_id": 100000})", "pad_token_id"},
      {R"({"tie_word_embeddings": "yes"})", "tie_word_embeddings"}};
  for (const auto& [patch, cause] : cases) {
    const ModelCopy model("qwen3_yarn");
    model.patch_config(Json::parse(patch));
    EXPECT_THAT(load_error(model), AllOf(HasSubstr("config.json"), HasSubstr(cause)));
  }
}

TEST(Config, GivesTheWindowToTheBlocksThatTransformersDoes) {
  const std::pair<const char*, std::array<std::int64_t, 2>> cases[] = {
      {R"({"use_sliding_window": false, "max_window_layers": 0})", {0, 0}},
      {R"({"use_sliding_window": true, "max_window_layers": 28})", {0, 0}},
      {R"({"use_sliding_window": true, "max_window_layers": 1})", {0, 8}},
      {R"({"use_sliding_window": true, "layer_types": ["sliding_attention", "full_attention"]})",
       {8, 0}},
      {R"({"model_type": "mistral", "architectures": null})", {8, 8}},
      {R"({"model_type": "mistral", "architectures": null, "sliding_window": null})",
       {4096, 4096}}};
  for (const auto& [patch, windows] : cases) {
    const ModelCopy model("qwen2_linear");
    model.patch_config(Json::parse(patch));
    const DecoderConfig config = read_decoder_config(model.path());
    EXPECT_EQ((std::array{config.blocks[0].window, config.blocks[1].window}), windows) << patch;
  }
}

TEST(Weights, MustBeExactlyTheModels) {
  const std::string norm = "model.layers.1.input_layernorm.weight";
  const auto error_after = [](const char* name,
                              const std::function<void(ModelCopy::Tensors&)>& change) {
    const ModelCopy model(name);
    model.change_weights(change);
    return load_error(model);
  };
  EXPECT_THAT(error_after("qwen3_yarn", [&](auto& all) { all.erase(norm); }),
              HasSubstr("lack " + norm));
  EXPECT_THAT(error_after("qwen2_linear", [](auto& all) { all.erase("lm_head.weight"); }),
              HasSubstr("lack lm_head.weight"));
  EXPECT_THAT(error_after("qwen3_yarn", [&](auto& all) { all["score.weight"] = all[norm]; }),
              HasSubstr("no use for score.weight"));
  EXPECT_THAT(
      error_after("qwen3_yarn", [&](auto& all) { all[norm] = Tensor::zeros({3}, DType::bf16); }),
      AllOf(HasSubstr(norm), HasSubstr("[3]")));
  EXPECT_THAT(
      error_after("qwen3_yarn",
                  [&](auto& all) { all[norm] = Tensor::zeros(all[norm].shape(), DType::int8); }),
      HasSubstr("int8"));
  EXPECT_THAT(error_after("qwen3_yarn",
                          [](auto& all) {
                            all["lm_head.weight"] = Tensor::zeros(
                                all["model.embed_tokens.weight"].shape(), DType::bf16);
                          }),
              HasSubstr("tie_word_embeddings"));
}

TEST(Weights, MayHoldATiedHeadUnderEitherNameOrBoth) {
  for (const bool keep_embedding : {true, false}) {
    const ModelCopy model("qwen3_yarn");
    model.change_weights([&](ModelCopy::Tensors& all) {
      all["lm_head.weight"] = all["model.embed_tokens.weight"];
      all["model.layers.0.self_attn.rotary_emb.inv_freq"] = Tensor::zeros({32}, DType::fp32);
      if (!keep_embedding) all.erase("model.embed_tokens.weight");
    });
    const TempDir out;
    load_causal_lm(model.path()).save(out.path());
    expect_same_weights(out.path(), fixtures_dir() / "models/qwen3_yarn", DType::bf16);
  }
}

TEST(Saving, KeepsTheWeightsTheirDtypeAndTheTokenizerEvenIfTheSourceIsGone) {
  const fs::path source = fixtures_dir() / "models/llama_bias";
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const CausalLm model = load_causal_lm(ModelCopy("llama_bias").path(), {.dtype = dtype});
    const ModelCopy out("qwen3_yarn");  // an older export of another model
    model.save(out.path());
    expect_same_weights(out.path(), source, DType::bf16);
    for (const char* name : {"tokenizer.json", "tokenizer_config.json", "generation_config.json"}) {
      EXPECT_EQ(read_file(out.path() / name), read_file(source / name));
    }
    model.save(out.path(), DType::fp32);
    expect_same_weights(out.path(), source, DType::fp32);
    const Json config = read_json_object(out.path() / "config.json");
    EXPECT_EQ(config["dtype"], "float32");
    EXPECT_EQ(config["torch_dtype"], "float32");
  }
}

TEST(Saving, KeepsEveryBitOfFp32WeightsThatAreComputedInBf16) {
  const TempDir first;
  const TempDir second;
  load_causal_lm(fixtures_dir() / "models/qwen2_linear",
                 {.dtype = DType::fp32, .from_scratch = true})
      .save(first.path(), DType::fp32);
  load_causal_lm(first.path(), {.dtype = DType::bf16}).save(second.path());
  expect_same_weights(second.path(), first.path(), DType::fp32);
}

TEST(Saving, KeepsNamedTemplates) {
  const ModelCopy source("qwen3_yarn");
  const fs::path name = "additional_chat_templates/tool_use.jinja";
  fs::create_directory(source.path() / name.parent_path());
  write_file(source.path() / name, "tools");
  const TempDir out;
  load_causal_lm(source.path()).save(out.path());
  EXPECT_EQ(read_file(out / name), "tools");
}

TEST(Weights, ComeFromTheIndexWithAWarningOfAStrayFile) {
  const ModelCopy source("llama_bias");
  std::string warnings;
  const LoadOptions options{.log = {.warning = [&](std::string_view text) { warnings += text; }}};
  load_causal_lm(source.path(), options);
  load_causal_lm(fixtures_dir() / "models/qwen3_yarn", options);
  EXPECT_EQ(warnings, "");
  write_file(source.path() / "model.safetensors", "stray");
  load_causal_lm(source.path(), options);
  EXPECT_THAT(warnings, HasSubstr("model.safetensors"));
}

TEST(Saving, AddsAStopTokenOnce) {
  const ModelCopy source("qwen3_yarn");
  source.patch_config({{"eos_token_id", 5}});
  fs::remove(source.path() / "generation_config.json");
  LanguageModel model(source.path(), DType::fp32, {}, {});
  model.load(nullptr, 0, {});
  for (const std::int32_t id : {9, 5, 9}) model.files().add_stop_token(id);
  const TempDir out;
  model.save(out.path(), {});
  EXPECT_EQ(read_json_object(out / "generation_config.json")["eos_token_id"], Json({5, 9}));
}

TEST(FromScratch, DrawsWeightsAsTransformersDoes) {
  const ModelCopy source("llama_bias");
  source.patch_config({{"initializer_range", 0.05}});
  const auto draw = [&](std::uint64_t seed) {
    return load_causal_lm(source.path(),
                          {.dtype = DType::fp32, .from_scratch = true, .seed = seed});
  };
  for (const auto& [name, parameter] : draw(1).named_parameters()) {
    const std::vector<float> values = floats_of(parameter.read());
    if (parameter.shape().size() == 1) {
      EXPECT_THAT(values, testing::Each(name.ends_with("bias") ? 0.0F : 1.0F)) << name;
      continue;
    }
    double sum_of_squares = 0;
    for (const float value : values) sum_of_squares += value * value;
    EXPECT_NEAR(std::sqrt(sum_of_squares / static_cast<double>(values.size())), 0.05, 0.005)
        << name;
  }
  const auto first = [&](std::uint64_t seed) {
    return floats_of(draw(seed).parameters()[1].read());
  };
  EXPECT_TRUE(first(1) == first(1));
  EXPECT_FALSE(first(1) == first(2));
}

}  // namespace
}  // namespace rondo::test
