#pragma once

#include <filesystem>
#include <string>

#include "rondo/tools/images/image.h"

// All that needs libjpeg, libpng or zlib. A build without them throws InputError instead.

namespace rondo::images {

/// Throws unless this build can decode the images in `folder`.
void check_has_codecs(const std::filesystem::path& folder);

/// A JPEG or PNG file, whatever its name says, turned upright and without its alpha. Throws
/// InputError, with the path and the cause.
Image read_image(const std::filesystem::path& file);
/// The size of what `read_image` gives. It finds the same faults, and is quicker.
Size check_image(const std::filesystem::path& file);

/// A file's bytes, which are unpacked if it is gzipped.
std::string read_unpacked(const std::filesystem::path& file);

}  // namespace rondo::images
