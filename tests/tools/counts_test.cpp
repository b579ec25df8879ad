// What decides a GPU's speed and can be counted without one. Expected figures are worked out here,
// from the model's sizes. docs/kernels.md lists them.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <sstream>

#include "rondo/core/file.h"
#include "rondo/models/families.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/train/forecast.h"

namespace rondo::test {
namespace {

using testing::HasSubstr;

struct Sizes {
  std::int64_t blocks, hidden, inner, query_heads, key_heads, head, vocabulary;

  constexpr std::int64_t queries() const { return query_heads * head; }
  constexpr std::int64_t down_weights() const { return hidden * inner; }
  // Of a block's matrices.
  constexpr std::int64_t weights() const {
    return hidden * (2 * queries() + 2 * key_heads * head) + 3 * down_weights();
  }
  constexpr std::int64_t head_weights() const { return hidden * vocabulary; }

  void apply_to(const ModelCopy& model) const {
    model.patch_config({{"num_hidden_layers", blocks},
                        {"hidden_size", hidden},
                        {"intermediate_size", inner},
                        {"num_attention_heads", query_heads},
                        {"num_key_value_heads", key_heads},
                        {"head_dim", head},
                        {"vocab_size", vocabulary},
                        {"max_position_embeddings", 1 << 20}});
  }
};

constexpr Sizes kQwen1700M{28, 2048, 6144, 16, 8, 128, 151936};
constexpr Sizes kQwen4B{36, 2560, 9728, 32, 8, 128, 151936};
constexpr Sizes kTiny{2, 128, 384, 2, 1, 128, 512};

// The PTX in the program, which CUDA 13 packs as a Zstandard frame for each source and
// architecture.
std::vector<std::string> ptx_of_rondo() {
  const TempDir scratch;
  const std::string program = read_file(rondo_program());
  constexpr std::string_view kMagic = "\x28\xB5\x2F\xFD";
  constexpr std::size_t kLongestFrame = 1 << 20;
  std::vector<std::string> modules;
  for (std::size_t at = 0; (at = program.find(kMagic, at)) != program.npos; ++at) {
    write_file(scratch / "frame", program.substr(at, kLongestFrame));
    std::string text = run_program({"zstd", "-dcq", scratch / "frame"}).out;  // fails past its end
    text.resize(std::min(text.size(), text.find('\0')));
    if (text.find("\n.target sm_") != text.npos) modules.push_back(std::move(text));
  }
  return modules;
}

int target_of(const std::string& ptx) {
  return std::stoi(ptx.substr(ptx.find(".target sm_") + 11));
}

TEST(Registers, NoKernelSpillsOrKeepsAnArrayInMemory) {
  const std::string ptxas = RONDO_PTXAS;
  if (!std::filesystem::exists(ptxas))
    GTEST_SKIP() << "registers are counted only with the toolkit of CUDA 13 or later";
  const TempDir scratch;
  const std::vector<std::string> modules = ptx_of_rondo();
  for (const int card : {80, 89, 90}) {
    int target = 0;  // what a driver would compile for that card
    for (const std::string& ptx : modules)
      target = target_of(ptx) <= card ? std::max(target, target_of(ptx)) : target;
    if (target == 0 && !modules.empty()) continue;  // the build is for later cards
    std::string report;
    for (const std::string& ptx : modules) {
      if (target_of(ptx) != target) continue;
      write_file(scratch / "in.ptx", ptx);
      const Outcome outcome = run_program({ptxas, "-v", fmt::format("-arch=sm_{}", card), "-o",
                                           scratch / "out.cubin", scratch / "in.ptx"});
      ASSERT_EQ(outcome.status, 0) << outcome.err;
      report += outcome.err;
    }
    for (const char* hot :
         {"attention_forward", "attention_dq", "attention_dkv", "swiglu", "rms_norm",
          "qk_norm_rope", "cross_entropy", "sum_elements", "bytes spill stores"})
      ASSERT_NE(report.find(hot), report.npos) << hot << " is missing for sm_" << card;
    std::istringstream lines(report);
    std::string kernel;
    for (std::string line; std::getline(lines, line);) {
      if (line.find("Function properties for") != line.npos) kernel = line.substr(line.rfind(' '));
      if (line.find("Used") != line.npos)
        RecordProperty(fmt::format("sm_{}{}", card, kernel), line.substr(line.find("Used")));
      if (line.find("spill") == line.npos) continue;
      EXPECT_THAT(line, HasSubstr(" 0 bytes spill stores, 0 bytes spill loads"))
          << "sm_" << card << kernel;
      // sincosf has an array for reducing huge angles.
      if (kernel.find("qk_norm_rope") != kernel.npos) continue;
      EXPECT_THAT(line, HasSubstr(" 0 bytes stack frame")) << "sm_" << card << kernel;
    }
  }
}

// One step under the simulator, with a row for each micro-batch.
class Counted : public WithSimulator {
 protected:
  struct Step {
    Sizes sizes = kTiny;
    int rows = 1;
    int length = 8;
    // Otherwise all layers are in the fused stage.
    bool recomputes = true;
    int gpus = 1;
    int layers_a_block = 1;
  };

