// Whole models against PyTorch's values: the project's own fixtures, and the shared ones.

#include <cmath>

#include "rondo/optim/adamw.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tests/tools/reference_model.h"
#include "rondo/tools/train/generator.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

class Reference : public ReferenceModel {};

TEST_P(Reference, HiddenStatesAndLogitsInFp32) { compare_hidden_states(); }

TEST_P(Reference, GradientsInFp32) { compare_gradients(DType::fp32, kFp32Tolerance); }

// PyTorch recorded its drift for all gradients together. Each alone keeps to that bound too.
TEST_P(Reference, GradientsInBf16) {
  const double tolerance = bf16_tolerance("first_gradient_rel_l2");
  EXPECT_LT(compare_gradients(DType::bf16, tolerance), tolerance);
}

TEST_P(Reference, RunInFp32) { compare_run(DType::fp32, UpdateMode::exact, kFp32Tolerances); }
TEST_P(Reference, RunInBf16) { compare_run(DType::bf16, UpdateMode::exact, bf16_tolerances()); }
TEST_P(Reference, RunInFp16) { compare_run(DType::fp16, UpdateMode::exact, fp16_tolerances()); }

TEST_P(Reference, AsyncRunInFp32) { compare_run(DType::fp32, UpdateMode::async, kFp32Tolerances); }
TEST_P(Reference, AsyncRunInBf16) {
  compare_run(DType::bf16, UpdateMode::async, bf16_tolerances());
}
TEST_P(Reference, AsyncRunInFp16) {
  compare_run(DType::fp16, UpdateMode::async, fp16_tolerances());
}

// fp16 has three more bits than bf16, so bf16's own drift bounds it.
TEST_P(Reference, EvaluationInFp16) {
  const EvalResult result = evaluate({.model = folder_,
                                      .data = folder_ / "train.jsonl",
                                      .dtype = DType::fp16,
                                      .runtime = runtime_});
  EXPECT_NEAR(result.loss, expected_["eval_loss"],
              bf16_eval_tolerance("eval_loss_abs") / kDriftFactor);
  EXPECT_EQ(result.tokens, expected_["tokens"]);
  EXPECT_EQ(result.label_tokens, expected_["label_tokens"]);
}

INSTANTIATE_TEST_SUITE_P(, Reference,
                         testing::Combine(testing::Values("qwen3", "qwen2", "llama", "qwen3_yarn",
                                                          "qwen2_linear", "llama_bias"),
                                          testing::Values("cpu", "cuda")),
                         name_of);

// The mixtures, and the families that the suite above adds nothing for. A simulated GPU takes
// seconds for each run, so it leaves some to the CPU.
class Family : public Reference {
 protected:
  void compare_run_of_kind(const std::string& kind) const {
    const std::vector<Json> lines = run(DType::fp32, UpdateMode::exact, {}, kind);
    const Json& run = expected_["runs"].at(kind);
    ASSERT_EQ(lines.size(), 10U);
    for (int step = 1; step <= 8; ++step) {
      EXPECT_NEAR(lines[step]["loss"], run["loss"][step - 1], kFp32Tolerance) << step;
      EXPECT_NEAR(lines[step]["grad_norm"].get<double>() / run["grad_norm"][step - 1].get<double>(),
                  1, kFp32Tolerance)
          << step;
      if (kind != "aux") continue;
      EXPECT_NEAR(lines[step].at("aux_loss"), run["aux_loss"][step - 1], kFp32Tolerance) << step;
    }
    EXPECT_NEAR(lines.front()["eval_loss"], run.value("initial_eval_loss", expected_["eval_loss"]),
                1e-5);
    EXPECT_NEAR(lines.back()["eval_loss"], run["final_eval_loss"], kFp32Tolerance);
  }

  // bf16 sends some tokens to other experts, so one model's drift is much a matter of chance. The
  // bound is the worst of those that come with this one.
  double worst_bf16_tolerance(const char* figure) const {
    double worst = 0;
    for (const fs::directory_entry& model : fs::directory_iterator(folder_.parent_path())) {
      if (!fs::exists(model.path() / "adapter")) continue;
      worst = std::max(worst, bf16_drift(read_json_object(model.path() / "expected.json"), figure));
    }
    return kDriftFactor * worst;
  }
};

