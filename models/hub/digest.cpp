#include "rondo/models/hub/digest.h"

#if RONDO_CURL
#include <openssl/evp.h>
#endif

#include <fmt/format.h>

#include <memory>
#include <span>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/models/hub/cache.h"

namespace rondo::hub {

#if RONDO_CURL

bool matches_etag(const std::filesystem::path& path, const std::string& etag) {
  constexpr std::size_t kSha256Digits = 64;
  const bool is_git_id = is_hex(etag, kCommitDigits);
  if (!is_git_id && !is_hex(etag, kSha256Digits)) return true;

  const auto check = [&](bool succeeded) {
    if (!succeeded) fail<Error>("OpenSSL cannot hash {}", path.string());
  };
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash(EVP_MD_CTX_new(),
                                                                     EVP_MD_CTX_free);
  check(hash && EVP_DigestInit_ex(hash.get(), is_git_id ? EVP_sha1() : EVP_sha256(), nullptr) == 1);
  File file = File::open(path);
  const std::string header = fmt::format("blob {}{}", file.size(), '\0');
  if (is_git_id) check(EVP_DigestUpdate(hash.get(), header.data(), header.size()) == 1);
  std::string buffer(std::size_t{1} << 18, '\0');
  while (const std::size_t count = file.read_some(buffer.data(), buffer.size()))
    check(EVP_DigestUpdate(hash.get(), buffer.data(), count) == 1);
  unsigned char digest[EVP_MAX_MD_SIZE];
  unsigned size = 0;
  check(EVP_DigestFinal_ex(hash.get(), digest, &size) == 1);
  return fmt::format("{:02x}", fmt::join(std::span(digest, size), "")) == etag;
}

#else

bool matches_etag(const std::filesystem::path& /*path*/, const std::string& /*etag*/) {
  throw Error("this build downloads nothing");
}

#endif

}  // namespace rondo::hub
