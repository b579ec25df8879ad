#include "rondo/models/hub/remote.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <thread>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/models/hub/cache.h"
#include "rondo/models/hub/digest.h"

namespace rondo::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMaxListingBytes = 64 << 20;
constexpr std::uint64_t kLongestWaitSeconds = 310;  // the hub counts requests over five minutes
constexpr long kPartialContent = 206;
constexpr long kBadRange = 416;

std::optional<std::uint64_t> parse_size(const std::string& text) {
  std::uint64_t size = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return size;
}

std::string unquote_etag(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return etag;
}

struct Busy : NetworkError {
  Busy(const std::string& message, std::chrono::seconds asked)
      : NetworkError(message), wait(asked) {}

  std::chrono::seconds wait;
};

// In Retry-After, or as the hub's own `RateLimit: "api";r=0;t=55` has it.
std::chrono::seconds wait_asked_for(const Response& response) {
  std::string seconds = response.header("retry-after");
  const std::string limit = response.header("ratelimit");
  if (const std::size_t at = limit.find("t=");
      seconds.empty() && response.status == 429 && at != limit.npos)
    seconds = limit.substr(at + 2, limit.find_first_not_of("0123456789", at + 2) - at - 2);
  return std::chrono::seconds(std::min(parse_size(seconds).value_or(0), kLongestWaitSeconds));
}

std::uint64_t size_so_far(const fs::path& path) {
  return fs::exists(path) ? fs::file_size(path) : 0;
}

}  // namespace

RemoteModel::RemoteModel(std::string id, const Options& options, Log log)
    : id_(std::move(id)), options_(options), log_(std::move(log)), http_(options) {}

void RemoteModel::check_status(const Response& response, const std::string& what) const {
  if (response.ok()) return;
  const std::string answer = fmt::format("the hub answered {} for {}", response.status, what);
  const std::string page = options_.endpoint + "/" + id_;
  const std::string code = response.header("x-error-code");
  RONDO_CHECK(code != "RevisionNotFound",
              "{}: it has no such branch, tag or commit; check what follows the @", answer);
  RONDO_CHECK(
      code != "GatedRepo",
      "{}: the model is gated; accept its terms at {}, and set HF_TOKEN to a token of that account",
      answer, page);
  switch (response.status) {
    case 401:
      // The hub does not tell a stranger whether a model exists.
      RONDO_CHECK(options_.token.empty(),
                  "{}: it did not accept the token; check HF_TOKEN or the token file, and the id",
                  answer);
      fail("{}: the id is misspelt, or the model is private or gated; for those, set HF_TOKEN",
           answer);
    case 403:
      fail(
          "{}: access is denied; if the model is gated, accept its terms at {}, and set HF_TOKEN "
          "to a token of that account",
          answer, page);
    case 404:
      fail("{}: it is not there; check the id, and for a private model HF_TOKEN", answer);
    default:
      if (response.status == 408 || response.status == 429 || response.status >= 500) {
        throw Busy(answer, wait_asked_for(response));
      }
      throw Error(answer);
  }
}

void RemoteModel::retry(int attempts, const std::function<void()>& action,
                        const std::function<std::uint64_t()>& progress) const {
  std::uint64_t furthest = progress ? progress() : 0;
  for (int failures = 1;; ++failures) {
    try {
      return action();
    } catch (const NetworkError& error) {
      if (progress && progress() > furthest) {
        furthest = progress();
        failures = 1;
      }
      if (failures >= attempts) throw;
      std::chrono::milliseconds pause = options_.first_pause * (1 << (failures - 1));
      if (const auto* busy = dynamic_cast<const Busy*>(&error))
        pause = std::max<std::chrono::milliseconds>(pause, busy->wait);
      if (log_.warning) {
        log_.warning(
            fmt::format("{}: {}; trying again in {} s", id_, error.what(), pause.count() / 1000));
      }
      std::this_thread::sleep_for(pause);
    }
  }
}

