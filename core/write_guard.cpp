#include "rondo/core/write_guard.h"

#include <cerrno>
#include <initializer_list>

namespace rondo {

WriteGuard::WriteGuard() {
  sigemptyset(&held_);
  for (const int signal : {SIGPIPE, SIGXFSZ}) sigaddset(&held_, signal);
  sigset_t before;
  pthread_sigmask(SIG_BLOCK, &held_, &before);
  for (const int signal : {SIGPIPE, SIGXFSZ}) {
    if (sigismember(&before, signal) == 1) sigdelset(&held_, signal);
  }
}

WriteGuard::~WriteGuard() {
  const int error = errno;
  const timespec no_wait{};
  while (sigtimedwait(&held_, nullptr, &no_wait) > 0 || errno == EINTR) {
  }
  pthread_sigmask(SIG_UNBLOCK, &held_, nullptr);
  errno = error;
}

}  // namespace rondo
