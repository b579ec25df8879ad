#include "rondo/core/checksum.h"

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

#include "rondo/core/file.h"

namespace rondo {

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_128bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

Checksum& Checksum::add(const void* data, std::size_t bytes) {
  if (bytes > 0) XXH3_128bits_update(&state_->hash, data, bytes);
  return *this;
}

std::string Checksum::hex() const {
  const XXH128_hash_t digest = XXH3_128bits_digest(&state_->hash);
  return fmt::format("{:016x}{:016x}", digest.high64, digest.low64);
}

std::string checksum_of_file(const std::filesystem::path& path,
                             const std::function<void()>& on_progress) {
  File file = File::open(path);
  Checksum checksum;
  std::string buffer(std::size_t{1} << 18, '\0');
  while (const std::size_t count = file.read_some(buffer.data(), buffer.size())) {
    checksum.add(buffer.data(), count);
    if (on_progress) on_progress();
  }
  return checksum.hex();
}

}  // namespace rondo