TEST_P(Family, HiddenStatesAndLogitsInFp32) { compare_hidden_states(); }
TEST_P(Family, GradientsInFp32) { compare_gradients(DType::fp32, kFp32Tolerance); }
TEST_P(Family, GradientsInBf16) {
  EXPECT_LT(compare_gradients(DType::bf16, HUGE_VAL),
            worst_bf16_tolerance("first_gradient_rel_l2"));
}
TEST_P(Family, RunInFp32) { compare_run(DType::fp32, UpdateMode::exact, kFp32Tolerances); }

class FamilyInFull : public Family {};

TEST_P(FamilyInFull, AsyncRunInFp32) {
  compare_run(DType::fp32, UpdateMode::async, kFp32Tolerances);
}
TEST_P(FamilyInFull, RunInBf16) {
  compare_run(
      DType::bf16, UpdateMode::exact,
      {worst_bf16_tolerance("eval_loss_abs"), worst_bf16_tolerance("loss_max_abs"),
       worst_bf16_tolerance("grad_norm_max_rel"), worst_bf16_tolerance("final_eval_loss_abs")});
}

class Mixture : public Family {};

TEST_P(Mixture, RunWithTheBalancingLoss) { compare_run_of_kind("aux"); }

class Tuned : public Family {};

TEST_P(Tuned, AdaptersGradientsInFp32) {
  const CausalLm model =
      load_causal_lm(folder_, {.dtype = DType::fp32, .adapter = folder_ / "adapter"});
  const Batch batch = first_rows(4);
  Pipeline(Runtime(runtime_), model.layers())
      .forward_backward(batch.inputs, batch.labels, model.loss())
      .get();
  std::size_t trained = 0;
  for (const auto& [name, parameter] : model.named_parameters()) {
    if (!parameter.trainable()) continue;
    ++trained;
    const Tensor expected = expected_tensor("lora_grad.base_model.model." + name);
    EXPECT_LT(Distance().add(parameter.gradient(), expected).value(), kFp32Tolerance) << name;
  }
  EXPECT_EQ(
      trained,
      SafetensorsReader::open_file(folder_ / "adapter/adapter_model.safetensors").tensors().size());
}

TEST_P(Tuned, LoraRunInFp32) { compare_run_of_kind("lora"); }

TEST_P(Tuned, GreedyIds) {
  const Json& greedy = expected_["greedy"];
  const Generation result =
      generate({.job = {.model = folder_, .dtype = DType::fp32, .runtime = runtime_},
                .prompt = greedy["prompt"].get<std::string>(),
                .max_new_tokens = 16,
                .ignore_eos = true,
                .temperature = 0})
          .at(0);
  EXPECT_EQ(result.prompt_tokens, greedy["prompt_ids"].size());
  EXPECT_EQ(Json(result.ids), greedy["new_ids"]);
}

std::vector<ModelOnDevice> cases_of(const Arguments& on_both, const Arguments& on_the_cpu) {
  std::vector<ModelOnDevice> cases;
  for (const std::string& model : on_both + on_the_cpu) cases.emplace_back(model, "cpu");
  for (const std::string& model : on_both) cases.emplace_back(model, "cuda");
  return cases;
}

const Arguments kSharedMixtures = {"qwen3_moe", "gpt_oss", "gpt_oss_mxfp4"};
const Arguments kOwnKinds = {"mistral", "qwen3_mixed", "gpt_oss_idle", "qwen3_5", "qwen3_5_moe"};
const Arguments kOwnLlamas = {"llama2", "yi"};

INSTANTIATE_TEST_SUITE_P(, Family,
                         testing::ValuesIn(cases_of(kSharedMixtures + kOwnKinds, kOwnLlamas)),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, FamilyInFull,
                         testing::ValuesIn(cases_of({}, kSharedMixtures + kOwnKinds + kOwnLlamas)),
                         name_of);
