// CIFAR's binary files, and MNIST's IDX files.

#include <algorithm>
#include <memory>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/say.h"
#include "rondo/models/text/unicode.h"
#include "rondo/tools/images/codecs.h"
#include "rondo/tools/images/readers.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;

constexpr Size kCifarSize = {32, 32};
constexpr std::size_t kCifarPixelBytes = 3 * 32 * 32;

// A record is its labels, of which the last counts, and then the red, green and blue planes.
struct Cifar {
  int classes;
  std::size_t label_bytes;
  const char* names_file;

  std::size_t record_bytes() const { return label_bytes + kCifarPixelBytes; }
};
constexpr Cifar kCifar10 = {10, 1, "batches.meta.txt"};
constexpr Cifar kCifar100 = {100, 2, "fine_label_names.txt"};

// The names in CIFAR-10's archive are its own. Otherwise the size decides, where it can.
const Cifar& kind_of(const fs::path& file, std::size_t bytes) {
  const std::string name = lower_name(file);
  if (name.starts_with("data_batch") || name.starts_with("test_batch")) return kCifar10;
  const bool fits_10 = bytes % kCifar10.record_bytes() == 0;
  const bool fits_100 = bytes % kCifar100.record_bytes() == 0;
  if (name.starts_with("train.") || name.starts_with("test."))
    return fits_10 && !fits_100 ? kCifar10 : kCifar100;
  RONDO_CHECK(fits_10 != fits_100,
              "{}: its {} bytes do not say whether it has CIFAR-10's records of 3,073 bytes or "
              "CIFAR-100's of 3,074. Fetch it again if it is cut short, or give it the name that "
              "it has in the archive.",
              file.string(), with_commas(bytes));
  return fits_10 ? kCifar10 : kCifar100;
}

std::vector<std::string> read_class_names(const fs::path& file, int count) {
  std::error_code error;
  if (!fs::exists(file, error)) return numbered_classes(count);
  const std::string contents = read_file(file);
  std::string_view text = contents;
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::vector<std::string> names;
  constexpr const char* kBlanks = " \t\r\n";
  for (std::size_t at = 0; (at = text.find_first_not_of(kBlanks, at)) != text.npos;) {
    const std::string_view line = text.substr(at, text.find_first_of("\r\n", at) - at);
    names.emplace_back(line.substr(0, line.find_last_not_of(kBlanks) + 1));
    RONDO_CHECK(std::ranges::count(names, names.back()) == 1 && line.find('\0') == line.npos &&
                    tokens::repair_utf8(line) == line,
                "{}: name {} is not UTF-8 text, or is there twice. Correct the file, or remove it.",
                file.string(), names.size());
    at += line.size();
  }
  RONDO_CHECK(std::ssize(names) == count,
              "{} has {}, and there are {} classes. Give it one on each line, or remove it.",
              file.string(), count_of(std::ssize(names), "name"), count);
  return names;
}

// Two zeros, a type, a rank and the dimensions; then the elements. Numbers are big-endian.
struct Idx {
  static constexpr std::uint8_t kByte = 0x08;
  static constexpr std::uint8_t kInt32 = 0x0C;

  explicit Idx(const fs::path& file) : bytes(read_unpacked(file)) {
    RONDO_CHECK(bytes.size() >= 4 && number(0, 2) == 0 && number(3, 1) > 0,
                "{} is {}. Fetch it again.", file.string(),
                bytes.empty() ? "empty" : "not an IDX file, which begins with two zero bytes");
    RONDO_CHECK(number(2, 1) == kByte || number(2, 1) == kInt32,
                "{} has elements of type {:#04x}. Save them as unsigned bytes, type 0x08.",
                file.string(), number(2, 1));
    element_bytes = number(2, 1) == kByte ? 1 : 4;
    start = 4 + 4 * number(3, 1);
    RONDO_CHECK(bytes.size() >= start, "{} is cut short in its header. Fetch it again.",
                file.string());
    auto declared = static_cast<double>(element_bytes);  // an integer could overflow
    for (std::size_t at = 4; at < start; at += 4) {
      shape.push_back(number(at, 4));
      declared *= static_cast<double>(shape.back());
      shape_text += fmt::format("{}{}", at > 4 ? " x " : "", shape.back());
    }
    const auto held = static_cast<double>(bytes.size() - start);
    RONDO_CHECK(declared == held,
                "{}: its header declares {} elements, and {} bytes follow, so it is {}. Fetch it "
                "again.",
                file.string(), shape_text, with_commas(bytes.size() - start),
                held < declared ? "cut short or damaged" : "damaged");
    RONDO_CHECK(held > 0, "{} has {} elements, which is none. Check the path.", file.string(),
                shape_text);
  }

