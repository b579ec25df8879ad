// Finds out which format and which splits a path has.

#include "rondo/tools/images/image_set.h"

#include <algorithm>
#include <optional>

#include "rondo/core/check.h"
#include "rondo/core/checksum.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/data_files.h"
#include "rondo/tools/data/dataset.h"
#include "rondo/tools/images/readers.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;
using Paths = std::vector<fs::path>;

// How deep data may lie in folders that hold nothing else, as in FashionMNIST/raw/.
constexpr int kMostWrappers = 3;

bool has(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

std::string unpacked_name(const fs::path& file) {
  const std::string name = lower_name(file);
  return name.ends_with(".gz") ? name.substr(0, name.size() - 3) : name;
}

bool is_archive(const fs::path& file) {
  const std::string name = unpacked_name(file);
  return name.ends_with(".tar") || name.ends_with(".tgz") || name.ends_with(".zip");
}

bool is_cifar(const fs::path& file) { return unpacked_name(file).ends_with(".bin"); }

bool is_idx(const fs::path& file, std::string_view role) {
  const std::string name = unpacked_name(file);
  return has(name, role) && (name.ends_with("ubyte") || has(name.substr(name.find(role)), ".idx") ||
                             has(name.substr(name.find(role)), "-idx"));
}

// Nothing if the name does not say. Those of a lower rank are preferred as the test split.
struct SplitName {
  DataSplit split;
  int rank = 0;
};

std::optional<SplitName> split_of_folder(const fs::path& folder) {
  const std::string name = lower_name(folder);
  if (name == "train" || name == "training") return SplitName{DataSplit::train};
  if (name == "test" || name == "testing") return SplitName{DataSplit::test};
  if (name == "val" || name == "valid" || name == "validation")
    return SplitName{DataSplit::test, 1};
  return std::nullopt;
}

SplitName split_of_file(const fs::path& file) {
  const std::string name = lower_name(file);
  if (has(name, "test") || has(name, "t10k")) return {DataSplit::test};
  return has(name, "val") ? SplitName{DataSplit::test, 1} : SplitName{DataSplit::train};
}

// What a folder has for each split.
class Splits {
 public:
  void add(const fs::path& path, SplitName name) {
    (name.split == DataSplit::train ? train_ : tests_[name.rank]).push_back(path);
  }
  bool empty() const { return train_.empty() && test().empty(); }
  bool has_both() const { return !train_.empty() && !test().empty(); }

  const Paths& choose(DataSplit split, const fs::path& folder, const Log& log) const {
    if (split == DataSplit::train) {
      RONDO_CHECK(!train_.empty(),
                  "{} has no training split. To train on {} all the same, give its own path.",
                  folder.string(), test()[0].string());
      return train_;
    }
    if (!test().empty()) return test();
    say(log.warning, "{} has no test split, so its training images are evaluated", folder.string());
    return train_;
  }

 private:
  const Paths& test() const { return tests_[tests_[0].empty() ? 1 : 0]; }

  Paths train_;
  Paths tests_[2];
};

const fs::path& only(const Paths& paths) {
  RONDO_CHECK(paths.size() == 1, "both {} and {} could be meant. Give the path of one of them.",
              paths[0].string(), paths[1].string());
  return paths[0];
}

// A gzipped file is passed over if it lies there unpacked too, as torchvision leaves it.
Splits files_by_split(const Paths& files, const std::function<bool(const fs::path&)>& is_wanted) {
  Splits splits;
  std::vector<std::string> seen;
  for (const fs::path& file : files) {
    if (!is_wanted(file) || std::ranges::count(seen, unpacked_name(file)) > 0) continue;
    seen.push_back(unpacked_name(file));
    splits.add(file, split_of_file(file));
  }
  return splits;
}

// "train-images-idx3-ubyte.gz" goes with "train-labels-idx1-ubyte" or "train-labels.idx1-ubyte".
ImageSet read_idx_beside(const fs::path& images) {
  const std::string name = lower_name(images);
  const std::string start = name.substr(0, name.find("images")) + "labels";
  const fs::path folder = images.has_parent_path() ? images.parent_path() : ".";
  for (const fs::path& file : list_folder(folder).other_files) {
    if (lower_name(file).starts_with(start) && is_idx(file, "labels"))
      return read_idx(images, file);
  }
  fail("{} has no labels. Put {}-idx1-ubyte or {}-idx1-ubyte.gz beside it.", images.string(), start,
       start);
}

void refuse_other_formats(const fs::path& file) {
  const std::string name = lower_name(file);
  RONDO_CHECK(name != "data_batch_1" && name != "meta" && name != "data_batch_1.mat",
              "{} is of CIFAR's version for Python or Matlab. Fetch the binary version: "
              "cifar-10-binary.tar.gz or cifar-100-binary.tar.gz.",
              file.string());
  RONDO_CHECK(!is_archive(file), "{} is an archive. Unpack it, and give the folder.",
              file.string());
}

ImageSet read_file_of_images(const fs::path& file) {
  if (is_idx(file, "images")) return read_idx_beside(file);
  if (is_cifar(file)) return read_cifar({file});
  refuse_other_formats(file);
  RONDO_CHECK(!is_idx(file, "labels"), "{} has only labels. Give its folder, or the images' file.",
              file.string());
  fail(
      "{} is no data for an image model. Give a folder with a folder of JPEG or PNG files for "
      "each class, or one with CIFAR's .bin files or with IDX files.",
      file.string());
}

// "train" may be a class too, as in CIFAR-100. It then holds pictures and no folders.
Splits folders_by_split(const Listing& listing, const Log& log) {
  Splits splits;
  Paths others;
  for (const fs::path& folder : listing.folders) {
    const std::optional<SplitName> name = split_of_folder(folder);
    if (name && !list_folder(folder).folders.empty()) {
      splits.add(folder, *name);
    } else {
      others.push_back(folder);
    }
  }
  if (!splits.empty() && !others.empty()) {
    say(log.warning, "left out {}, which is no train, test or val folder of classes{}",
        others[0].string(),
        others.size() > 1 ? fmt::format(", and {} more", others.size() - 1) : "");
  }
  const auto is_named_as_split = [](const fs::path& path) { return !!split_of_folder(path); };
  RONDO_CHECK(
      !splits.empty() || others.size() < 2 || !std::ranges::all_of(others, is_named_as_split),
      "{} has no folders in it. Put each class's images in one that is named after it.",
      others[0].string());
  return splits;
}

ImageSet read_folder(const fs::path& folder, DataSplit split, int wrappers, const Log& log,
                     const std::function<void()>& check_stop) {
  const Listing listing = list_folder(folder);
  const auto read = [&](const Splits& splits, const std::function<ImageSet(const Paths&)>& reader) {
    ImageSet set = reader(splits.choose(split, folder, log));
    set.has_both_splits = splits.has_both();
    return set;
  };
  const Splits idx = files_by_split(listing.other_files,
                                    [](const fs::path& file) { return is_idx(file, "images"); });
  if (!idx.empty()) return read(idx, [](const Paths& all) { return read_idx_beside(only(all)); });
  const Splits cifar = files_by_split(listing.other_files, [](const fs::path& file) {
    const std::string name = unpacked_name(file);
    return is_cifar(file) && (name.starts_with("data_batch") || name == "test_batch.bin" ||
                              name == "train.bin" || name == "test.bin");
  });
  if (!cifar.empty()) return read(cifar, read_cifar);
  if (const Splits splits = folders_by_split(listing, log); !splits.empty()) {
    return read(splits,
                [&](const Paths& all) { return read_class_folders(only(all), log, check_stop); });
  }
  if (listing.folders.size() == 1 && wrappers < kMostWrappers &&
      list_folder(listing.folders[0]).pictures.empty()) {
    return read_folder(listing.folders[0], split, wrappers + 1, log, check_stop);
  }
  if (listing.folders.empty()) std::ranges::for_each(listing.other_files, refuse_other_formats);
  return read_class_folders(folder, log, check_stop);
}

}  // namespace

