#pragma once

namespace rondo::cli {

/// From now on, SIGINT, SIGTERM and SIGHUP are only noted, and a second one ends the process.
void catch_stop_signals();

/// The first that came, or 0.
int stop_signal();

/// As a shell reports a process that the signal ended.
constexpr int status_for_signal(int signal) { return 128 + signal; }

}  // namespace rondo::cli
