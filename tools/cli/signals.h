#pragma once

namespace rondo::cli {

/// From now on, SIGINT, SIGTERM, SIGHUP and SIGUSR1 are only noted. A second of the first two ends
/// the process.
void catch_stop_signals();

/// The first that came, or 0.
int stop_signal();

/// As a shell reports a process that the signal ended.
constexpr int status_for_signal(int signal) { return 128 + signal; }

/// Of a run that was stopped. One that another host stopped has SIGTERM's.
int status_after_stop();

}  // namespace rondo::cli
