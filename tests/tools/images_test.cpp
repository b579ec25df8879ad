// Image files, data sets of them, and `rondo train` and `rondo eval` on ResNets.

#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "rondo/core/file.h"
#include "rondo/kernels/convolution.h"
#include "rondo/models/state_dict.h"
#include "rondo/tests/support/model_copy.h"
#include "rondo/tests/tools/command.h"
#include "rondo/tools/images/batches.h"
#include "rondo/tools/images/codecs.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using namespace images;
using namespace std::string_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

#define SKIP_WITHOUT_CODECS() \
  if (!RONDO_IMAGES) GTEST_SKIP() << "RONDO_IMAGES is off"

fs::path fixture(const std::string& name) { return fixtures_dir() / "images" / name; }

void put(const fs::path& file, const std::string& contents) {
  fs::create_directories(file.parent_path());
  write_file(file, contents);
}

Size size_of(const Tensor& pixels) {
  return {static_cast<int>(pixels.size(0)), static_cast<int>(pixels.size(1))};
}

void expect_pixels(const Image& image, const Tensor& expected) {
  EXPECT_EQ(Shape({image.size.height, image.size.width, image.channels}), expected.shape());
  EXPECT_TRUE(std::ranges::equal(image.pixels, expected.elements<std::uint8_t>()));
}

TEST(ImageFiles, GivePillowsPixels) {
  SKIP_WITHOUT_CODECS();
  const StateDict expected = load_safetensors(fixture("kinds.safetensors"));
  ASSERT_EQ(expected.size(), 20);
  for (const auto& [name, pixels] : expected) {
    SCOPED_TRACE(name);
    expect_pixels(read_image(fixture("kinds/" + name)), pixels);
    EXPECT_EQ(check_image(fixture("kinds/" + name)), size_of(pixels));
  }
}

TEST(ImageFiles, AreResizedAsInPillow) {
  SKIP_WITHOUT_CODECS();
  const Image rgb = read_image(fixture("kinds/rgb.png"));
  for (const auto& [name, pixels] : load_safetensors(fixture("resized.safetensors"))) {
    SCOPED_TRACE(name);
    const Size size = size_of(pixels);
    const auto how = name.starts_with("bicubic") ? Interpolation::bicubic : Interpolation::bilinear;
    expect_pixels(name == "to_grey" ? to_grey(rgb) : resize(rgb, size, how, {0, 0, size}), pixels);
  }
}

// Either the fault is named, or what is missing holds no pixel.
TEST(ImageFiles, AreNeverCompletedWithMadeUpPixels) {
  SKIP_WITHOUT_CODECS();
  const TempDir scratch;
  for (const char* name : {"rgb.jpg", "progressive.jpg", "exif_6.jpg", "palette.png"}) {
    const fs::path file = scratch / name;
    put(file, read_file(fixture("kinds/"s + name)));
    const Image whole = read_image(file);
    int refusals = 0;
    for (std::size_t size = fs::file_size(file) - 1; size >= 4; --size) {
      fs::resize_file(file, size);
      try {
        check_image(file);
      } catch (const InputError& error) {
        ASSERT_EQ(error.what(), file.string() + ": the file is cut short") << size;
        ++refusals;
        continue;
      }
      ASSERT_EQ(read_image(file).pixels, whole.pixels) << name << " at " << size;
    }
    EXPECT_GT(refusals, 100);
  }
}

class ImageData : public testing::Test {
 protected:
  ImageSet read(const fs::path& path = {}, DataSplit split = DataSplit::train) {
    warnings_.clear();
    return read_images(scratch_ / path, split,
                       {.warning = [&](std::string_view text) { warnings_.emplace_back(text); }});
  }
  std::string refusal(const fs::path& path = {}) {
    return error_of([&] { read(path); });
  }
  void add_pictures(const std::vector<std::string>& paths) const {
    for (const std::string& path : paths) put(scratch_ / path, read_file(fixture("kinds/rgb.png")));
  }

  TempDir scratch_;
  std::vector<std::string> warnings_;
};

// Each plane's pixel at (row, column) is its own start, plus 32 row + column, modulo 256.
std::string cifar_record(std::string labels) {
  for (const int start : {10, 20, 30}) {
    for (int i = 0; i < 32 * 32; ++i) labels += static_cast<char>(start + i);
  }
  return labels;
}

