#include "rondo/tools/images/codecs.h"

#include <algorithm>
#include <csetjmp>
#include <cstdio>
#include <cstring>
#include <memory>

#if RONDO_IMAGES
#include <jpeglib.h>
#include <png.h>
#include <zlib.h>
// It reads jpeglib.h's settings.
#include <jerror.h>
#endif

#include "rondo/core/check.h"
#include "rondo/core/file.h"

namespace rondo::images {
namespace {

namespace fs = std::filesystem;
using namespace std::string_view_literals;

constexpr std::string_view kGzipMagic = "\x1f\x8b";

#if RONDO_IMAGES

// About where Pillow draws the line. A damaged header could otherwise ask for terabytes.
constexpr std::int64_t kMostPixels = 180'000'000;
constexpr const char* kCutShort = "the file is cut short";

struct Decoded {
  Image image;
  /// As the file declares it.
  Size size;
  int orientation = 1;
};

void check_size(Size size) {
  RONDO_CHECK(size.area() <= kMostPixels, "it declares {} x {} pixels, and the limit is {} million",
              size.width, size.height, kMostPixels / 1'000'000);
}

// Looks in the first directory of an EXIF block. What is malformed means upright.
int orientation_in(const std::uint8_t* exif, std::size_t size) {
  constexpr std::size_t kOrientationTag = 0x112;
  constexpr std::size_t kEntryBytes = 12;
  const auto number = [&](std::size_t at, std::size_t bytes) {
    std::size_t value = 0;
    for (std::size_t i = 0; i < bytes && at + bytes <= size; ++i)
      value = value << 8 | exif[at + (exif[0] == 'M' ? i : bytes - 1 - i)];
    return value;
  };
  const std::size_t directory = number(4, 4);
  for (std::size_t i = 0; i < number(directory, 2); ++i) {
    const std::size_t entry = directory + 2 + i * kEntryBytes;
    if (number(entry, 2) == kOrientationTag) return static_cast<int>(number(entry + 8, 2));
  }
  return 1;
}

// JPEG files hold the inks' complements, as Photoshop wrote them.
Image rgb_of_cmyk(const Image& inks) {
  Image rgb(inks.size, 3);
  for (std::int64_t i = 0; i < inks.size.area(); ++i) {
    const std::uint8_t* ink = &inks.pixels[4 * i];
    for (int channel = 0; channel < 3; ++channel)
      rgb.pixels[3 * i + channel] = (ink[channel] * ink[3] + 127) / 255;
  }
  return rgb;
}

// Both libraries leave by longjmp, so all that has a destructor is a member of its decoder.
class JpegDecoder {
 public:
  JpegDecoder() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = leave;
    errors_.emit_message = weigh_warning;
  }
  JpegDecoder(const JpegDecoder&) = delete;
  JpegDecoder& operator=(const JpegDecoder&) = delete;
  ~JpegDecoder() { jpeg_destroy_decompress(&jpeg_); }

  /// A `thumbnail` has an eighth of the size, for which every byte is still decoded.
  Decoded decode(std::string_view bytes, bool thumbnail) {
    if (setjmp(exit_) != 0) {
      RONDO_CHECK(errors_.msg_code != JWRN_JPEG_EOF, "{}", kCutShort);
      fail("it cannot be decoded as a JPEG ({})", +message_);
    }
    jpeg_create_decompress(&jpeg_);
    jpeg_mem_src(&jpeg_, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
    jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg_, TRUE);
    result_.size = {static_cast<int>(jpeg_.image_height), static_cast<int>(jpeg_.image_width)};
    check_size(result_.size);
    RONDO_CHECK(jpeg_.out_color_space != JCS_UNKNOWN, "it has {} channels of no known meaning",
                jpeg_.num_components);
    read_orientation();
    jpeg_.scale_denom = thumbnail ? 8 : 1;
    jpeg_start_decompress(&jpeg_);
    Image& image = result_.image;
    image = Image({static_cast<int>(jpeg_.output_height), static_cast<int>(jpeg_.output_width)},
                  jpeg_.output_components);
    while (jpeg_.output_scanline < jpeg_.output_height) {
      JSAMPROW row = image.at(jpeg_.output_scanline);
      jpeg_read_scanlines(&jpeg_, &row, 1);
    }
    if (jpeg_.out_color_space == JCS_CMYK) image = rgb_of_cmyk(image);
    return std::move(result_);
  }