  // Returns the statistics of each device.
  Json run(const Step& step, const std::string& command = "train") const {
    const TempDir scratch;
    step.sizes.apply_to(model_);
    write_random_rows(scratch / "rows", step.rows, step.length, step.length, 256);
    const auto norm = static_cast<int>(step.sizes.blocks * step.layers_a_block + 1);
    save_plan(step.recomputes ? Plan{{{1, norm}}, {{norm, norm + 2}}, {{1, norm}}}
                              : Plan{{}, {{1, norm + 2}}},
              scratch / "plan");
    Arguments flags = {
        command,  "--data", scratch / "rows", "--micro-batches", std::to_string(step.rows),
        "--model"};
    flags = flags + (command == "eval"
                         ? Arguments{out_ / "model"}
                         : Arguments{model_.path(), "--from-scratch", "--plan", scratch / "plan",
                                     "--out", out_.path(), "--overwrite"});
    const Outcome outcome = run_rondo(
        flags, {simulator_, "--gpus", std::to_string(step.gpus), "--stats", scratch / "stats"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return read_json_object(scratch / "stats").at("devices");
  }

  static std::int64_t total(const Json& devices, const char* key) {
    std::int64_t sum = 0;
    for (const Json& device : devices) sum += device.at(key).get<std::int64_t>();
    return sum;
  }

  ModelCopy model_{"qwen3_yarn"};
  TempDir out_;
};

// A warp whose lanes each move 16 bytes asks for 512. A kernel's mean is less where it also reads a
// number for each row, or has a short tail. Lanes that move 8 bytes would give 256. Those single
// numbers, and partial sums, leave up to a ninth of the sectors' bytes unused.
TEST_F(Counted, KernelsMoveSixteenBytesALaneInWholeSectorsWithNoBankConflict) {
  const std::map<std::string, double> least_bytes_a_request = {
      {"sum_elements", 512},
      {"swiglu_forward", 512},
      {"swiglu_backward", 512},
      {"bias_forward", 512},
      {"bias_backward", 512},
      {"rms_norm_forward", 390},      // three or five packs, and the row's inverse RMS
      {"rms_norm_backward", 420},     // three or four, and the same
      {"qk_norm_rope_forward", 415},  // and the positions
      {"qk_norm_rope_backward", 390},
      {"cross_entropy_rows", 380},  // three, and the target
      {"gather_rows", 384},         // two, and the row's id
      {"scatter_rows", 384},
      {"attention_delta", 344},    // two, and the sums
      {"round_and_square", 380},   // reads 16 bytes of fp32, which are 8 once rounded
      {"add_rows", 350},           // one warp in sixteen adds to the total, with eight lanes
      {"attention_forward", 440},  // and the offsets
      {"attention_dq", 435},
      {"attention_dkv", 440},
      // These move a few numbers.
      {"fill_elements", 0},
      {"total_loss", 0},
      {"add_squares", 0}};
  model_.patch_config({{"attention_bias", true}});
  for (const std::int64_t head : {64, 128}) {
    const Json kernels =
        run({{1, 256, 256, 512 / head, 256 / head, head, 2048}, 1, 257}).at(0).at("kernels");
    EXPECT_EQ(kernels.size(), least_bytes_a_request.size());
    for (const auto& entry : kernels.items()) {
      SCOPED_TRACE(entry.key());
      const auto count = [&](const char* key) { return entry.value().at(key).get<double>(); };
      std::string name = entry.key().substr(0, entry.key().find('<'));
      name.erase(0, name.rfind(':') + 1);
      ASSERT_TRUE(least_bytes_a_request.contains(name));
      const double least = least_bytes_a_request.at(name);
      EXPECT_GE(count("global_bytes") / count("global_requests"), least);
      EXPECT_LE(32 * count("global_sectors"), least > 0 ? 1.125 * count("global_bytes") : HUGE_VAL);
      EXPECT_EQ(count("shared_wavefronts"), count("shared_ideal_wavefronts"));
      const bool is_flash = entry.key().starts_with("rondo::flash");
      EXPECT_EQ(count("mma_flops") > 0, is_flash);
      EXPECT_EQ(is_flash, name.starts_with("attention") && name != "attention_delta");
    }
  }
}

TEST_F(Counted, ExpertsRunOnTensorCoresWithNoBankConflict) {
  model_.patch_config({{"model_type", "qwen3_moe"},
                       {"architectures", nullptr},
                       {"num_experts", 4},
                       {"num_experts_per_tok", 2},
                       {"moe_intermediate_size", 128}});
  const Json kernels =
      run({.sizes = {1, 128, 128, 1, 1, 64, 256}, .length = 128, .layers_a_block = 2})
          .at(0)
          .at("kernels");
  int products = 0;
  for (const auto& entry : kernels.items()) {
    EXPECT_THAT(entry.key(), testing::Not(HasSubstr("multiply_plainly")));
    if (entry.key().find("multiply_on_tensor_cores") == std::string::npos) continue;
    ++products;
    EXPECT_GT(entry.value().at("mma_flops"), 0);
    EXPECT_EQ(entry.value().at("shared_wavefronts"), entry.value().at("shared_ideal_wavefronts"));
  }
  EXPECT_EQ(products, 3);  // forward, and the two gradients
}

TEST_F(Counted, LaunchesOfABlock) {
  // What one more block adds.
  const auto of_block = [&](Step step, bool evaluates = false) {
    std::int64_t added = 0;
    for (const int blocks : {1, 2}) {
      step.sizes.blocks = blocks;
      Json devices = run(step);
      if (evaluates) devices = run(step, "eval");
      added = total(devices, "kernel_launches") + total(devices, "gemm_calls") - added;
    }
    return added;
  };
  // Four products, two norms, RoPE, attention, SwiGLU and the last sum.
  constexpr int kForward = 10;
  // No down projection, and no sum.
  constexpr int kRecomputation = kForward - 2;
  // Eight products, SwiGLU, three for attention, and two each for RoPE and the norms.
  constexpr int kBackward = 18;
  // The gradient's rounding and norm.
  constexpr int kOnceAStep = 2;
  EXPECT_EQ(of_block({}, true), kForward);
  EXPECT_EQ(of_block({.recomputes = false}), kForward + kBackward + kOnceAStep);
  EXPECT_EQ(of_block({.rows = 3}), 3 * (kForward + kRecomputation + kBackward) + kOnceAStep);
}

TEST_F(Counted, BytesOverTheLinkAndFlopsOfAStep) {
  constexpr std::int64_t kRows = 3;
  constexpr std::int64_t kLength = 40;
  constexpr Sizes kModel = kTiny;
  constexpr std::int64_t kBlocks =
      kModel.blocks * 2 * (kModel.weights() + 2 * kModel.hidden + 2 * kModel.head);
  constexpr std::int64_t kEnd = 2 * (kModel.hidden + kModel.head_weights());  // the embedding stays
  constexpr std::int64_t kHidden = kRows * kLength * kModel.hidden * 2;
  constexpr std::int64_t kPositions = kRows * (kLength + 2) * 4;  // and the offsets
  constexpr std::int64_t kLabels = kRows * (kLength - 1) * 2 * 4;
  constexpr std::int64_t kNumbers = 8 * (kModel.blocks + 2) + 4 * kRows;  // norms and losses

  // Each of the three stages has a card to itself, so nothing can stay on one.
  const Json apart = run({kModel, kRows, kLength, true, 3});
  EXPECT_EQ(total(apart, "h2d_bytes"),
            2 * kBlocks + kEnd + (2 + kModel.blocks + 1) * kHidden + 3 * kPositions + kLabels);
  EXPECT_EQ(total(apart, "d2h_bytes"), kBlocks + kEnd + (kModel.blocks + 2) * kHidden + kNumbers);
  const Json whole = run({kModel, kRows, kLength, false, 1});
  EXPECT_EQ(total(whole, "h2d_bytes"), kBlocks + kEnd + kHidden + kPositions + kLabels);
  EXPECT_EQ(total(whole, "d2h_bytes"), kBlocks + kEnd + kHidden + kNumbers);

  const std::int64_t model =
      6 * kRows *
      (kLength * kModel.blocks * kModel.weights() + (kLength - 1) * kModel.head_weights());
  const std::int64_t again =
      2 * kRows * kLength * kModel.blocks * (kModel.weights() - kModel.down_weights());
  EXPECT_EQ(total(whole, "gemm_flops"), model);
  EXPECT_EQ(total(apart, "gemm_flops"), model + again);
  EXPECT_LE(total(apart, "gemm_flops"), model * 5 / 4);
}

// A step of one row on an RTX 4090, from the shape-only device.
Forecast forecast_of(const Sizes& sizes, std::int64_t length, std::size_t ram_gib = 128) {
  const ModelCopy model("qwen3_yarn");
  sizes.apply_to(model);
  Scenario scenario{{.max_length = length, .batch_size = 1}, named_hardware("4090", {})};
  scenario.hardware.machine.host_memory = ram_gib << 30;
  scenario.workloads = {{nullptr, true}};
  return Forecaster(read_decoder_config(model.path())).forecast(scenario);
}

TEST(TrueSizes, RecomputationAddsAtMostAQuarterToTheFlops) {
  for (const Sizes& sizes : {kQwen1700M, kQwen4B}) {
    for (const std::int64_t length : {2048, 32768}) {
      // Every block is recomputed, and the head never.
      const std::vector<LayerCost> layers = forecast_of(sizes, length).request.layers;
      double flops = layers.back().fused_flops;
      for (std::size_t i = 0; i + 1 < layers.size(); ++i)
        flops += layers[i].forward_flops + layers[i].backward_flops;

      const std::int64_t tokens = sizes.blocks * length;
      const std::int64_t attention = tokens * length * sizes.queries();  // one of its products
      const std::int64_t model =
          6 * (tokens * sizes.weights() + attention + (length - 1) * sizes.head_weights());
      // Backward makes the scores again, and recomputation runs two products unless they were
      // saved.
      const std::int64_t extra = 2 * tokens * (sizes.weights() - sizes.down_weights()) +
                                 (length == 2048 ? 3 : 1) * attention;
      EXPECT_DOUBLE_EQ(flops, model + extra) << sizes.hidden << ", " << length;
      EXPECT_LE(flops, 1.25 * static_cast<double>(model)) << sizes.hidden << ", " << length;
    }
  }
}

TEST(TrueSizes, ARowOfOver128KTokensFitsIn24GiB) {
  for (const std::int64_t length : {131072, 140000}) {
    const Forecast forecast = forecast_of(kQwen1700M, length);
    EXPECT_TRUE(length > 131072 || forecast.request.settings.saves_attention);
    EXPECT_TRUE(forecast.fits()) << forecast.too_large;
    EXPECT_LE(largest_visit(forecast.schedule), std::size_t{24} << 30);
  }
}

TEST(TrueSizes, MemoryIsLinearInARowsLength) {
  const LayerCost shorter = forecast_of(kQwen1700M, 12800).request.layers[1];
  const LayerCost longer = forecast_of(kQwen1700M, 128000).request.layers[1];
  for (const auto bytes : {&LayerCost::forward_bytes, &LayerCost::kept_bytes,
                           &LayerCost::backward_bytes, &LayerCost::saved_bytes})
    EXPECT_NEAR(static_cast<double>(longer.*bytes) / static_cast<double>(shorter.*bytes), 9.75,
                0.26);
}

TEST(TrueSizes, SavedAttentionIsInTheForecastAndGivesWayToRam) {
  constexpr std::int64_t kLength = 65536;
  constexpr std::size_t kOfABlock =
      kLength * (2 * kQwen1700M.queries() + 4 * kQwen1700M.query_heads);
  const Forecast ample = forecast_of(kQwen1700M, kLength);
  const Forecast tight = forecast_of(kQwen1700M, kLength, 34);
  ASSERT_TRUE(ample.fits() && tight.fits());
  EXPECT_EQ(ample.request.layers[1].saved_bytes, kOfABlock);
  EXPECT_EQ(tight.request.layers[1].saved_bytes, 0U);
  EXPECT_GE(ample.host.activations, tight.host.activations + (kQwen1700M.blocks - 1) * kOfABlock);
  EXPECT_LT(ample.schedule.seconds, 0.9 * tight.schedule.seconds);
}

}  // namespace
}  // namespace rondo::test
