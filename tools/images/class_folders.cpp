// A folder of JPEG and PNG files for each class, as torchvision's ImageFolder reads them.

#include <algorithm>
#include <chrono>
#include <memory>

#include "rondo/core/check.h"
#include "rondo/core/parallel.h"
#include "rondo/core/say.h"
#include "rondo/models/text/unicode.h"
#include "rondo/tools/images/codecs.h"
#include "rondo/tools/images/readers.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kFaultsShown = 10;
constexpr std::int64_t kFilesBetweenStops = 1024;
constexpr auto kProgressInterval = std::chrono::seconds(10);

struct Found {
  std::vector<fs::path> pictures;
  std::vector<fs::path> other_files;
};

// `above` has the folders that lead here, to which a link could lead back.
void gather(const fs::path& folder, std::vector<fs::path> above, Found& found) {
  std::error_code error;
  for (const fs::path& outer : above) {
    RONDO_CHECK(!fs::equivalent(folder, outer, error),
                "{} is a link to {}, which holds it. Remove the link.", folder.string(),
                outer.string());
  }
  const Listing listing = list_folder(folder);
  found.pictures.insert(found.pictures.end(), listing.pictures.begin(), listing.pictures.end());
  found.other_files.insert(found.other_files.end(), listing.other_files.begin(),
                           listing.other_files.end());
  above.push_back(folder);
  for (const fs::path& inner : listing.folders) gather(inner, above, found);
}

// It goes into JSON, so a name in another encoding than UTF-8 is spelt out.
std::string class_name(const fs::path& folder) {
  std::string name = folder.filename();
  if (tokens::repair_utf8(name) == name) return name;
  std::string spelt;
  for (const unsigned char byte : name)
    spelt += byte < 0x80 ? std::string(1, byte) : fmt::format("%{:02X}", byte);
  return spelt;
}

void warn_of(const std::vector<fs::path>& left_out, std::string_view noun, std::string_view why,
             const Log& log) {
  if (left_out.empty()) return;
  say(log.warning, "left out {} {}: {}{}", count_of(std::ssize(left_out), noun), why,
      left_out[0].string(), left_out.size() > 1 ? " is the first" : "");
}

// Decodes every file now, so that none ends a run hours from now, and all can be mended at once.
std::vector<Size> check_all(const std::vector<std::string>& files, const Log& log,
                            const std::function<void()>& check_stop) {
  const std::int64_t count = std::ssize(files);
  std::vector<Size> sizes(count);
  std::vector<std::string> faults(count);
  auto last_heard = std::chrono::steady_clock::now();
  for (std::int64_t done = 0; done < count; done += kFilesBetweenStops) {
    if (check_stop) check_stop();
    if (const auto now = std::chrono::steady_clock::now(); now - last_heard > kProgressInterval) {
      last_heard = now;
      say(log.info, "checked {} of {} images", with_commas(done), with_commas(count));
    }
    parallel_for(std::min(kFilesBetweenStops, count - done), 1, [&](std::int64_t i, std::int64_t) {
      try {
        sizes[done + i] = check_image(files[done + i]);
      } catch (const InputError& error) {
        faults[done + i] = error.what();
      }
    });
  }
  std::erase(faults, "");
  if (faults.empty()) return sizes;
  RONDO_CHECK(faults.size() > 1, "{}. Replace it with a whole JPEG or PNG, or remove it.",
              faults[0]);
  std::string list;
  for (std::size_t i = 0; i < std::min(faults.size(), kFaultsShown); ++i)
    list += "\n  " + faults[i];
  if (faults.size() > kFaultsShown)
    list += fmt::format("\n  and {} more", with_commas(faults.size() - kFaultsShown));
  fail("{} images cannot be read. Replace them with whole JPEGs or PNGs, or remove them.{}",
       with_commas(std::ssize(faults)), list);
}

}  // namespace

std::string lower_name(const fs::path& path) {
  std::string name = path.filename();
  for (char& letter : name) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return name;
}

bool is_named_as_picture(const fs::path& file) {
  const std::string extension = lower_name(file.extension());
  return extension == ".jpg" || extension == ".jpeg" || extension == ".jpe" ||
         extension == ".jfif" || extension == ".png";
}

Listing list_folder(const fs::path& folder) {
  Listing listing;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error)) {
    const std::string name = lower_name(entry->path());
    if (name.starts_with('.') || name == "__macosx" || name == "@eadir" || name == "lost+found" ||
        name == "thumbs.db" || name == "desktop.ini") {
      continue;
    }
    std::error_code broken_link;
    (entry->is_directory(broken_link)     ? listing.folders
     : is_named_as_picture(entry->path()) ? listing.pictures
                                          : listing.other_files)
        .push_back(entry->path());
  }
  RONDO_CHECK(!error, "{} cannot be listed: {}. Check its permissions.", folder.string(),
              error.message());
  for (auto* paths : {&listing.folders, &listing.pictures, &listing.other_files})
    std::ranges::sort(*paths, {}, &fs::path::native);
  return listing;
}

ImageSet read_class_folders(const fs::path& root, const Log& log,
                            const std::function<void()>& check_stop) {
  const Listing listing = list_folder(root);
  ImageSet set{.origin = root, .format = Format::folders};
  Found found;
  std::vector<fs::path> empty_folders;
  for (const fs::path& folder : listing.folders) {
    gather(folder, {root}, found);
    if (found.pictures.size() == set.labels.size()) {
      empty_folders.push_back(folder);
      continue;
    }
    set.labels.resize(found.pictures.size(), static_cast<std::int32_t>(set.classes.size()));
    set.classes.push_back(class_name(folder));
  }
  if (found.pictures.empty()) {
    RONDO_CHECK(listing.pictures.empty(),
                "{} has images, but nothing gives their classes. Put each class's in a folder "
                "that is named after it.",
                root.string());
    RONDO_CHECK(found.other_files.empty(),
                "{} has no JPEG or PNG images, only files such as {}. Convert them, or give the "
                "folder that holds the CIFAR or IDX files.",
                root.string(), found.other_files[0].string());
    fail(
        "{} has no images. Expected a folder of JPEG or PNG files for each class, CIFAR's .bin "
        "files, or IDX files such as train-images-idx3-ubyte.gz.",
        root.string());
  }
  check_has_codecs(root);
  warn_of(listing.pictures, "image", "in no class's folder", log);
  warn_of(empty_folders, "folder", "with no JPEG or PNG images", log);
  warn_of(found.other_files, "file", "not named as JPEG or PNG", log);

  // As strings, since a path holds each of its parts too.
  const auto files = std::make_shared<const std::vector<std::string>>(found.pictures.begin(),
                                                                      found.pictures.end());
  const std::vector<Size> sizes = check_all(*files, log, check_stop);
  set.is_uniform = std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
  std::vector<int> sides(sizes.size());
  std::ranges::transform(sizes, sides.begin(),
                         [](Size size) { return std::min(size.height, size.width); });
  const auto median = sides.begin() + std::ssize(sides) / 2;
  std::ranges::nth_element(sides, median);
  set.image_size = set.is_uniform ? sizes[0] : Size{*median, *median};
  set.read = [files](std::int64_t index) { return read_image((*files)[index]); };
  return set;
}

}  // namespace rondo::images
