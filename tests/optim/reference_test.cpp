#include <cmath>
#include <map>
#include <set>

#include "rondo/core/json.h"
#include "rondo/core/safetensors.h"
#include "rondo/optim/engine.h"
#include "rondo/optim/loss_scale.h"
#include "rondo/optim/schedule.h"
#include "rondo/tests/optim/model.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

std::filesystem::path reference(const char* name) {
  return shared_dir() / "reference/optim" / name;
}

Tensor load(const SafetensorsReader& file, const std::string& name) {
  const StoredTensor* tensor = file.find(name);
  if (tensor == nullptr) throw Error("the reference has no " + name);
  return file.read(*tensor).to(DType::fp32);
}

/// From PyTorch's names. What a case leaves out keeps Rondo's default.
AnyOptions options_of(const Json& entry) {
  const std::vector<AnyOptions> all = all_optimizers();
  const std::string kind = entry.at("optimizer");
  const auto found = std::find_if(all.begin(), all.end(),
                                  [&](const AnyOptions& each) { return name_of(each) == kind; });
  if (found == all.end()) throw Error("there is no " + kind);
  const std::map<std::string, std::array<const char*, 2>> pairs = {
      {"betas", {"beta1", "beta2"}},
      {"eps", {"eps1", "eps2"}},
      {"etas", {"eta_minus", "eta_plus"}},
      {"step_sizes", {"step_size_min", "step_size_max"}}};
  AnyOptions options = *found;
  for (const auto& [name, value] : entry.at("hyperparameters").items()) {
    if (value.is_array()) {
      for (const int i : {0, 1}) {
        if (!value[i].is_null()) set_option(options, pairs.at(name)[i], value[i].dump());
      }
    } else if (name != "decoupled_weight_decay" || kind != "AdamW") {
      set_option(options, name, value.dump());
    }
  }
  return options;
}

/// Runs one of the cases in `folder`. `entry` may also have what its file says of all of them.
void compare(const std::filesystem::path& folder, const Json& entry, DType dtype,
             double tolerance) {
  const auto inputs = SafetensorsReader::open_file(folder / "inputs.safetensors");
  const auto results = SafetensorsReader::open_file(folder / "expected.safetensors");
  const std::string prefix = entry.at("name").get<std::string>() + ".";
  const std::vector<std::string> names = entry.at("parameters");
  const auto second_group = entry.value("second_group", std::vector<std::string>());
  std::vector<Shape> shapes;
  shapes.reserve(names.size());
  for (const std::string& name : names) shapes.push_back(load(inputs, name + ".initial").shape());
  const Model model(shapes, dtype);

  std::vector<AnyGroup> groups(2, {{}, options_of(entry)});
  const double lr = *find_number(groups[0].options, "lr");
  *find_number(groups[1].options, "lr") /= 2;
  if (double* decay = find_number(groups[1].options, "weight_decay")) *decay = 0;
  std::map<std::string, Parameter> parameters;
  for (std::size_t i = 0; i < names.size(); ++i) {
    parameters[names[i]] = model.parameters[i];
    model.parameters[i].write(load(inputs, names[i] + ".initial"));
    groups[std::count(second_group.begin(), second_group.end(), names[i])].parameters.push_back(
        model.parameters[i]);
  }
  AnyOptimizer optimizer(groups, lr);

  const std::int64_t steps = load(inputs, names[0] + ".gradients").size(0);
  const auto lr_factors = entry.value("lr_factors", std::vector<double>(steps, 1));
  for (std::int64_t t = 0; t < steps; ++t) {
    for (const auto& [name, parameter] : parameters) {
      const Tensor gradients = load(inputs, name + ".gradients");
      set_gradient(parameter,
                   floats_of(view(gradients, t * numel(parameter.shape()), parameter.shape())));
    }
    optimizer.set_lr(lr * lr_factors[t]);
    model.step(optimizer);
  }

  for (const auto& [name, parameter] : parameters) {
    const Floats actual = masters(parameter);
    const Floats expected = floats_of(load(results, prefix + name));
    for (std::size_t i = 0; i < expected.size(); ++i)
      ASSERT_NEAR(actual[i], expected[i], tolerance) << prefix << name << " at " << i;
  }
  for (const std::string& key : entry.value("state", std::vector<std::string>())) {
    const std::size_t dot = key.find('.');
    const Tensor actual =
        optimizer.engine().read_state(parameters.at(key.substr(0, dot)), key.substr(dot + 1));
    const Tensor expected = load(results, prefix + key);
    ASSERT_EQ(actual.shape(), expected.shape()) << prefix << key;
    // Two roundings a step, at the size of the largest element.
    float largest = 0;
    for (const float value : floats_of(expected)) largest = std::max(largest, std::abs(value));
    for (std::int64_t i = 0; i < expected.numel(); ++i) {
      ASSERT_NEAR(actual.elements<float>()[i], expected.elements<float>()[i],
                  static_cast<double>(steps) * 0x1p-23 * largest)
          << prefix << key << " at " << i;
    }
  }
}