std::vector<std::string> numbered_classes(std::int64_t count) {
  std::vector<std::string> names(count);
  for (std::int64_t i = 0; i < count; ++i) names[i] = std::to_string(i);
  return names;
}

bool looks_like_images(const fs::path& path) {
  std::error_code error;
  if (fs::is_directory(path, error)) return !holds_rows(path);
  return is_cifar(path) || is_idx(path, "images");
}

ImageSet hold_out(ImageSet& set, double share) {
  const std::vector<bool> is_held = choose_held_out(set.size(), share);
  const auto side = [&](bool wanted) {
    ImageSet part = set;
    part.labels.clear();
    const auto chosen = std::make_shared<std::vector<std::int64_t>>();
    for (std::int64_t i = 0; i < set.size(); ++i) {
      if (is_held[i] != wanted) continue;
      chosen->push_back(i);
      part.labels.push_back(set.labels[i]);
    }
    part.read = [read = set.read, chosen](std::int64_t index) { return read((*chosen)[index]); };
    return part;
  };
  ImageSet held = side(true);
  set = side(false);
  return held;
}

std::string checksum_of(const ImageSet& set) {
  constexpr std::int64_t kSampledFiles = 64;
  Checksum checksum;
  checksum.add(set.labels.data(), set.labels.size() * sizeof set.labels[0]);
  const std::int64_t stride = set.format == Format::folders ? 1 + set.size() / kSampledFiles : 1;
  for (std::int64_t i = 0; i < set.size(); i += stride) {
    const Image image = set.read(i);
    checksum.add(image.pixels.data(), image.pixels.size());
  }
  return checksum.hex();
}

ImageSet read_images(const fs::path& path, DataSplit split, const Log& log,
                     const std::function<void()>& check_stop) {
  std::error_code error;
  return fs::is_directory(path, error) ? read_folder(path, split, 0, log, check_stop)
                                       : read_file_of_images(path);
}

}  // namespace rondo::images
