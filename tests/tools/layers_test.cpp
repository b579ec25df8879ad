// The nn layers, state dicts and ResNets, against PyTorch's values.

#include <cmath>
#include <cstring>

#include "rondo/core/device.h"
#include "rondo/core/eager.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/kernels/convolution.h"
#include "rondo/models/resnet.h"
#include "rondo/models/state_dict.h"
#include "rondo/optim/optimizers.h"
#include "rondo/runtime/pipeline.h"
#include "rondo/tests/support/bare_module.h"
#include "rondo/tests/support/devices.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;

constexpr double kBeforeUpdates = 1e-5;
constexpr double kGradients = 1e-4;
constexpr double kAfterUpdates = 2e-4;

#define EXPECT_WORDS(text, words) EXPECT_PRED_FORMAT2(testing::IsSubstring, words, text)

// Relative, in L2.
double distance(const Tensor& actual, const Tensor& expected) {
  if (actual.shape() != expected.shape()) return INFINITY;
  if (expected.dtype() == DType::int64)
    return actual.elements<std::int64_t>()[0] == expected.elements<std::int64_t>()[0] ? 0 : 1;
  const std::vector<float> found = floats_of(actual);
  const std::vector<float> wanted = floats_of(expected);
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < found.size(); ++i) {
    error += std::pow(double{found[i]} - wanted[i], 2);
    size += std::pow(wanted[i], 2);
  }
  return std::sqrt(error / size);
}

void expect_same_bits(const StateDict& a, const StateDict& b) {
  ASSERT_EQ(a.size(), b.size());
  for (const auto& [name, tensor] : a) {
    ASSERT_EQ(tensor.bytes(), b.at(name).bytes()) << name;
    EXPECT_EQ(std::memcmp(address_of(tensor), address_of(b.at(name)), tensor.bytes()), 0) << name;
  }
}

struct CrossAttention : nn::MultiheadAttention {
  CrossAttention() : MultiheadAttention(8, 2, {.is_causal = true}) {}
  Value forward(const Value& input) const override {
    const Tensor& x = input.tensor();
    return attend(slice(x, 1, 2), x, x * 2, arange(x.size(1)) == 1);
  }
};

nn::Sequential convnet() {
  return nn::Sequential(
      nn::Conv2d(2, 6, {3, 2},
                 {.stride = {1, 2}, .padding = {2, 1}, .dilation = {2, 1}, .groups = 2}),
      nn::GroupNorm(2, 6), nn::SiLU(),
      nn::AvgPool2d(3, {.stride = 1, .padding = 1, .count_include_pad = false}),
      nn::BatchNorm2d(6, {.eps = 1e-3, .momentum = 0.3}), nn::LeakyReLU(0.2), nn::MaxPool2d(2),
      nn::Sequential(nn::Conv2d(6, 4, 1), nn::ReLU(), nn::AdaptiveAvgPool2d({3, 2})),
      nn::Permute({0, 3, 1, 2}), nn::Flatten(), nn::Linear(24, 8), nn::Tanh(),
      nn::Linear(8, 5, {.bias = false}));
}

nn::Sequential transformer() {
  return nn::Sequential(nn::Embedding(7, 8, {.padding_idx = -2}), nn::LayerNorm(8),
                        nn::MultiheadAttention(8, 2, {.is_causal = true}), nn::RMSNorm(8),
                        nn::MultiheadAttention(8, 4, {.bias = false}), nn::GELU(),
                        nn::LayerNorm({6, 8}, {.bias = false}), CrossAttention(), nn::Sigmoid(),
                        nn::Softmax(1), nn::Flatten(), nn::Linear(32, 5));
}

// A network, a batch, and what PyTorch makes of them.
struct Reference {
  explicit Reference(const std::string& model)
      : name(model),
        is_shared(name == "basic" || name == "bottleneck"),
        folder(is_shared ? shared_dir() / "reference/resnet" / name
                         : fixtures_dir() / "layers" / name) {}

  void read() {
    expected = load_safetensors(folder / "expected.safetensors");
    const StateDict batch =
        load_safetensors((is_shared ? folder.parent_path() : folder) / "batch.safetensors");
    const Eager eager;
    input = batch.at("input");
    if (input.rank() == 4) input = permute(input, {0, 2, 3, 1});
    labels = to_dtype(batch.at("labels"), DType::int32);
  }