 private:
  static void leave(j_common_ptr jpeg) {
    auto& self = *static_cast<JpegDecoder*>(jpeg->client_data);
    jpeg->err->format_message(jpeg, self.message_);
    std::longjmp(self.exit_, 1);
  }

  // After these the library would make pixels up. Others, such as of stray bytes, are harmless.
  static void weigh_warning(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    if (code == JWRN_JPEG_EOF || code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE ||
        code == JWRN_MUST_RESYNC) {
      leave(jpeg);
    }
  }

  void read_orientation() {
    constexpr std::string_view kExif = "Exif\0\0"sv;
    for (const auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view text(reinterpret_cast<const char*>(marker->data), marker->data_length);
      if (!text.starts_with(kExif)) continue;
      result_.orientation = orientation_in(marker->data + kExif.size(), text.size() - kExif.size());
      return;
    }
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  std::jmp_buf exit_{};
  char message_[JMSG_LENGTH_MAX] = {};
  Decoded result_;
};

class PngDecoder {
 public:
  PngDecoder() {
    if (info_ == nullptr) throw std::bad_alloc();
  }
  PngDecoder(const PngDecoder&) = delete;
  PngDecoder& operator=(const PngDecoder&) = delete;
  ~PngDecoder() { png_destroy_read_struct(&png_, &info_, nullptr); }

  Decoded decode(std::string_view bytes) {
    unread_ = bytes;
    if (setjmp(png_jmpbuf(png_)) != 0) {
      RONDO_CHECK(std::strcmp(message_, kCutShort) != 0, "{}", kCutShort);
      fail("it cannot be decoded as a PNG ({})", +message_);
    }
    png_set_read_fn(png_, this, read);
    png_read_info(png_, info_);
    result_.size = {static_cast<int>(png_get_image_height(png_, info_)),
                    static_cast<int>(png_get_image_width(png_, info_))};
    check_size(result_.size);
    png_set_expand(png_);  // palettes, and grey of under 8 bits
    png_set_strip_16(png_);
    png_set_strip_alpha(png_);
    png_set_interlace_handling(png_);
    png_read_update_info(png_, info_);
    result_.image = Image(result_.size, png_get_channels(png_, info_));
    for (int row = 0; row < result_.size.height; ++row) rows_.push_back(result_.image.at(row));
    png_read_image(png_, rows_.data());
    png_read_end(png_, info_);
    png_uint_32 size = 0;
    png_bytep exif = nullptr;
    if (png_get_eXIf_1(png_, info_, &size, &exif) != 0)
      result_.orientation = orientation_in(exif, size);
    return std::move(result_);
  }

 private:
  static void read(png_structp png, png_bytep out, std::size_t count) {
    std::string_view& unread = static_cast<PngDecoder*>(png_get_io_ptr(png))->unread_;
    if (count > unread.size()) png_error(png, kCutShort);
    unread.remove_prefix(unread.copy(reinterpret_cast<char*>(out), count));
  }

  static void leave(png_structp png, png_const_charp message) {
    auto& self = *static_cast<PngDecoder*>(png_get_error_ptr(png));
    std::snprintf(self.message_, sizeof(self.message_), "%s", message);
    png_longjmp(png, 1);
  }

  static void ignore(png_structp /*png*/, png_const_charp /*warning*/) {}

