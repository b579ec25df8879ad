#pragma once

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace rondo::test {

struct HttpRequest {
  /// The request line and the headers.
  std::string text;

  bool is_head() const { return text.starts_with("HEAD "); }
  std::string path() const { return between(" ", " "); }
  std::string header(const std::string& name) const {
    return between("\r\n" + name + ": ", "\r\n");
  }

 private:
  std::string between(const std::string& before, const std::string& after) const {
    const std::size_t found = text.find(before);
    if (found == text.npos) return {};
    const std::size_t begin = found + before.size();
    return text.substr(begin, text.find(after, begin) - begin);
  }
};

struct HttpReply {
  int status = 200;
  /// Each ends in "\r\n".
  std::string headers;
  std::string body;
  /// The connection closes after this much of the body.
  std::size_t cut_after = std::string::npos;
};

/// Serves one request a connection on a free port of 127.0.0.1.
class LoopbackServer {
 public:
  using Handler = std::function<HttpReply(const HttpRequest&)>;

  explicit LoopbackServer(Handler handler) : handler_(std::move(handler)) {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof address;
    if (::bind(socket_, generic, size) != 0 || ::listen(socket_, 8) != 0 ||
        ::getsockname(socket_, generic, &size) != 0) {
      throw std::runtime_error("cannot listen on 127.0.0.1");
    }
    url_ = "http://127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    thread_ = std::thread([this] {
      for (int client = 0; (client = ::accept(socket_, nullptr, nullptr)) >= 0; ::close(client)) {
        serve(client);
      }
    });
  }

  ~LoopbackServer() {
    ::shutdown(socket_, SHUT_RDWR);
    thread_.join();
    ::close(socket_);
  }

  const std::string& url() const { return url_; }

  void set_handler(Handler handler) {
    const std::lock_guard lock(mutex_);
    handler_ = std::move(handler);
  }

  /// The requests since the last call.
  std::vector<HttpRequest> take_requests() {
    const std::lock_guard lock(mutex_);
    return std::exchange(requests_, {});
  }

 private:
  void serve(int client) {
    HttpRequest request;
    while (!request.text.ends_with("\r\n\r\n")) {
      std::array<char, 4096> buffer{};
      const ssize_t size = ::recv(client, buffer.data(), buffer.size(), 0);
      if (size <= 0) return;
      request.text.append(buffer.data(), size);
    }
    const std::lock_guard lock(mutex_);
    requests_.push_back(request);
    const HttpReply reply = handler_(request);
    std::string text = "HTTP/1.1 " + std::to_string(reply.status) + " Status\r\n" + reply.headers +
                       "Connection: close\r\nContent-Length: " + std::to_string(reply.body.size()) +
                       "\r\n\r\n";
    if (!request.is_head()) text += reply.body.substr(0, reply.cut_after);
    ::send(client, text.data(), text.size(), MSG_NOSIGNAL);
  }

  int socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  std::string url_;
  std::mutex mutex_;
  Handler handler_;
  std::vector<HttpRequest> requests_;
  std::thread thread_;
};

}  // namespace rondo::test
