#include "rondo/tools/cli/signals.h"

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <string_view>

namespace rondo::cli {
namespace {

// `timeout` and some launchers send one signal twice: to the process, and to its group.
constexpr std::int64_t kEchoNanoseconds = 50'000'000;

std::atomic<int> first_signal = 0;
std::atomic<std::int64_t> first_time = 0;

void on_signal(int signal) {
  timespec time{};
  ::clock_gettime(CLOCK_MONOTONIC, &time);
  const std::int64_t now = time.tv_sec * 1'000'000'000 + time.tv_nsec;
  if (std::int64_t first = 0; !first_time.compare_exchange_strong(first, now)) {
    if (now - first > kEchoNanoseconds && signal != SIGHUP && signal != SIGUSR1)
      ::_exit(status_for_signal(signal));
    return;
  }
  first_signal = signal;
  constexpr std::string_view kMessage =
      "\nstopping after the step, to save the run; a second signal exits at once\n";
  const int saved = errno;
  [[maybe_unused]] const ssize_t written = ::write(STDERR_FILENO, kMessage.data(), kMessage.size());
  errno = saved;
}

}  // namespace

void catch_stop_signals() {
  struct sigaction action {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGINT, &action, nullptr);
  ::sigaction(SIGTERM, &action, nullptr);
  ::sigaction(SIGUSR1, &action, nullptr);  // mpirun passes it on, and kills nobody for it
  struct sigaction hangup {};
  ::sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) ::sigaction(SIGHUP, &action, nullptr);  // as under nohup
}

int stop_signal() { return first_signal; }

int status_after_stop() { return status_for_signal(first_signal != 0 ? stop_signal() : SIGTERM); }

}  // namespace rondo::cli
