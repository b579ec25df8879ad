#include <cmath>
#include <map>

#include "rondo/core/json.h"
#include "rondo/core/safetensors.h"
#include "rondo/optim/adamw.h"
#include "rondo/optim/schedule.h"
#include "rondo/tests/optim/model.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

std::filesystem::path reference(const char* name) {
  return shared_dir() / "reference/optim" / name;
}

Tensor load(const char* file, const std::string& name) {
  const auto reader = SafetensorsReader::open_file(reference(file));
  const StoredTensor* tensor = reader.find(name);
  if (tensor == nullptr) throw Error("the reference has no " + name);
  return reader.read(*tensor);
}

TEST(AdamW, MatchesPyTorch) {
  SKIP_WITHOUT(reference("cases.json"));
  const Json cases = read_json_object(reference("cases.json")).at("cases");
  int compared = 0;
  for (const Json& entry : cases) {
    const Json& options = entry.at("hyperparameters");
    const bool is_adamw = entry.at("optimizer") == "AdamW" ||
                          (entry.at("optimizer") == "Adam" && options.at("weight_decay") == 0);
    if (!is_adamw || options.at("amsgrad") == true) continue;
    for (const std::string name : entry.at("parameters")) {
      const std::string key = entry.at("name").get<std::string>() + "." + name;
      const Tensor initial = load("inputs.safetensors", name + ".initial");
      const Tensor gradients = load("inputs.safetensors", name + ".gradients");
      const Model model({initial.shape()}, DType::fp32);
      model.parameters[0].write(initial);
      AdamW optimizer(model.parameters,
                      {options.at("lr"), options.at("betas")[0], options.at("betas")[1],
                       options.at("eps"), options.at("weight_decay")});
      for (std::int64_t t = 0; t < gradients.size(0); ++t) {
        set_gradient(model.parameters[0],
                     floats_of(view(gradients, t * initial.numel(), initial.shape())));
        model.step(optimizer, options.at("maximize") == true ? -1 : 1);
      }
      const Floats actual = masters(model.parameters[0]);
      const Floats expected = floats_of(load("expected.safetensors", key));
      // No further from PyTorch than PyTorch is from exact arithmetic.
      const double tolerance = entry.at("fp64_max_abs");
      for (std::size_t i = 0; i < expected.size(); ++i) {
        ASSERT_NEAR(actual[i], expected[i], tolerance) << key << " at " << i;
      }
      ++compared;
    }
  }
  EXPECT_GE(compared, 12);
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

}  // namespace
}  // namespace rondo::test