  char message_[200] = {};
  png_structp png_ = png_create_read_struct(PNG_LIBPNG_VER_STRING, this, leave, ignore);
  png_infop info_ = png_create_info_struct(png_);
  std::string_view unread_;
  std::vector<png_bytep> rows_;
  Decoded result_;
};

// What else turns up under a picture's name, such as after a download.
std::string_view what_it_is(std::string_view bytes) {
  constexpr std::pair<std::string_view, std::string_view> kKinds[] = {
      {"GIF8", "a GIF"},
      {"RIFF", "a WebP"},
      {"BM", "a BMP"},
      {"II*", "a TIFF"},
      {"MM\0*"sv, "a TIFF"},
      {"<", "a web page or other markup"},
      {"version https://git-lfs", "a Git LFS pointer"}};
  if (bytes.empty()) return "empty";
  if (bytes.find("ftyp") == 4) return "a HEIC or an AVIF";
  for (const auto& [magic, kind] : kKinds) {
    if (bytes.starts_with(magic)) return kind;
  }
  return "of an unknown kind";
}

Decoded decode(const fs::path& file, bool thumbnail) {
  std::error_code error;
  RONDO_CHECK(fs::is_regular_file(file, error), "{}: {}", file.string(),
              fs::is_symlink(file, error) ? "it is a link that leads to no file"
              : fs::exists(file, error)   ? "it is no plain file"
                                          : "it is no longer there");
  const std::string bytes = read_file(file);
  try {
    if (bytes.starts_with("\xff\xd8")) return JpegDecoder().decode(bytes, thumbnail);
    if (bytes.starts_with("\x89PNG")) return PngDecoder().decode(bytes);
    fail("it is {}, not a JPEG or a PNG", what_it_is(bytes));
  } catch (const InputError& cause) {
    fail("{}: {}", file.string(), cause.what());
  }
}

std::string gunzip(std::string packed, const fs::path& file) {
  constexpr int kWithGzipHeader = 16 + MAX_WBITS;
  constexpr std::size_t kChunk = 1 << 20;
  z_stream stream{};
  if (inflateInit2(&stream, kWithGzipHeader) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_stream*)> guard(&stream, inflateEnd);
  std::string bytes;
  for (std::size_t taken = 0;;) {
    const std::size_t offered = std::min(kChunk, packed.size() - taken);
    bytes.resize(bytes.size() + kChunk);
    stream.next_in = reinterpret_cast<Bytef*>(packed.data() + taken);
    stream.avail_in = offered;
    stream.next_out = reinterpret_cast<Bytef*>(bytes.data() + bytes.size() - kChunk);
    stream.avail_out = kChunk;
    const int status = inflate(&stream, Z_NO_FLUSH);
    RONDO_CHECK(status == Z_OK || status == Z_STREAM_END,
                "{} cannot be unpacked: {}. Fetch it again.", file.string(),
                stream.msg != nullptr ? stream.msg : kCutShort);
    taken += offered - stream.avail_in;
    bytes.resize(bytes.size() - stream.avail_out);
    if (status == Z_OK) continue;
    if (!std::string_view(packed).substr(taken).starts_with(kGzipMagic)) return bytes;
    inflateReset(&stream);  // several members follow each other
  }
}

#else

[[noreturn]] void lack_codecs(const fs::path& path) {
  fail(
      "{}: this build reads no JPEG, PNG or gzip files. Rebuild with RONDO_IMAGES=ON, or give "
      "CIFAR binaries or unpacked IDX files.",
      path.string());
}

std::string gunzip(const std::string& /*packed*/, const fs::path& file) { lack_codecs(file); }

#endif

}  // namespace

#if RONDO_IMAGES

void check_has_codecs(const fs::path& /*folder*/) {}

Image read_image(const fs::path& file) {
  Decoded decoded = decode(file, /*thumbnail=*/false);
  return orient(std::move(decoded.image), decoded.orientation);
}

Size check_image(const fs::path& file) {
  const Decoded decoded = decode(file, /*thumbnail=*/true);
  const bool is_sideways = decoded.orientation >= 5 && decoded.orientation <= 8;
  return is_sideways ? Size{decoded.size.width, decoded.size.height} : decoded.size;
}

#else

void check_has_codecs(const fs::path& folder) { lack_codecs(folder); }
Image read_image(const fs::path& file) { lack_codecs(file); }
Size check_image(const fs::path& file) { lack_codecs(file); }

#endif

std::string read_unpacked(const fs::path& file) {
  std::string bytes = read_file(file);
  if (bytes.starts_with(kGzipMagic)) return gunzip(std::move(bytes), file);
  return bytes;
}

}  // namespace rondo::images
