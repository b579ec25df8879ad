#pragma once

#include <csignal>

namespace rondo {

/// While it lives, this thread's writes to a closed pipe or socket, or past the file-size limit,
/// fail with an error. They would otherwise raise SIGPIPE or SIGXFSZ, which end a program by
/// default. No handler is changed, since those are the program's.
class WriteGuard {
 public:
  WriteGuard();
  WriteGuard(const WriteGuard&) = delete;
  WriteGuard& operator=(const WriteGuard&) = delete;
  ~WriteGuard();

 private:
  /// Those that the thread had not blocked itself.
  sigset_t held_{};
};

}  // namespace rondo
