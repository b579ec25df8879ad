#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/tools/images/image.h"

namespace rondo::images {

enum class Format { cifar, idx, folders };
enum class DataSplit { train, test };

/// Labelled images, at least one. Those of CIFAR and IDX files are in memory. Those in folders have
/// all been found readable, and are decoded when they are asked for.
struct ImageSet {
  /// The file or folder that was read.
  std::filesystem::path origin;
  Format format = Format::folders;
  /// Of the classes. Where the data names none, they are "0", "1" and so on.
  std::vector<std::string> classes;
  std::vector<std::int32_t> labels;
  /// Whether all images have `image_size`. If not, that is a square of the median shorter side.
  bool is_uniform = true;
  Size image_size;
  /// Whether the path that was given has a test split apart from its training split.
  bool has_both_splits = false;
  /// Several threads may call it at once. Throws InputError if a file has since become unreadable.
  std::function<Image(std::int64_t index)> read;

  std::int64_t size() const { return std::ssize(labels); }
};

/// Whether `read_images` is the reader for a path, going by its name.
bool looks_like_images(const std::filesystem::path& path);

/// Reads that split, or all that there is if `path` has no splits; docs/images.md has the layouts.
/// `check_stop` is called now and then, and may throw.
ImageSet read_images(const std::filesystem::path& path, DataSplit split, const Log& log,
                     const std::function<void()>& check_stop = {});

/// Moves that share of the images to the result.
ImageSet hold_out(ImageSet& set, double share);

/// Of the labels, and of the pixels: all that are in memory, and of files a sample.
std::string checksum_of(const ImageSet& set);

/// "0" to "count - 1".
std::vector<std::string> numbered_classes(std::int64_t count);

}  // namespace rondo::images