  nn::Sequential load(DType dtype = DType::fp32) const {
    if (name != "convnet" && name != "transformer") return load_resnet(folder, {.dtype = dtype});
    nn::Sequential net = name == "convnet" ? convnet() : transformer();
    initialize(net.children(), dtype, 0);
    load_state_dict(net, folder);
    return net;
  }

  void expect_one_pass(const Module& net,
                       const std::function<Tensor(const Parameter&)>& gradient_of) const {
    for (const auto& [key, parameter] : net.named_parameters())
      EXPECT_LT(distance(gradient_of(parameter), expected.at("grad." + key)), kGradients) << key;
  }

  void expect_buffers(const Module& net) const {
    for (const auto& [key, buffer] : net.named_buffers())
      EXPECT_LT(distance(buffer.read(), expected.at("after_step." + key)), kBeforeUpdates) << key;
    EXPECT_EQ(state_dict(net).size() + 2, expected.size());
  }

  std::string name;
  bool is_shared;
  fs::path folder;
  StateDict expected;
  Tensor input, labels;
};

// The model's name, and the kind of device.
class Networks : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    SKIP_WITHOUT(reference_.folder);
    if (kind_ == "cuda" && find_cuda_devices().count == 0) GTEST_SKIP() << "no CUDA device";
    if (kind_ == "cuda" && !cudnn_problem().empty()) GTEST_SKIP() << cudnn_problem();
    reference_.read();
  }

  Runtime runtime(int devices = 1, int threads = 2) const {
    std::string list = kind_ + ":0";
    if (kind_ == "cuda") devices = std::min(devices, find_cuda_devices().count);
    for (int i = 1; i < devices; ++i) list += ',' + std::to_string(i);
    return Runtime({.devices = list, .device_memory = 64 << 20, .threads = threads});
  }

  void expect_run(const std::string& name, const Json& run, DType dtype, double tolerance) const {
    SCOPED_TRACE(name);
    const nn::Sequential net = reference_.load(dtype);
    const Json& given = run["hyperparameters"];
    SGD sgd(net.parameters(), {.lr = given["lr"],
                               .momentum = given.value("momentum", 0.0),
                               .weight_decay = given["weight_decay"]});
    Adam adam(net.parameters(), {.lr = given["lr"]});
    Pipeline pipeline(runtime(), net.layers(), {.run = {.micro_batches = 1}});
    for (const double loss : run["loss"]) {
      EXPECT_NEAR(pipeline.forward_backward(reference_.input, reference_.labels, loss_).get(), loss,
                  tolerance);
      name == "sgd" ? pipeline.step(sgd) : pipeline.step(adam);
    }
    if (dtype != DType::fp32) return;
    EXPECT_NEAR(pipeline.evaluate(reference_.input, reference_.labels, loss_).get(),
                run["final_eval_loss"], tolerance);
  }

  Reference reference_{std::get<0>(GetParam())};
  std::string kind_ = std::get<1>(GetParam());
  std::shared_ptr<Loss> loss_ = std::make_shared<nn::CrossEntropyLoss>();
};

TEST_P(Networks, MatchPyTorchInOnePass) {
  const nn::Sequential net = reference_.load();
  Pipeline pipeline(runtime(), net.layers());
  EXPECT_LT(distance(pipeline.forward(reference_.input, {.micro_batches = 2}).merged().tensor(),
                     reference_.expected.at("eval_logits")),
            kBeforeUpdates);
  const LossAndOutputs result = pipeline.forward_backward_with_outputs(
      reference_.input, reference_.labels, loss_, {.micro_batches = 1});
  EXPECT_LT(distance(result.outputs.merged().tensor(), reference_.expected.at("train_logits")),
            kBeforeUpdates);
  reference_.expect_one_pass(net, [](const Parameter& parameter) { return parameter.gradient(); });
  reference_.expect_buffers(net);
}

TEST_P(Networks, FollowPyTorchsRuns) {
  const Json runs = read_json_object(reference_.folder / "expected.json")["runs"];
  for (const auto& [name, run] : runs.items()) expect_run(name, run, DType::fp32, kAfterUpdates);
  if (!runs["sgd"].contains("drift")) return;
  const double drift = runs["sgd"]["drift"]["bf16_autocast_loss_max_abs"];
  expect_run("sgd", runs["sgd"], DType::bf16, 3 * drift);
}