TEST(Optimizers, MatchPyTorchOnTheSharedReference) {
  SKIP_WITHOUT(reference("cases.json"));
  const Json cases = read_json_object(reference("cases.json")).at("cases");
  int compared = 0;
  for (const Json& entry : cases) {
    if (entry.at("optimizer") == "Muon") continue;  // see tests/tools/muon_test.cpp
    // No further from PyTorch than PyTorch is from exact arithmetic.
    compare(reference(""), entry, DType::fp32, entry.at("fp64_max_abs"));
    ++compared;
  }
  EXPECT_GE(compared, 36);
}

TEST(Optimizers, MatchPyTorchsWeightsAndStateInEachDtypeWithGroupsAndASchedule) {
  const std::filesystem::path folder = fixtures_dir() / "optim";
  const Json file = read_json_object(folder / "cases.json");
  std::set<std::string> kinds;
  for (Json entry : file.at("cases")) {
    for (const char* key : {"parameters", "second_group", "lr_factors"}) entry[key] = file.at(key);
    // Two results, each as near to exact arithmetic as PyTorch's, may lie on either side of it.
    // That shows here, where some steps are as large as the weights.
    const double tolerance = 2 * entry.at("fp64_max_abs").get<double>();
    for (const DType dtype : {DType::fp32, DType::bf16, DType::fp16})
      compare(folder, entry, dtype, tolerance);
    kinds.insert(entry.at("optimizer").get<std::string>());
  }
  EXPECT_EQ(kinds.size(), all_optimizers().size());
}

TEST(LrSchedule, MatchesTransformers) {
  SKIP_WITHOUT(reference("schedules.json"));
  const std::map<std::string, Decay> decays = {{"constant_with_warmup", Decay::constant},
                                               {"linear", Decay::linear},
                                               {"cosine", Decay::cosine}};
  const Json cases = read_json_object(reference("schedules.json")).at("cases");
  int compared = 0;
  for (const Json& entry : cases) {
    const auto decay = decays.find(entry.at("name"));
    if (decay == decays.end()) continue;
    const LrSchedule schedule{entry.at("base_lr"), decay->second, entry.at("warmup_steps"),
                              entry.at("total_steps")};
    std::int64_t step = 0;
    for (const double lr : entry.at("lr")) EXPECT_DOUBLE_EQ(schedule.at(step++), lr) << entry;
    ++compared;
  }
  EXPECT_GE(compared, 6);
}

TEST(LrSchedule, WarmsUpFromZeroAndDecaysToZeroForGood) {
  const auto rates = [](Decay decay) {
    const LrSchedule schedule{.lr = 6, .decay = decay, .warmup_steps = 2, .total_steps = 5};
    std::vector<float> all;
    for (const int step : {0, 1, 2, 3, 4, 5, 8}) all.push_back(schedule.at(step));
    return all;
  };
  EXPECT_EQ(rates(Decay::constant), Floats({0, 3, 6, 6, 6, 6, 6}));
  EXPECT_EQ(rates(Decay::linear), Floats({0, 3, 6, 4, 2, 0, 0}));
  EXPECT_EQ(rates(Decay::cosine), Floats({0, 3, 6, 4.5, 1.5, 0, 0}));
}

TEST(LrSchedule, MayEndDuringItsWarmUpButRefusesNonsense) {
  EXPECT_EQ((LrSchedule{8, Decay::cosine, 4, 2}.at(1)), 2);
  EXPECT_EQ((LrSchedule{8, Decay::cosine, 4, 4}.at(4)), 0);
  EXPECT_THROW((LrSchedule{.lr = 1}.at(-1)), InputError);
  EXPECT_THROW((LrSchedule{.lr = 1, .warmup_steps = -1}.at(0)), InputError);
  EXPECT_THROW((LrSchedule{.lr = 1, .decay = Decay::linear}.at(0)), InputError);
}