TEST_F(ImageData, Cifar10HasBatchesOfPlanes) {
  const fs::path folder = scratch_ / "cifar-10-batches-bin";
  put(scratch_ / "cifar-10-binary.tar.gz", "");
  put(folder / "data_batch_2.bin", cifar_record("\x09"));
  put(folder / "data_batch_1.bin", cifar_record("\x03") + cifar_record("\0"s));
  put(folder / "test_batch.bin", cifar_record("\x05"));
  put(folder / "batches.meta.txt", "\xEF\xBB\xBFjet\r\nb \r\nc\nd\ne\nf\ng\nh\ni\nbig truck\n\n");
  const ImageSet set = read();
  EXPECT_THAT(set.labels, ElementsAre(3, 0, 9));
  EXPECT_THAT(set.classes, ElementsAre("jet", "b", "c", "d", "e", "f", "g", "h", "i", "big truck"));
  const Image last = set.read(2);
  EXPECT_THAT(std::vector(last.at(2, 5), last.at(2, 6)), ElementsAre(79, 89, 99));
  EXPECT_THAT(read({}, DataSplit::test).labels, ElementsAre(5));
  EXPECT_THAT(read(folder / "test_batch.bin").labels, ElementsAre(5));

  put(folder / "batches.meta.txt", "jet\n");
  EXPECT_THAT(refusal(), HasSubstr("batches.meta.txt has 1 name, and there are 10 classes"));
  put(folder / "data_batch_2.bin", cifar_record("\x01") + cifar_record("\x0A"));
  EXPECT_THAT(refusal(), HasSubstr("data_batch_2.bin: image 2 has the label 10"));
  put(folder / "data_batch_2.bin", cifar_record(""));
  EXPECT_THAT(refusal(), HasSubstr("data_batch_2.bin: its 3,072 bytes are no whole number"));
  EXPECT_THAT(refusal("cifar-10-binary.tar.gz"), HasSubstr("is an archive. Unpack it"));
  put(scratch_ / "python/data_batch_1", "");
  EXPECT_THAT(refusal("python"), HasSubstr("Fetch the binary version"));
}

TEST_F(ImageData, Cifar100HasItsFineLabelSecond) {
  put(scratch_ / "train.bin", cifar_record("\x13\x63") + cifar_record("\x01\x02"));
  const ImageSet set = read();
  EXPECT_THAT(set.labels, ElementsAre(99, 2));
  EXPECT_EQ(set.classes.size(), 100);
  EXPECT_EQ(set.read(1).at(31, 31)[2], 29);
  EXPECT_THAT(read({}, DataSplit::test).labels, ElementsAre(99, 2));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("has no test split")));
}

TEST_F(ImageData, IdxFaultsAreNamed) {
  const std::string header = "\0\0\x08\x03\0\0\0\x02\0\0\0\x01\0\0\0\x03"s;
  const fs::path images = scratch_ / "train-images.idx3-ubyte";
  const fs::path labels = scratch_ / "train-labels.idx1-ubyte";
  put(images, header + "abcdef");
  EXPECT_THAT(refusal(), HasSubstr("train-images.idx3-ubyte has no labels"));
  put(labels, "\0\0\x08\x01\0\0\0\x01\x07"s);
  EXPECT_THAT(refusal(), AllOf(HasSubstr("has 1 labels"), HasSubstr("has 2 images")));
  put(labels, "\0\0\x0C\x01\0\0\0\x02\0\0\0\x01\xFF\xFF\xFF\xFF"s);
  EXPECT_THAT(refusal(), HasSubstr("label 2 is -1"));
  put(labels, "\0\0\x0C\x01\0\0\0\x02\0\0\x01\x01\0\0\0\0"s);
  put(scratch_ / "train-images.idx3-ubyte.gz", "passed over");
  const ImageSet set = read();
  EXPECT_THAT(set.labels, ElementsAre(257, 0));
  EXPECT_EQ(set.image_size, (Size{1, 3}));
  EXPECT_THAT(set.read(1).pixels, ElementsAre('d', 'e', 'f'));

  const std::pair<std::string, const char*> faults[] = {
      {header + "abcde", "declares 2 x 1 x 3 elements, and 5 bytes follow"},
      {header + "abcdefg", "7 bytes follow"},
      {header.substr(0, 9), "cut short in its header"},
      {"\0\0\x08\x03"s + std::string(12, '\xFF'), "declares 4294967295 x 4294967295"},
      {"\0\0\x08\x03"s + std::string(12, '\0'), "which is none"},
      {"\0\0\x0D\x03"s, "type 0x0d"},
      {read_file(labels), "which are not images"},
      {"<html>", "not an IDX file"},
      {"", "is empty"},
      {read_file(fixture("idx/t10k-images-idx3-ubyte.gz")).substr(0, 200),
       RONDO_IMAGES ? "cannot be unpacked: the file is cut short" : "RONDO_IMAGES=ON"}};
  for (const auto& [contents, cause] : faults) {
    put(images, contents);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(images.string()), HasSubstr(cause)));
  }
}