// In the second step of gpt_oss's run, rounding decides whether one gate is clamped, and so gets a
// gradient. Its MXFP4 twin has no such gate.
INSTANTIATE_TEST_SUITE_P(, Mixture, testing::ValuesIn(cases_of({"qwen3_moe"}, {"gpt_oss_mxfp4"})),
                         name_of);
INSTANTIATE_TEST_SUITE_P(, Tuned,
                         testing::ValuesIn(cases_of(Arguments{"qwen3", "qwen2", "llama"} +
                                                        kSharedMixtures + kOwnKinds,
                                                    kOwnLlamas)),
                         name_of);

// For what does not depend on the family. This one has a tied head.
class OneReference : public Reference {};

TEST_P(OneReference, GradientsAddUpOverCalls) {
  std::int64_t label_tokens = 0;
  for (const Row& row : rows(0, 4)) label_tokens += count_labels(row);
  EXPECT_EQ(label_tokens, expected_["step_label_tokens"][0]);
  EXPECT_THROW(pack(rows(0, 4), {}, label_tokens - 1), InputError);
  const auto distance = [&](std::vector<Row> step, std::size_t calls, const char* devices) {
    const CausalLm model = load_causal_lm(folder_, {.dtype = DType::fp32});
    Pipeline pipeline(Runtime({std::get<1>(GetParam()) + devices, 1 << 20}), model.layers());
    for (std::size_t call = 0; call < calls; ++call) {
      const Batch batch =
          pack(std::span(step).subspan(call * 4 / calls, 4 / calls), {.pieces = 4}, label_tokens);
      pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
    }
    pipeline.synchronize();
    Distance all;
    for (const auto& [name, parameter] : model.named_parameters())
      all.add(parameter.gradient(), expected_tensor("grad." + name));
    return all.value();
  };
  for (const char* devices : {":0", ":0,0,0"}) {
    for (const std::size_t calls : {1, 2, 4})
      EXPECT_LT(distance(rows(0, 4), calls, devices), kFp32Tolerance / 10) << calls << devices;
  }
  for (int changed = 0; changed < 4; ++changed) {
    std::vector<Row> step = rows(0, 4);
    step[changed].input_ids = step[changed].labels = data_[4].input_ids.first(3);
    EXPECT_GT(distance(step, 4, ":0"), 100 * kFp32Tolerance) << changed;
  }
}

TEST(TiedHead, GivesTheSameBitsEveryTimeInAsync) {
  const fs::path folder = fixtures_dir() / "models/qwen3_yarn";
  const Dataset data = read_dataset(folder / "train.jsonl", {folder, INT32_MAX, 8}, {});
  const std::vector<Row> rows = {data[1], data[6], data[11]};
  const Batch batch = pack(rows, {.pieces = 3});
  const char* devices[] = {"cpu", "cpu:0,1", "cpu:0,1,2", "cpu:0,1,2,3"};
  std::vector<float> expected;
  for (int repeat = 0; repeat < 50; ++repeat) {
    const CausalLm model = load_causal_lm(folder, {.dtype = DType::bf16});
    AdamW optimizer(model.parameters(), {.lr = 1e-2});
    Pipeline pipeline(
        Runtime({devices[repeat % 4], 4 << 20}), model.layers(),
        {UpdateMode::async, {.plan = parse_plan("F 1-2, F 3-4, FB 5, B 3-4, B 1-2")}});
    for (int step = 0; step < 4; ++step) {
      pipeline.forward_backward(batch.inputs, batch.labels, model.loss());
      pipeline.step(optimizer, {.clip_norm = 1});
    }
    pipeline.synchronize();
    const std::vector<float> table = floats_of(model.parameters().front().read());
    if (repeat == 0) expected = table;
    ASSERT_EQ(table, expected) << repeat;
  }
}

INSTANTIATE_TEST_SUITE_P(, OneReference,
                         testing::Combine(testing::Values("qwen3_yarn"),
                                          testing::Values("cpu", "cuda")),
                         [](const auto& entry) { return std::get<1>(entry.param); });

}  // namespace
}  // namespace rondo::test