// One device keeps all activations, and three recompute every layer.
TEST_P(Networks, GiveTheSameBitsOnAnyNumberOfDevices) {
  const auto trained = [&](int devices, int threads) {
    const nn::Sequential net = reference_.load();
    const int count = static_cast<int>(net.layers().size());
    Plan plan{.fused = LayerRange{devices == 1 ? 0 : count, count + 1}};
    for (int layer = 0; layer < plan.fused->begin; ++layer) {
      plan.forward.push_back({layer, layer + 1});
      plan.backward.insert(plan.backward.begin(), {layer, layer + 1});
    }
    SGD optimizer(net.parameters(), {.lr = 0.01});
    Pipeline pipeline(runtime(devices, threads), net.layers(),
                      {.run = {.micro_batches = 2, .plan = plan}});
    for (int step = 0; step < 2; ++step) {
      pipeline.forward_backward(reference_.input, reference_.labels, loss_);
      pipeline.step(optimizer);
    }
    pipeline.synchronize();
    return state_dict(net);
  };
  const StateDict state = trained(1, 1);
  expect_same_bits(state, trained(3, 3));
  for (const auto& [name, tensor] : state) {
    if (tensor.dtype() == DType::int64) {
      EXPECT_EQ(tensor.elements<std::int64_t>()[0] -
                    load_safetensors(reference_.folder).at(name).elements<std::int64_t>()[0],
                4);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(
    , Networks,
    testing::Combine(testing::Values("basic", "bottleneck", "small_resnet", "bottleneck_resnet",
                                     "convnet", "transformer"),
                     testing::Values("cpu", "cuda")),
    [](const auto& each) { return std::get<0>(each.param) + '_' + std::get<1>(each.param); });

TEST(Layers, WorkWithNoPipeline) {
  for (const char* name : {"small_resnet", "convnet", "transformer"}) {
    SCOPED_TRACE(name);
    Reference reference(name);
    reference.read();
    const nn::Sequential net = reference.load();
    {
      Eager eager(net.children());
      net.eval();
      EXPECT_LT(distance(net(reference.input), reference.expected.at("eval_logits")),
                kBeforeUpdates);
      net.train();
      eager.backward(cross_entropy(net(reference.input), reference.labels));
      reference.expect_one_pass(net, [&](const Parameter& one) { return eager.gradient(one); });
    }
    reference.expect_buffers(net);
  }
}

TEST(Layers, EvalHoldsInCallsThatTrainFromThenOn) {
  const nn::Sequential net(nn::BatchNorm2d(1, {.eps = 0}), nn::Dropout(1), nn::Identity());
  initialize(net.children(), DType::fp32, 0);
  Pipeline pipeline(Runtime({.devices = "cpu:0,1"}), net.layers(),
                    {.run = {.micro_batches = 1, .training = true}});
  const Tensor x = Tensor::from(std::vector<float>{10, 30}, {2, 1});
  const auto output = [&] { return floats_of(pipeline.forward(x).merged().tensor()); };
  net.eval();
  EXPECT_EQ(output(), (std::vector<float>{10, 30}));
  net.train();
  EXPECT_EQ(output(), (std::vector<float>{0, 0}));
  for (int call = 0; call < 20; ++call) pipeline.forward(x);
  net.eval();
  output();
  EXPECT_EQ(state_dict(net).at("0.num_batches_tracked").elements<std::int64_t>()[0], 21);
}

// Eight micro-batches of ten rows have one or two each, and here some have no label that counts.
TEST(Layers, CrossEntropyLossIsTheWholeBatchsMeanHoweverItIsSplit) {
  const nn::Sequential net(nn::Linear(3, 4));
  initialize(net.children(), DType::fp32, 0);
  const Parameter weight = net.parameters()[0];
  std::vector<float> values(40);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::abs(std::sin(1.0F * i));
  const Tensor x = Tensor::from(std::vector(values.begin(), values.begin() + 30), {10, 3});
  const auto loss = std::make_shared<nn::CrossEntropyLoss>(
      nn::CrossEntropyLossOptions{.ignore_index = 9, .label_smoothing = 0.1});
  for (const Tensor& labels : {Tensor::from<std::int32_t>({9, 9, 0, 1, 9, 2, 3, 9, 3, 1}),
                               Tensor::from(values, {10, 4})}) {
    float expected = 0;
    Tensor gradient;
    {
      Eager eager(net.children());
      const Tensor mean =
          cross_entropy(net(x), labels, {.ignore_index = 9, .label_smoothing = 0.1});
      expected = floats_of(mean)[0];
      EXPECT_FLOAT_EQ(floats_of(loss->forward(net(x), labels))[0], expected);
      eager.backward(mean);
      gradient = eager.gradient(weight);
    }
    const Runtime runtime({.devices = "cpu:0,1"});
    Pipeline pipeline(runtime, net.layers());
    for (const int pieces : {1, 3, 8}) {
      const RunOptions split{.micro_batches = pieces};
      EXPECT_NEAR(pipeline.evaluate(x, labels, loss, split).get(), expected, kBeforeUpdates);
      EXPECT_NEAR(pipeline.forward_backward(x, labels, loss, split).get(), expected,
                  kBeforeUpdates);
      EXPECT_LT(distance(weight.gradient(), gradient), kBeforeUpdates) << pieces;
      pipeline.discard_gradients();
    }
    if (labels.rank() == 1) continue;
    Pipeline teacher(runtime, {std::make_shared<nn::Identity>()});
    EXPECT_NEAR(pipeline.evaluate(x, teacher.forward(labels, {.micro_batches = 2}), loss).get(),
                expected, kBeforeUpdates);
  }
}

// One device keeps each mask and each batch's statistics, and three make them again.
TEST(Layers, DropTheSameAndCountOnceWhenRecomputed) {
  const auto trained = [](const std::string& devices, const Plan& plan) {
    nn::Sequential net(nn::MultiheadAttention(4, 2, {.dropout = 0.3, .is_causal = true}),
                       nn::Sequential(nn::Dropout(0.3), nn::BatchNorm2d(4), nn::Dropout(0.3)));
    net.append("head", nn::Sequential(nn::Flatten(), nn::Linear(12, 2)));
    initialize(net.children(), DType::fp32, 0);
    std::vector<float> values(48);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(1.0F * i);
    SGD optimizer(net.parameters(), {.lr = 0.1});
    Pipeline pipeline(Runtime({.devices = devices}), net.layers(),
                      {.run = {.micro_batches = 2, .plan = plan}});
    pipeline.forward_backward(Tensor::from(values, {4, 3, 4}),
                              Tensor::from<std::int32_t>({0, 1, 1, 0}),
                              std::make_shared<nn::CrossEntropyLoss>());
    pipeline.step(optimizer);
    pipeline.synchronize();
    return state_dict(net);
  };
  const StateDict state = trained(
      "cpu:0,1,2", {.forward = {{0, 2}}, .fused = LayerRange{2, 4}, .backward = {{1, 2}, {0, 1}}});
  expect_same_bits(state, trained("cpu:0", {.fused = LayerRange{0, 4}}));
  EXPECT_EQ(state.at("1.1.num_batches_tracked").elements<std::int64_t>()[0], 2);
  EXPECT_NE(floats_of(state.at("0.out_proj.bias")), std::vector<float>(4));
  EXPECT_TRUE(state.contains("head.1.weight"));
}

TEST(Layers, AttentionTakesNoTokensButNoMaskThatWouldGrowItsScores) {
  const auto layer = std::make_shared<nn::MultiheadAttention>(
      4, 2, nn::MultiheadAttentionOptions{.is_causal = true});
  initialize({layer}, DType::fp32, 0);
  const Eager eager({layer});
  for (const Shape& shape : {Shape{0, 3, 4}, {2, 0, 4}})
    EXPECT_EQ((*layer)(zeros(shape, DType::fp32)).shape(), shape);
  const Tensor x = zeros({1, 3, 4}, DType::fp32);
  EXPECT_WORDS(error_of([&] {
                 layer->attend(x, x, x, zeros({2, 1, 1, 3}, DType::uint8));
               }),
               "MultiheadAttention: the mask has the shape [2, 1, 1, 3], which does not broadcast "
               "to [1, 2, 3, 3]");
}

// The bounds and deviations are those in the documentation of torch.nn and torchvision.
TEST(Layers, StartWithPyTorchsWeights) {
  const nn::Sequential net(nn::Linear(100, 4000), nn::Conv2d(50, 400, 2, {.groups = 2}),
                           nn::Embedding(100, 100, {.padding_idx = 3}),
                           nn::MultiheadAttention(96, 2), nn::BatchNorm2d(4),
                           ResNet({.layers = {1}, .width = 32, .num_classes = 2}));
  initialize(net.children(), DType::fp32, 1);
  const StateDict state = state_dict(net);
  const auto expect = [&](const std::string& name, double deviation, bool is_uniform) {
    double sum = 0;
    double squares = 0;
    double largest = 0;
    for (const double value : state.at(name).elements<float>()) {
      sum += value;
      squares += value * value;
      largest = std::max(largest, std::abs(value));
    }
    const auto count = static_cast<double>(state.at(name).numel());
    EXPECT_NEAR(sum / count, 0, 4 * deviation / std::sqrt(count)) << name;
    EXPECT_NEAR(std::sqrt(squares / count), deviation, 0.03 * deviation) << name;
    EXPECT_EQ(largest <= deviation * std::sqrt(3.0001), is_uniform) << name;
  };
  for (const char* name : {"0.weight", "0.bias", "1.weight"})
    expect(name, 0.1 / std::sqrt(3), true);
  expect("2.weight", 1, false);
  expect("3.in_proj_weight", std::sqrt(2.0 / (96 + 3 * 96)), true);
  for (const char* name : {"3.in_proj_bias", "3.out_proj.bias", "4.bias", "4.running_mean"})
    expect(name, 0, true);
  expect("5.layer1.0.conv1.weight", std::sqrt(2.0 / (32 * 9)), false);
  EXPECT_EQ(floats_of(view(state.at("2.weight"), 300, {100})), std::vector<float>(100));
  for (const char* name : {"4.weight", "4.running_var"})
    EXPECT_EQ(floats_of(state.at(name)), std::vector<float>(4, 1));
}

TEST(Layers, RefuseImpossibleSizes) {
  EXPECT_WORDS(error_of([] { return nn::Linear(0, 4); }), "Linear: sizes go from 1");
  EXPECT_WORDS(error_of([] { return nn::Conv2d(4, 6, 3, {.groups = 4}); }), "do not make 4 groups");
  EXPECT_WORDS(error_of([] { return nn::GroupNorm(3, 4); }), "do not make 3 groups");
  EXPECT_WORDS(error_of([] { return nn::MultiheadAttention(8, 3); }), "does not make 3 heads");
  EXPECT_WORDS(error_of([] { return nn::Embedding(4, 2, {.padding_idx = 4}); }), "4 rows");
  EXPECT_WORDS(error_of([] { return nn::Dropout(1.5); }), "from 0 to 1");
  EXPECT_WORDS(error_of([] { return ResNet({.layers = {2, 0}}); }), "not [2, 0]");
}

TEST(StateDict, ListsEveryMisfitAndChangesNothing) {
  const nn::Sequential net(nn::Conv2d(2, 3, {4, 5}), nn::BatchNorm2d(3));
  EXPECT_WORDS(error_of([&] { load_state_dict(net, StateDict()); }), "Call initialize first");
  initialize(net.children(), DType::bf16, 0);
  const StateDict first = state_dict(net);
  EXPECT_EQ(first.at("0.weight").shape(), (Shape{3, 2, 4, 5}));

  StateDict other = first;
  other.erase("1.running_var");
  other.erase("1.num_batches_tracked");
  other["1.running_mean"] = other["0.bias"] = other["extra"] =
      Tensor::from(std::vector<float>{1, 2, 3}).to(DType::fp16);
  other["0.weight"] = Tensor::zeros({3, 4, 5, 2}, DType::fp32);
  other["1.bias"] = Tensor::zeros({3}, DType::int32);
  const TempDir folder;
  save_safetensors(other, folder / "other.safetensors");
  EXPECT_WORDS(error_of([&] { load_state_dict(net, folder / "other.safetensors"); }),
               "other.safetensors: the tensors do not fit the model. Missing: 1.running_var. "
               "Unexpected: extra. Wrong: 0.weight has the shape [3, 4, 5, 2] where the model's is "
               "[3, 2, 4, 5], 1.bias is int32 where the model takes fp32, bf16 or fp16.");
  EXPECT_WORDS(error_of([&] { load_state_dict(net, other, {.strict = false}); }),
               "Wrong: 0.weight");
  expect_same_bits(first, state_dict(net));

  other.erase("0.weight");
  other.erase("1.bias");
  EXPECT_WORDS(error_of([&] { load_state_dict(net, other); }), "Missing: 0.weight");
  const IncompatibleKeys keys = load_state_dict(net, other, {.strict = false});
  EXPECT_EQ(keys.missing_keys, (std::vector<std::string>{"0.weight", "1.bias", "1.running_var"}));
  EXPECT_EQ(keys.unexpected_keys, std::vector<std::string>{"extra"});
  for (const char* name : {"0.bias", "1.running_mean"})
    EXPECT_EQ(floats_of(state_dict(net).at(name)), (std::vector<float>{1, 2, 3}));
}

TEST(StateDict, HasEachNameOfASharedWeightAndNeedsOne) {
  const auto module = std::make_shared<BareModule>();
  module->share_parameter("tied",
                          module->add_module("fc", nn::Linear(1, 1, {.bias = false})).weight);
  initialize({module}, DType::fp32, 0);
  load_state_dict(*module, StateDict{{"tied", Tensor::from(std::vector<float>{7}, {1, 1})}});
  for (const char* name : {"tied", "fc.weight"})
    EXPECT_EQ(floats_of(state_dict(*module).at(name)), std::vector<float>{7});
}

// The counts are in torchvision's documentation.
TEST(ResNet, HasTorchvisionsSizes) {
  const std::pair<const char*, std::int64_t> sizes[] = {{"resnet18", 11'689'512},
                                                        {"resnet34", 21'797'672},
                                                        {"resnet50", 25'557'032},
                                                        {"resnet101", 44'549'160},
                                                        {"resnet152", 60'192'808}};
  for (const auto& [name, expected] : sizes) {
    std::int64_t count = 0;
    for (const Parameter& parameter : ResNet(resnet_config(name).value()).parameters())
      count += numel(parameter.shape());
    EXPECT_EQ(count, expected) << name;
  }
  const ResNet small(resnet_config("resnet-cifar").value());
  EXPECT_EQ(small.layers().size(), 1 + 3 + 4 + 6 + 3 + 1);
  EXPECT_EQ(small.parameters().front().shape(), (Shape{32, 3, 3, 3}));
  EXPECT_EQ(small.parameters().back().shape(), Shape{100});
}

TEST(ResNet, SavesWhatItLoadedAndCanTakeANewHead) {
  const fs::path original = fixtures_dir() / "layers/small_resnet";
  const TempDir folder;
  const ResNet model = load_resnet(original, {.dtype = DType::bf16});
  model.save(folder / "new");
  write_file(folder / "new/model.safetensors.index.json", "left by an older model");
  model.save(folder / "new");
  StateDict stored = load_safetensors(original);
  expect_same_bits(stored, load_safetensors(folder / "new"));

  StateDict changed = state_dict(
      load_resnet(folder / "new/model.safetensors", {.dtype = DType::fp32, .num_classes = 9}));
  EXPECT_EQ(changed.at("fc.weight").shape(), (Shape{9, 8}));
  EXPECT_NE(floats_of(changed.at("fc.bias")), std::vector<float>(9));
  for (const char* name : {"fc.weight", "fc.bias"}) changed[name] = stored[name];
  expect_same_bits(stored, changed);
}

TEST(ResNet, WarnsWhenANameHidesAFolderOfWeights) {
  const TempDir folder;
  fs::create_directory_symlink(fixtures_dir() / "layers/small_resnet", folder / "resnet18");
  const fs::path before = fs::current_path();
  fs::current_path(folder.path());
  std::string warnings;
  const ResNetOptions options{.dtype = DType::fp32,
                              .log = {.warning = [&](std::string_view text) { warnings += text; }}};
  EXPECT_EQ(load_resnet("./resnet18", options).config().in_channels, 1);
  EXPECT_EQ(warnings, "");
  EXPECT_EQ(load_resnet("resnet18", options).config().in_channels, 3);
  EXPECT_WORDS(warnings, "give ./resnet18");
  fs::current_path(before);
}

TEST(ResNet, RefusesWhatIsNotOne) {
  const auto refusal = [](const std::string& source, const ResNetOptions& options = {}) {
    return error_of([&] { load_resnet(source, options); });
  };
  const fs::path original = fixtures_dir() / "layers/small_resnet";
  EXPECT_WORDS(refusal("resnet19"), "Use resnet18, resnet34");
  EXPECT_WORDS(refusal(fixtures_dir() / "layers/convnet"), "convnet: there is no conv1.weight");
  EXPECT_WORDS(refusal(original, {.in_channels = 3}), "takes 1 channels, not 3");

  const TempDir folder;
  StateDict state = load_safetensors(original);
  state["layer1.0.se.weight"] = state.at("fc.bias");
  save_safetensors(state, folder / "model.safetensors");
  EXPECT_WORDS(refusal(folder.path()), "Unexpected: layer1.0.se.weight.");
  write_file(folder / "config.json", R"({"architecture": "resnetblur18"})");
  EXPECT_WORDS(refusal(folder.path()), "config.json: the architecture is resnetblur18");
}

}  // namespace
}  // namespace rondo::test