Revision RemoteModel::find_revision(const std::string& name, int attempts) {
  std::string escaped;
  for (const char letter : name) escaped += letter == '/' ? "%2F" : std::string(1, letter);
  std::string body;
  const Request request{.url = options_.endpoint + "/api/models/" + id_ + "/revision/" + escaped,
                        .receive = [&](const Response&, std::string_view piece) {
                          body += piece;
                          if (body.size() > kMaxListingBytes)
                            fail<Error>("the hub's list of files has no end");
                        }};
  retry(attempts, [&] {
    body.clear();
    check_status(http_.send(request), "the list of files");
  });

  Revision revision{name};
  try {
    const Json info = parse_json(body, "the hub's list of files");
    revision.commit = info.at("sha").get<std::string>();
    for (const Json& file : info.at("siblings")) {
      revision.files.insert(file.at("rfilename").get<std::string>());
    }
  } catch (const std::exception&) {
    fail<Error>("the server's answer is not a list of files; check HF_ENDPOINT and any proxy");
  }
  if (!is_plain_name(revision.commit)) fail<Error>("the hub gave no valid commit");
  if (is_hex(name, kCommitDigits) && revision.commit != name)
    fail<Error>("the hub gave the commit {} for {}; check HF_ENDPOINT", revision.commit, name);
  return revision;
}

RemoteFile RemoteModel::describe(const std::string& commit, const std::string& name) {
  RemoteFile file{name, fmt::format("{}/{}/resolve/{}/{}", options_.endpoint, id_, commit, name)};
  // A redirect to the file's store carries the hub's own tag, which names the blob.
  std::string etag;
  std::string size;
  const auto note_links = [&](const Response& response) {
    if (etag.empty()) etag = response.header("x-linked-etag");
    if (size.empty()) size = response.header("x-linked-size");
    return etag.empty() || size.empty();
  };
  retry(options_.attempts, [&] {
    const Response response = http_.send({.url = file.url, .follow = note_links});
    const bool incomplete = note_links(response);
    if (incomplete || response.status >= 400) check_status(response, name);
    if (etag.empty()) etag = response.header("etag");
    if (size.empty()) size = response.header("content-length");
  });

  file.etag = unquote_etag(etag);
  const std::optional<std::uint64_t> bytes = parse_size(size);
  if (!is_plain_name(file.etag) || !bytes)
    fail<Error>("the hub gave no valid ETag and size for {}", name);
  file.size = *bytes;
  return file;
}

void RemoteModel::download_once(const RemoteFile& file, const fs::path& partial) {
  File out = File::append(partial);
  std::uint64_t done = out.size();
  const auto start_over = [&] {
    fs::resize_file(partial, 0);
    done = 0;
  };
  const auto discard = [&](std::string_view cause) {
    start_over();
    fail<NetworkError>("{}: {}", file.name, cause);
  };
  if (done > file.size) start_over();

  bool first_piece = true;
  const auto receive = [&](const Response& response, std::string_view piece) {
    if (std::exchange(first_piece, false)) {
      if (response.status != kPartialContent) {
        start_over();  // The server ignored the range.
      } else if (!response.header("content-range").starts_with(fmt::format("bytes {}-", done))) {
        discard("the server sent another range than the one asked for");
      }
    }
    if (piece.size() > file.size - done) discard("the server sent more bytes than it announced");
    out.write(piece);
    done += piece.size();
    if (log_.download) log_.download(file.name, done, file.size);
  };
  if (done < file.size) {
    const Response response = http_.send({.url = file.url, .offset = done, .receive = receive});
    if (response.status == kBadRange) discard("the server refused to resume");
    check_status(response, file.name);
  }
  if (out.size() != file.size) {
    fail<NetworkError>("{}: received {} of {} bytes", file.name, out.size(), file.size);
  }
  if (!matches_etag(partial, file.etag)) discard("its hash is not the one that the hub announced");
  out.sync();
}

void RemoteModel::download(const RemoteFile& file, const fs::path& partial) {
  const std::uint64_t needed = file.size - std::min(file.size, size_so_far(partial));
  const std::uint64_t available = fs::space(partial.parent_path()).available;
  if (needed > available) {
    fail<Error>("{} needs {}, and {} has {} free; make room, or set HF_HUB_CACHE", file.name,
                format_bytes(needed), options_.cache.string(), format_bytes(available));
  }
  retry(
      options_.attempts, [&] { download_once(file, partial); },
      [&] { return size_so_far(partial); });
}

}  // namespace rondo::hub
