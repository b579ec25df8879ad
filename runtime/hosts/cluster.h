#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>

#include "rondo/core/error.h"
#include "rondo/core/json.h"
#include "rondo/runtime/hosts/messenger.h"

namespace rondo {

/// The hosts of one run, as one of them sees them. Every host makes the same collective calls on a
/// channel, in the same order. Once any host has failed or fallen silent, they all throw, so nobody
/// waits for ever. With one host they cost nothing. Thread-safe.
class Cluster {
 public:
  struct Options {
    /// Seconds for which a host may be silent.
    double timeout = 60;
    /// Told of another host's failure at once, on a thread of the cluster's.
    std::function<void(const Error&)> on_failure = {};
  };

  static Cluster& alone();
  Cluster(std::unique_ptr<Messenger> messenger, Options options);

  int rank() const { return rank_; }
  int size() const { return size_; }
  /// The one that logs, and writes the run's folder.
  bool is_lead() const { return rank_ == 0; }
  const std::string& machine_of(int rank) const { return machines_[rank]; }
  /// "host 2 (node7)".
  std::string name_of(int rank) const;

  /// Each host's, by rank.
  std::vector<Json> gather(const Json& own, Channel channel = Channel::control);
  Json from_lead(const Json& own) { return gather(is_lead() ? own : Json()).front(); }
  bool any(bool own);
  /// In the order of the ranks, so that all get the same bits.
  std::vector<double> sum(std::vector<double> own, Channel channel = Channel::control);
  /// Returns once every host's `action` has. If one throws, all do, and the cluster stays usable.
  void together(const std::function<void()>& action, Channel channel = Channel::control);
  /// The same, where only the lead acts.
  void on_lead(const std::function<void()>& action, Channel channel = Channel::control);

  void all_to_all(Channel channel, const void* from, const Messenger::Layout& sent, void* to,
                  const Messenger::Layout& received);
  void all_gather(Channel channel, void* data, const Messenger::Layout& layout);
  /// For a collective of another library's.
  void wait(Channel channel, const std::function<bool()>& has_ended);

  /// While it is, the control channel's waits are limited as the data's are. At other times a
  /// download or an export may take any time.
  void set_stepping(bool is_stepping) {
    if (size_ > 1) is_stepping_ = is_stepping;
  }

  /// This host cannot go on. It tells the others why.
  void fail(const std::exception_ptr& error) noexcept;
  /// The last collective of a run that has gone well.
  void leave();

 private:
  Cluster() = default;
  void run(Channel channel, const std::function<Messenger::Test()>& begin);
  std::string describe(const std::exception_ptr& error) const;
  void post_to_all(const std::string& text);
  void declare_failure(const std::string& description);
  std::string listen(std::vector<double>& silences, double seconds);
  void watch(const std::stop_token& stop);

  std::unique_ptr<Messenger> messenger_;
  Options options_;
  int rank_ = 0;
  int size_ = 1;
  std::vector<std::string> machines_;
  /// Held for each call of the messenger. There is none once `failure_` is set, since it might
  /// write to the buffers of a collective that was given up.
  std::mutex mutex_;
  std::string failure_;
  std::atomic<bool> is_stepping_ = false;
  std::jthread watchdog_;
};

}  // namespace rondo
