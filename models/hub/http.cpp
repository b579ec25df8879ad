#include "rondo/models/hub/http.h"

#if RONDO_CURL
#include <curl/curl.h>
#endif

#include <algorithm>
#include <array>
#include <cctype>
#include <exception>
#include <new>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/write_guard.h"

namespace rondo::hub {

#if RONDO_CURL
namespace {

constexpr long kConnectSeconds = 10;

/// "https://host:port/". The slash keeps a longer host or port from matching it.
std::string origin_of(const std::string& url) {
  return url.substr(0, url.find('/', url.find("://") + 3)) + '/';
}

/// What libcurl's callbacks share. No exception may pass through them.
struct Transfer {
  CURL* curl;
  const Request& request;
  Response response;
  std::exception_ptr error;

  void on_header(std::string_view line) {
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &response.status);
    if (line.starts_with("HTTP/")) response.headers.clear();
    const std::size_t colon = line.find(':');
    const std::size_t begin = line.find_first_not_of(" \t\r\n", colon + 1);
    if (colon == line.npos || begin == line.npos) return;
    std::string name(line.substr(0, colon));
    for (char& c : name) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
    response.headers[name] = line.substr(begin, line.find_last_not_of(" \t\r\n") + 1 - begin);
  }

  void on_body(std::string_view piece) {
    if (response.ok() && !piece.empty()) request.receive(response, piece);
  }

  template <void (Transfer::*Handler)(std::string_view)>
  static std::size_t callback(char* data, std::size_t /*one*/, std::size_t size, void* self) {
    auto& transfer = *static_cast<Transfer*>(self);
    try {
      (transfer.*Handler)({data, size});
      return size;
    } catch (...) {
      transfer.error = std::current_exception();
      return 0;
    }
  }
};

void close_connections(CURL* curl) {
  const WriteGuard guard;  // TLS says goodbye, perhaps to nobody
  curl_easy_cleanup(curl);
}

}  // namespace

HttpClient::HttpClient(Options options)
    : options_(std::move(options)), curl_(curl_easy_init(), close_connections) {
  if (!curl_) throw std::bad_alloc();
  const std::string& token = options_.token;
  RONDO_CHECK(std::all_of(token.begin(), token.end(), [](char c) { return c > ' ' && c <= '~'; }),
              "the Hugging Face token has a space, a line break or another odd character in it; "
              "check HF_TOKEN or the token file");
}

Response HttpClient::send_once(const std::string& url, const Request& request,
                               std::string& redirect) {
  CURL* curl = curl_.get();
  Transfer transfer{curl, request};
  std::array<char, CURL_ERROR_SIZE> reason{};
  const std::string range = fmt::format("{}-", request.offset);

  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  curl_easy_setopt(curl, CURLOPT_NOBODY, request.receive ? 0L : 1L);
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "rondo");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, 512L * 1024);
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, static_cast<long>(options_.stall_timeout.count()));
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, &Transfer::callback<&Transfer::on_header>);
  curl_easy_setopt(curl, CURLOPT_HEADERDATA, &transfer);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &Transfer::callback<&Transfer::on_body>);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  if (request.offset > 0) curl_easy_setopt(curl, CURLOPT_RANGE, range.c_str());
  if (!options_.ca_bundle.empty())
    curl_easy_setopt(curl, CURLOPT_CAINFO, options_.ca_bundle.c_str());
  if (!options_.token.empty() && url.starts_with(origin_of(options_.endpoint))) {
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, options_.token.c_str());
  }

  // With CURLOPT_NOSIGNAL, libcurl leaves handlers alone, and so SIGPIPE to its caller.
  const WriteGuard guard;
  const CURLcode code = curl_easy_perform(curl);
  const char* location = nullptr;
  curl_easy_getinfo(curl, CURLINFO_REDIRECT_URL, &location);
  redirect = location != nullptr ? location : "";
  curl_easy_reset(curl);  // Forgets the token and the pointers to locals, but not the connections.

  if (transfer.error) std::rethrow_exception(transfer.error);
  const char* cause = reason[0] != '\0' ? reason.data() : curl_easy_strerror(code);
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    fail<Error>("{}; SSL_CERT_FILE must name a file of certificates to trust, or be unset", cause);
  }
  if (code != CURLE_OK) throw NetworkError(cause);
  return std::move(transfer.response);
}

#else

HttpClient::HttpClient(Options options) : options_(std::move(options)) {}

Response HttpClient::send_once(const std::string&, const Request&, std::string&) {
  throw Error("this build has no libcurl");
}

#endif

Response HttpClient::send(const Request& request) {
  constexpr int kMaxRedirects = 10;
  std::string url = request.url;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    std::string next;
    Response response = send_once(url, request, next);
    if (next.empty() || (request.follow && !request.follow(response))) return response;
    if (!next.starts_with("https://") &&
        !(next.starts_with("http://") && url.starts_with("http://"))) {
      fail<Error>("the server redirects to an address that is not https");
    }
    url = std::move(next);
  }
  fail<Error>("the server redirects more than {} times", kMaxRedirects);
}

}  // namespace rondo::hub