TEST_F(ImageData, FoldersLeaveOutStrayFiles) {
  SKIP_WITHOUT_CODECS();
  add_pictures({"train/b.JPEG", "train/a.Png", "caf\xE9/deep/er/c.jpg", "loose.png"});
  for (const char* stray : {".DS_Store", "train/._a.png", "train/Thumbs.db", "__MACOSX/x/a.png",
                            ".ipynb_checkpoints/a.png", "notes/read.me", "train/d.webp"})
    put(scratch_ / stray, "?");
  const ImageSet set = read();
  EXPECT_THAT(set.classes, ElementsAre("caf%E9", "train"));
  EXPECT_THAT(set.labels, ElementsAre(0, 1, 1));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("loose.png"), HasSubstr("notes"),
                                     HasSubstr("2 files not named as JPEG or PNG")));
  fs::create_directory_symlink(scratch_ / "caf\xE9", scratch_ / "caf\xE9/deep/loop");
  EXPECT_THAT(refusal(), HasSubstr("loop is a link to"));
}

TEST_F(ImageData, FoldersHaveSplits) {
  SKIP_WITHOUT_CODECS();
  add_pictures({"pets/Train/cat/1.png", "pets/val/dog/1.png", "pets/test/unlabelled.png"});
  EXPECT_THAT(read().classes, ElementsAre("cat"));
  EXPECT_THAT(read({}, DataSplit::test).classes, ElementsAre("dog"));
  add_pictures({"pets/test/eel/1.png"});
  EXPECT_THAT(read({}, DataSplit::test).classes, ElementsAre("eel"));
  fs::remove_all(scratch_ / "pets/Train");
  EXPECT_THAT(refusal(), HasSubstr("has no training split"));
  add_pictures({"flat/train/cat.1.png", "flat/test/1.png"});
  EXPECT_THAT(refusal("flat"), HasSubstr("Put each class's images in one"));
  EXPECT_THAT(refusal("flat/train"), HasSubstr("nothing gives their classes"));
}

TEST_F(ImageData, EveryUnreadableImageIsNamed) {
  SKIP_WITHOUT_CODECS();
  const std::string jpeg = read_file(fixture("kinds/rgb.jpg"));
  std::string png = read_file(fixture("kinds/rgb.png"));
  png[60] ^= 1;
  add_pictures({"a/good.png"});
  put(scratch_ / "a/empty.jpg", "");
  EXPECT_THAT(refusal(), HasSubstr("empty.jpg: it is empty, not a JPEG or a PNG. Replace it"));
  put(scratch_ / "a/flipped.png", png);
  put(scratch_ / "a/hole.jpg", jpeg.substr(0, jpeg.size() - 40) + "\xFF\xD9");
  put(scratch_ / "b/huge.jpg", std::string(jpeg).replace(jpeg.find("\xFF\xC0") + 5, 4, 4, '\xF0'));
  put(scratch_ / "b/page.png", "<!DOCTYPE html>");
  fs::create_symlink("nowhere", scratch_ / "b/link.png");
  const std::string message = refusal();
  for (const char* part :
       {"6 images cannot be read", "flipped.png: it cannot be decoded as a PNG",
        "hole.jpg: it cannot be decoded as a JPEG", "huge.jpg: it declares 61680 x 61680 pixels",
        "page.png: it is a web page", "link.png: it is a link that leads to no file"})
    EXPECT_THAT(message, HasSubstr(part));
}