/// The scale after each step, of which those marked X overflow.
Floats scales_after(std::string_view steps, const LossScalerOptions& options, bool lags = false) {
  const LossScaler scaler(options);
  Floats scales;
  for (const char step : steps) {
    const float used = next_scale(scaler).get();
    announce_step(scaler, lags)(used, step == 'X');
    scales.push_back(static_cast<float>(scaler.scale()));
  }
  return scales;
}

// From get_scale() after each update() of torch.amp.GradScaler 2.10.
TEST(LossScaler, MatchesPyTorch) {
  EXPECT_EQ(scales_after("..X...XX......X", {.growth_interval = 3}),
            Floats({65536, 65536, 32768, 32768, 32768, 65536, 32768, 16384, 16384, 16384, 32768,
                    32768, 32768, 65536, 32768}));
  EXPECT_EQ(
      scales_after("..X....XX..", {1000.1, 1.7, 0.3, 2}),
      Floats({0x1.f40cccp9, 0x1.a90aep10, 0x1.fe0d0cp8, 0x1.fe0d0cp8, 0x1.b18b18p9, 0x1.b18b18p9,
              0x1.708308p10, 0x1.ba36d6p8, 0x1.09541ap7, 0x1.09541ap7, 0x1.c30ef8p7}));
  EXPECT_EQ(scales_after("...X.", {.init_scale = 0x1p126, .growth_interval = 1}),
            Floats({0x1p127, 0x1p127, 0x1p127, 0x1p126, 0x1p127}));
  EXPECT_EQ(scales_after(".X.", {.growth_interval = 1, .enabled = false}), Floats({1, 1, 1}));
  const Floats by_default = scales_after(std::string(2000, '.'), {});
  EXPECT_EQ(by_default[1998], 65536);
  EXPECT_EQ(by_default[1999], 131072);
}

TEST(LossScaler, NeverReachesZero) {
  EXPECT_EQ(scales_after(std::string(200, 'X'), {}).back(), 0x1p-126F);
}

TEST(LossScaler, LowersOnceForEachScaleThatOverflowsWhenItLags) {
  EXPECT_EQ(scales_after("XXXX.", {.init_scale = 64}, true), Floats({32, 32, 16, 16, 16}));
  // The third step was made with 64, before the scale grew.
  EXPECT_EQ(scales_after("..X", {.init_scale = 64, .growth_interval = 2}, true),
            Floats({64, 128, 32}));
}

TEST(LossScaler, CountsVerdictsInTheOrderAnnouncedAndPassesOverFailures) {
  const auto is_known = [](const std::shared_future<float>& scale) {
    return scale.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  };
  const LossScaler scaler({.init_scale = 8, .growth_interval = 2});
  const StepVerdict first = announce_step(scaler, true);
  EXPECT_TRUE(is_known(next_scale(scaler)));
  const StepVerdict failed = announce_step(scaler, true);
  const auto after_first = next_scale(scaler);
  StepVerdict dropped = announce_step(scaler, false);
  const StepVerdict last = announce_step(scaler, false);
  const auto after_last = next_scale(scaler);

  last(8, false);
  failed(8, std::nullopt);
  EXPECT_FALSE(is_known(after_first));
  first(8, false);
  EXPECT_EQ(after_first.get(), 8);
  EXPECT_FALSE(is_known(after_last));
  dropped = nullptr;
  ASSERT_TRUE(is_known(after_last));
  EXPECT_EQ(after_last.get(), 16);
  EXPECT_EQ(LossScaler(scaler).scale(), 16);
  EXPECT_FALSE(scaler == LossScaler());
}

TEST(LossScaler, RefusesBadOptionsByName) {
  const std::vector<std::pair<LossScalerOptions, std::string>> cases = {
      {{.init_scale = 0}, "init_scale"},          {{.init_scale = 1e39}, "init_scale"},
      {{.init_scale = NAN}, "init_scale"},        {{.growth_factor = 1}, "growth_factor"},
      {{.backoff_factor = 1}, "backoff_factor"},  {{.backoff_factor = 0}, "backoff_factor"},
      {{.growth_interval = 0}, "growth_interval"}};
  for (const auto& bad : cases)
    EXPECT_PRED_FORMAT2(testing::IsSubstring, bad.second, error_of([&] { LossScaler{bad.first}; }));
}

}  // namespace
}  // namespace rondo::test
