#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "rondo/core/error.h"
#include "rondo/models/hub/options.h"

namespace rondo::hub {

/// A failure that another try may not meet.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct Response {
  long status = 0;
  /// Names are in lower case.
  std::map<std::string, std::string> headers;

  bool ok() const { return status >= 200 && status < 300; }
  /// Empty if there is none.
  std::string header(const std::string& name) const {
    const auto found = headers.find(name);
    return found == headers.end() ? "" : found->second;
  }
};

struct Request {
  std::string url;
  /// Asks for the bytes from here on.
  std::uint64_t offset = 0;
  /// Receives the body of a successful response, piece by piece. Without it the request is a HEAD.
  std::function<void(const Response&, std::string_view piece)> receive;
  /// Sees each redirect, and returns false to make that the response.
  std::function<bool(const Response&)> follow;
};

/// Keeps its connections from one request to the next. The token goes to the endpoint's own scheme,
/// host and port, and nowhere else.
class HttpClient {
 public:
  explicit HttpClient(Options options);

  /// Throws NetworkError if no whole response arrives.
  Response send(const Request& request);

 private:
  Response send_once(const std::string& url, const Request& request, std::string& redirect);

  Options options_;
  std::shared_ptr<void> curl_;
};

}  // namespace rondo::hub