  std::int64_t number(std::size_t at, std::size_t size) const {
    std::int64_t value = 0;
    for (std::size_t i = at; i < at + size; ++i)
      value = value << 8 | static_cast<std::uint8_t>(bytes[i]);
    return value;
  }

  std::string bytes;
  std::size_t element_bytes = 0;
  std::size_t start = 0;
  std::vector<std::int64_t> shape;
  std::string shape_text;
};

}  // namespace

ImageSet read_cifar(const std::vector<fs::path>& files) {
  ImageSet set{.origin = files.size() == 1 ? files[0] : files[0].parent_path(),
               .format = Format::cifar,
               .image_size = kCifarSize};
  const auto records = std::make_shared<std::string>();
  const Cifar* kind = nullptr;
  for (const fs::path& file : files) {
    const std::string bytes = read_unpacked(file);
    RONDO_CHECK(!bytes.empty(), "{} is empty. Fetch it again.", file.string());
    if (kind == nullptr) kind = &kind_of(file, bytes.size());
    const std::size_t stride = kind->record_bytes();
    RONDO_CHECK(bytes.size() % stride == 0,
                "{}: its {} bytes are no whole number of CIFAR-{}'s records of {}, so it is cut "
                "short or is something else. Fetch the binary version again.",
                file.string(), with_commas(bytes.size()), kind->classes, with_commas(stride));
    for (std::size_t at = 0; at < bytes.size(); at += stride) {
      set.labels.push_back(static_cast<std::uint8_t>(bytes[at + kind->label_bytes - 1]));
      RONDO_CHECK(set.labels.back() < kind->classes,
                  "{}: image {} has the label {}, and CIFAR-{}'s end at {}. Fetch the binary "
                  "version again.",
                  file.string(), at / stride + 1, set.labels.back(), kind->classes,
                  kind->classes - 1);
    }
    *records += bytes;
  }
  set.classes = read_class_names(files[0].parent_path() / kind->names_file, kind->classes);
  set.read = [records, kind](std::int64_t index) {
    const char* in = records->data() + index * kind->record_bytes() + kind->label_bytes;
    Image image(kCifarSize, 3);
    for (std::size_t channel = 0; channel < 3; ++channel) {
      for (std::size_t at = channel; at < kCifarPixelBytes; at += 3) image.pixels[at] = *in++;
    }
    return image;
  };
  return set;
}

ImageSet read_idx(const fs::path& images_file, const fs::path& labels_file) {
  constexpr std::int64_t kMostClasses = 1 << 20;
  constexpr std::int64_t kLongestSide = 1 << 16;
  const auto images = std::make_shared<const Idx>(images_file);
  const std::vector<std::int64_t>& shape = images->shape;
  const std::int64_t channels = shape.size() == 3 ? 1 : shape.size() == 4 ? shape[3] : 0;
  RONDO_CHECK(images->element_bytes == 1 && (channels == 1 || channels == 3) &&
                  std::max(shape[1], shape[2]) <= kLongestSide,
              "{} has {} {}, which are not images. Save bytes as count x height x width, with a "
              "further x 3 for colour.",
              images_file.string(), images->shape_text,
              images->element_bytes == 1 ? "bytes" : "integers");
  const Idx labels(labels_file);
  RONDO_CHECK(labels.shape == std::vector{shape[0]},
              "{} has {} labels, and {} has {}. Check that they belong together.",
              labels_file.string(), labels.shape_text, images_file.string(),
              count_of(shape[0], "image"));

  ImageSet set{.origin = images_file,
               .format = Format::idx,
               .image_size = {static_cast<int>(shape[1]), static_cast<int>(shape[2])}};
  for (std::size_t at = labels.start; at < labels.bytes.size(); at += labels.element_bytes) {
    const std::int64_t label = labels.number(at, labels.element_bytes);
    set.labels.push_back(static_cast<std::int32_t>(label));
    RONDO_CHECK(label < kMostClasses, "{}: label {} is {}. Number the classes from 0.",
                labels_file.string(), set.labels.size(), set.labels.back());
  }
  set.classes = numbered_classes(std::ranges::max(set.labels) + 1);
  set.read = [images, size = set.image_size, channels](std::int64_t index) {
    Image image(size, static_cast<int>(channels));
    std::copy_n(images->bytes.data() + images->start + index * image.pixels.size(),
                image.pixels.size(), image.pixels.begin());
    return image;
  };
  return set;
}

}  // namespace rondo::images