// The same image again and again. Red is its column and green its row, from 1.
ImageSet coordinates(int side, std::int64_t count) {
  Image image({side, side}, 3);
  for (int i = 0; i < side * side; ++i) {
    image.pixels[3 * i] = i % side + 1;
    image.pixels[3 * i + 1] = i / side + 1;
  }
  return {.labels = std::vector<std::int32_t>(count),
          .image_size = image.size,
          .read = [image](std::int64_t) { return image; }};
}

// Two epochs of it, as pixel levels of 16 x 16 x 3.
std::vector<std::vector<int>> augmented(const ImageSet& set, Augment augment) {
  ThreadPool threads(2);
  Batches batches(set, {{16, 16}, 1, Interpolation::bilinear, {0, 0, 0}, {1, 1, 1}},
                  {.batch_size = set.size(), .augment = augment}, threads);
  std::vector<std::vector<int>> all;
  for (int epoch = 0; epoch < 2; ++epoch) {
    const Tensor images = batches.next().inputs[0].tensor();
    for (const float value : images.elements<float>()) {
      if (all.empty() || all.back().size() == 16 * 16 * 3) all.emplace_back();
      all.back().push_back(static_cast<int>(std::lround(255 * value)));
    }
  }
  return all;
}

TEST(Augmentation, ShiftsSmallImagesOverBlackAndMirrorsThem) {
  const auto variants = [](int most_shift, bool flips) {
    std::set<std::vector<int>> all;
    for (int down = -most_shift; down <= most_shift; ++down) {
      for (int across = -most_shift; across <= most_shift; ++across) {
        for (const bool mirrored : {false, flips}) {
          std::vector<int> pixels;
          for (int i = 0; i < 16 * 16; ++i) {
            const int row = i / 16 + down;
            const int column = (mirrored ? 15 - i % 16 : i % 16) + across;
            const bool is_inside = row >= 0 && row < 16 && column >= 0 && column < 16;
            pixels.insert(pixels.end(), {is_inside * (column + 1), is_inside * (row + 1), 0});
          }
          all.insert(pixels);
        }
      }
    }
    return all;
  };
  const auto drawn = [](Augment augment) {
    const auto all = augmented(coordinates(16, 300), augment);
    EXPECT_EQ(std::equal(&all[0], &all[300], &all[300]), augment == Augment::none);
    return std::set(all.begin(), all.end());
  };
  EXPECT_TRUE(drawn(Augment::none) == variants(0, false));
  EXPECT_TRUE(drawn(Augment::flip) == variants(0, true));
  EXPECT_TRUE(drawn(Augment::crop) == variants(2, false));
  EXPECT_TRUE(drawn(Augment::crop_and_flip) == variants(2, true));
}

// torchvision's RandomResizedCrop covers 0.482 of a square on average, in 20,000 draws.
TEST(Augmentation, ZoomsIntoPhotographs) {
  double total = 0;
  for (const std::vector<int>& pixels : augmented(coordinates(200, 300), Augment::crop)) {
    const auto extent = [&](int channel) {  // 13 of its 16 pixels lie between these two
      return (pixels[3 * 17 * 14 + channel] - pixels[3 * 17 + channel]) * 16.0 / 13 / 200;
    };
    ASSERT_GT(extent(0) * extent(1), 0.075);
    ASSERT_LT(std::abs(std::log(extent(0) / extent(1))), std::log(1.39));
    total += extent(0) * extent(1);
  }
  EXPECT_NEAR(total / 600, 0.482, 0.03);
}

class ImageCli : public WithSimulator {
 protected:
  void SetUp() override {
    SKIP_WITHOUT_CODECS();
    put(colour_ / "model.safetensors",
        read_file(fixtures_dir() / "layers/bottleneck_resnet/model.safetensors"));
    fs::copy(fixture("config.json"), colour_);
    fs::copy(fixture("photos"), photos_, fs::copy_options::recursive);
  }

