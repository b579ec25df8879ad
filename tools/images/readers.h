#pragma once

#include <string_view>

#include "rondo/tools/images/image_set.h"

// The reader of each format. image_set.cpp finds what to give them.

namespace rondo::images {

/// CIFAR-10's or CIFAR-100's binary files, which lie in one folder.
ImageSet read_cifar(const std::vector<std::filesystem::path>& files);
ImageSet read_idx(const std::filesystem::path& images, const std::filesystem::path& labels);
/// Each folder in `root` is a class.
ImageSet read_class_folders(const std::filesystem::path& root, const Log& log,
                            const std::function<void()>& check_stop);

/// What a folder holds, sorted by name, without hidden files and what desktops leave behind.
struct Listing {
  std::vector<std::filesystem::path> folders;
  /// Those that are named as JPEG or PNG files.
  std::vector<std::filesystem::path> pictures;
  std::vector<std::filesystem::path> other_files;
};
Listing list_folder(const std::filesystem::path& folder);

/// A path's last part, with ASCII letters in lower case.
std::string lower_name(const std::filesystem::path& path);
bool is_named_as_picture(const std::filesystem::path& file);

}  // namespace rondo::images