  Outcome train(const fs::path& model, const fs::path& data, const Arguments& more) const {
    return run_rondo(Arguments{"train", "--model", model, "--data", data, "--out", out_,
                               "--overwrite", "--devices", devices_, "--json"} +
                         more,
                     launcher_);
  }
  static Outcome eval(const fs::path& model, const fs::path& data, const Arguments& more = {}) {
    return run_rondo(
        Arguments{"eval", "--model", model, "--data", data, "--devices", "cpu", "--json"} + more);
  }
  static Json result_of(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return Json::parse(outcome.out);
  }
  static void expect_score(const Json& found, const Json& expected, const std::string& as = "") {
    EXPECT_NEAR(found.at(as + "loss"), expected.at("loss"), 2e-6);
    EXPECT_EQ(found.at(as + "accuracy"), expected.at("accuracy"));
  }
  static void expect_refusal(const Outcome& outcome, const std::string& cause) {
    EXPECT_EQ(outcome.status, 2) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
  void expect_pytorchs_run() const {
    const Json& expected = expected_["idx"];
    const Arguments batches = {"--epochs", "2", "--batch-size", "5", "--micro-batches", "2"};
    const Arguments sgd = {"--optimizer", "sgd", "--momentum", "0.9", "--weight-decay", "0.05"};
    const Arguments rate = {"--lr", "0.05", "--schedule", "constant"};
    const Arguments rest = {"--dtype", "fp32", "--no-shuffle", "--eval-data", fixture("idx")};
    const Json result = result_of(train(grey_, fixture("idx"), batches + sgd + rate + rest));
    expect_score(result, expected["before"], "initial_eval_");
    expect_score(result, expected["after"], "eval_");
    EXPECT_EQ(result.at("images"), 22);
    const std::vector<Json> lines = read_json_lines(out_ / "metrics.jsonl");
    ASSERT_EQ(lines.size(), 6);
    for (int step = 1; step <= 4; ++step) {
      for (const auto& item : expected["steps"][step - 1].items())
        EXPECT_NEAR(lines[step].at(item.key()), item.value(), 1e-4) << item.key() << step;
    }
    expect_score(lines.back(), expected["after"], "eval_");
    expect_score(result_of(eval(out_ / "model", fixture("idx"))), expected["after"]);
  }

  TempDir scratch_;
  fs::path grey_ = fixtures_dir() / "layers/small_resnet";
  fs::path colour_ = scratch_ / "colour";
  fs::path photos_ = scratch_ / "photos";
  fs::path out_ = scratch_ / "run";
  std::string devices_ = "cpu";
  Arguments launcher_;
  Json expected_ = read_json_object(fixture("expected.json"));
};

TEST_F(ImageCli, EvaluatesFoldersAsTorchvisionDoes) {
  expect_score(result_of(eval(colour_, photos_)), expected_["photos"]);
  expect_score(result_of(eval(colour_, photos_, {"--batch-size", "4", "--micro-batches", "3"})),
               expected_["photos"]);
}

TEST_F(ImageCli, TrainsAsPyTorchDoesAndLoadsAgain) { expect_pytorchs_run(); }

TEST_F(ImageCli, TrainsAsPyTorchDoesOnSimulatedGpus) {
  find_simulator();
  if (simulator_.empty()) return;
  if (!cudnn_problem().empty()) GTEST_SKIP() << cudnn_problem();
  launcher_ = {simulator_, "--gpus", "2"};
  devices_ = "cuda";
  expect_pytorchs_run();
}

TEST_F(ImageCli, GivesTheSameBitsOnAnyDevicesAndThreads) {
  const auto bits = [&](const Arguments& more) {
    result_of(train(colour_, photos_, more + Arguments{"--epochs", "3", "--batch-size", "4"}));
    return bits_of_run(out_);
  };
  const std::string expected = bits({"--threads", "1"});
  devices_ = "cpu:0,1,2";
  EXPECT_EQ(bits({"--threads", "5"}), expected);
  EXPECT_NE(bits({"--seed", "1", "--no-shuffle"}), bits({"--no-shuffle"}));
  EXPECT_NE(bits({"--seed", "1", "--augment", "none"}), bits({"--augment", "none"}));
}

TEST_F(ImageCli, ASavedModelKnowsItsClassesAndItsPreprocessing) {
  fs::remove_all(photos_ / "train");
  expect_refusal(eval(colour_, photos_), "has 4 classes, and the model has 5");
  const Json result = result_of(
      train(colour_, photos_, {"--image-size", "10", "--eval-data", photos_, "--lr", "0.01"}));
  const fs::path model = scratch_ / "tuned";
  fs::rename(out_ / "model", model);
  Json config = read_json_object(model / "config.json");
  EXPECT_EQ(config["label_names"], Json({"Zebra", "ant", "bee", "été"}));
  EXPECT_EQ(load_safetensors(model).at("fc.weight").size(0), 4);
  const Json whole = result_of(eval(model, photos_));
  expect_score(result, whole, "eval_");
  expect_score(result_of(train(model, photos_, {"--eval-data", photos_})), whole, "initial_eval_");

  // Classes are matched by name, so the parts add up.
  fs::create_directory(scratch_ / "part");
  fs::rename(photos_ / "ant", scratch_ / "part/ant");
  double sum = 0;
  for (const fs::path& part : {photos_, scratch_ / "part"}) {
    const Json score = result_of(eval(model, part));
    sum += score.at("loss").get<double>() * score.at("images").get<double>();
  }
  EXPECT_NEAR(sum / whole.at("images").get<double>(), whole.at("loss"), 1e-6);
  fs::rename(photos_ / "bee", photos_ / "wasp");
  expect_refusal(eval(model, photos_), "has the class 'wasp', which the model lacks");
  config["rondo_format_version"] = 2;
  write_file(model / "config.json", config.dump());
  expect_refusal(eval(model, photos_), "a newer Rondo wrote this model");
}

TEST_F(ImageCli, ANamedModelIsTorchvisions) {
  result_of(train("resnet18", fixture("idx"), {"--save-dtype", "bf16"}));
  const StateDict state = load_safetensors(out_ / "model");
  EXPECT_EQ(state.size(), 122);
  EXPECT_EQ(state.at("conv1.weight").shape(), Shape({64, 3, 7, 7}));
  EXPECT_EQ(state.at("fc.weight").dtype(), DType::bf16);
  Json config = read_json_object(out_ / "model/config.json");
  EXPECT_EQ(config["architecture"], "resnet18");
  EXPECT_EQ(config["pretrained_cfg"]["input_size"], Json({3, 11, 12}));
}

TEST_F(ImageCli, RefusesWhatMakesNoSense) {
  const std::pair<Arguments, const char*> refusals[] = {
      {{"--max-length", "8"}, "--max-length is for language models"},
      {{"--micro-batch-tokens", "8"}, "Use --micro-batches"},
      {{"--train-on", "assistant"}, "--train-on is for language models"},
      {{"--batch-size", "5", "--micro-batches", "3"}, "at least 2 images in each micro-batch"},
      {{"--image-size", "0"}, "--image-size must be from 1"},
      {{"--device-memory", "1K"}, "Raise --device-memory"},
      {{"--ram", "1M"}, "of host memory"},
      {{"--eval-data", photos_ / "ant"}, "nothing gives their classes"}};
  for (const auto& [flags, cause] : refusals) expect_refusal(train(colour_, photos_, flags), cause);
  const fs::path language = fixtures_dir() / "models/qwen3_yarn";
  expect_refusal(train(language, language / "train.jsonl", {"--augment", "flip"}),
                 "--augment is for image models");
  expect_refusal(train(colour_, language / "train.jsonl", {}), "is no data for an image model");
  expect_refusal(train("resnet19", photos_, {}), "there is no image model named 'resnet19'");
  expect_refusal(run_rondo({"plan", "--model", "resnet18"}), "only train and eval take");
  EXPECT_FALSE(fs::exists(out_));
}

TEST_F(ImageCli, KeepsItsWeightsIfAnImageGoesMissing) {
  TrainOptions options{.job = {.model = colour_, .data = photos_, .runtime = {.devices = "cpu"}},
                       .out = out_,
                       .steps = 20};
  options.on_step = [&](const StepReport&) { fs::remove(photos_ / "ant/1.jpg"); };
  const std::string message = error_of([&] { rondo::train(options); });
  const std::size_t steps = read_json_lines(out_ / "metrics.jsonl").size();
  EXPECT_THAT(message, HasSubstr("ant/1.jpg: it is no longer there. The run stopped after step " +
                                 std::to_string(steps) + ","));
  const StateDict state = load_safetensors(out_ / "model.stopped");
  EXPECT_EQ(state.at("bn1.num_batches_tracked").elements<std::int64_t>()[0], steps);
  EXPECT_FALSE(fs::exists(out_ / "model"));
}

}  // namespace
}  // namespace rondo::test
