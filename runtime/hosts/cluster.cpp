#include "rondo/runtime/hosts/cluster.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <numeric>

#include "rondo/core/check.h"

namespace rondo {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

constexpr auto kWatchInterval = 20ms;
constexpr double kBeatsInTimeout = 8;
// A host that lives, but is missing from a step for so many timeouts, is stuck.
constexpr double kStuckTimeouts = 30;
// A failure is described by one of these, and then its message. An empty note is a heartbeat.
constexpr char kBadInput = 'i';
constexpr char kStopped = 's';
constexpr char kOtherFailure = 'e';
// Short enough that MPI sends it without waiting for the receiver.
constexpr std::size_t kLongestNote = 2000;

[[noreturn]] void throw_described(const std::string& description) {
  if (description.front() == kBadInput) throw InputError(description.substr(1));
  if (description.front() == kStopped) throw Cancelled(description.substr(1));
  throw Error(description.substr(1));
}

std::string machine_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

Messenger::Layout end_to_end(std::vector<int> sizes) {
  std::vector<int> offsets(sizes.size());
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), 0);
  return {std::move(sizes), std::move(offsets)};
}

}  // namespace

Cluster& Cluster::alone() {
  static Cluster cluster;  // nothing changes it
  return cluster;
}

Cluster::Cluster(std::unique_ptr<Messenger> messenger, Options options)
    : messenger_(std::move(messenger)),
      options_(std::move(options)),
      rank_(messenger_->rank()),
      size_(messenger_->size()),
      watchdog_([this](const std::stop_token& stop) { watch(stop); }) {
  const std::vector<Json> machines = gather(machine_name());
  const std::lock_guard lock(mutex_);
  for (const Json& machine : machines) machines_.push_back(machine);
}

std::string Cluster::name_of(int rank) const {
  return machines_.empty() ? fmt::format("host {}", rank)
                           : fmt::format("host {} ({})", rank, machines_[rank]);
}

// MPI makes progress only while it is asked, and asking takes a core from training. So the pauses
// grow with the wait.
void Cluster::wait(Channel channel, const std::function<bool()>& has_ended) {
  const Clock::duration longest_pause = channel == Channel::data ? 100us : 2ms;
  const bool is_limited = channel == Channel::data || (channel == Channel::control && is_stepping_);
  const double stuck_seconds = kStuckTimeouts * options_.timeout;
  const Clock::time_point start = Clock::now();
  double waited = 0;
  for (Clock::time_point last = start;;) {
    {
      const std::lock_guard lock(mutex_);
      if (!failure_.empty()) throw_described(failure_);
      try {
        if (has_ended()) return;
        if (is_limited && waited > stuck_seconds) {
          rondo::fail<Error>(
              "it has waited {:g} s for the others' part of a step. One of them is stuck, or else "
              "--host-timeout is too low.",
              stuck_seconds);
        }
      } catch (...) {
        declare_failure(describe(std::current_exception()));
        throw_described(failure_);
      }
    }
    std::this_thread::sleep_for(std::min((last - start) / 16, longest_pause));
    const Clock::time_point now = Clock::now();
    waited += std::min(1.0, Seconds(now - std::exchange(last, now)).count());  // see `watch`
  }
}

void Cluster::run(Channel channel, const std::function<Messenger::Test()>& begin) {
  Messenger::Test test;
  wait(channel, [&] {
    if (!test) test = begin();
    return test();
  });
}

void Cluster::all_to_all(Channel channel, const void* from, const Messenger::Layout& sent, void* to,
                         const Messenger::Layout& received) {
  run(channel, [&] { return messenger_->all_to_all(channel, from, sent, to, received); });
}

void Cluster::all_gather(Channel channel, void* data, const Messenger::Layout& layout) {
  run(channel, [&] { return messenger_->all_gather(channel, data, layout); });
}

// CBOR keeps every bit of a number, and paths that are not UTF-8.
std::vector<Json> Cluster::gather(const Json& own, Channel channel) {
  if (size_ == 1) return {own};
  const std::vector<std::uint8_t> bytes = Json::to_cbor(own);
  std::vector<int> sizes(size_, static_cast<int>(bytes.size()));
  all_gather(channel, sizes.data(), end_to_end(std::vector<int>(size_, sizeof(int))));
  const Messenger::Layout layout = end_to_end(sizes);
  std::vector<std::uint8_t> all(layout.offsets.back() + sizes.back());
  std::ranges::copy(bytes, all.begin() + layout.offsets[rank_]);
  all_gather(channel, all.data(), layout);
  std::vector<Json> values;
  for (int rank = 0; rank < size_; ++rank) {
    const auto first = all.begin() + layout.offsets[rank];
    values.push_back(Json::from_cbor(first, first + sizes[rank]));
  }
  return values;
}

bool Cluster::any(bool own) { return sum({own ? 1.0 : 0.0}).front() > 0; }

std::vector<double> Cluster::sum(std::vector<double> own, Channel channel) {
  if (size_ == 1) return own;
  std::vector<double> all;
  for (int rank = 0; rank < size_; ++rank) all.insert(all.end(), own.begin(), own.end());
  all_gather(channel, all.data(),
             end_to_end(std::vector(size_, static_cast<int>(own.size() * sizeof(double)))));
  std::ranges::fill(own, 0);
  for (std::size_t i = 0; i < all.size(); ++i) own[i % own.size()] += all[i];
  return own;
}

void Cluster::together(const std::function<void()>& action, Channel channel) {
  if (size_ == 1) return action();
  Json own;
  try {
    action();
  } catch (...) {
    own = describe(std::current_exception());
  }
  for (const Json& description : gather(own, channel)) {
    if (!description.is_null()) throw_described(description);
  }
}

void Cluster::on_lead(const std::function<void()>& action, Channel channel) {
  together(
      is_lead() ? action : [] {}, channel);
}

std::string Cluster::describe(const std::exception_ptr& error) const {
  char kind = kOtherFailure;
  std::string message = "an unknown error";
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& known) {
    message = known.what();
    if (dynamic_cast<const InputError*>(&known) != nullptr) kind = kBadInput;
    if (dynamic_cast<const Cancelled*>(&known) != nullptr) kind = kStopped;
  } catch (...) {  // it has no message
  }
  return kind + (message.starts_with("host ") ? message : name_of(rank_) + ": " + message);
}

void Cluster::post_to_all(const std::string& text) {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) messenger_->post(rank, text);
  }
}

void Cluster::declare_failure(const std::string& description) {
  if (!failure_.empty()) return;
  failure_ = description;
  try {
    post_to_all(description.substr(0, kLongestNote));
    for (int i = 0; i < 20; ++i) {  // so that the notes get out
      messenger_->take_note();
      std::this_thread::sleep_for(2ms);
    }
  } catch (...) {  // the others will notice the silence
  }
}

void Cluster::fail(const std::exception_ptr& error) noexcept {
  if (size_ == 1) return;
  const std::lock_guard lock(mutex_);
  declare_failure(describe(error));
}

void Cluster::leave() {
  if (size_ == 1) return;
  together([] {});
  watchdog_ = {};
  messenger_->end();
}

// Returns the description of another host's failure, if there is one.
std::string Cluster::listen(std::vector<double>& silences, double seconds) {
  for (double& silence : silences) silence += seconds;
  while (const std::optional<Messenger::Note> note = messenger_->take_note()) {
    if (!note->text.empty()) return note->text;
    silences[note->from] = 0;
  }
  if (silences[rank_] >= options_.timeout / kBeatsInTimeout) {
    post_to_all("");
    silences[rank_] = 0;
  }
  const auto longest = std::ranges::max_element(silences);
  if (*longest <= options_.timeout) return {};
  return fmt::format(
      "{}{} has not answered for {:g} s. It has died or hangs, or the network is down. --resume "
      "goes on from the last checkpoint, on any number of hosts.",
      kOtherFailure, name_of(static_cast<int>(longest - silences.begin())), options_.timeout);
}

void Cluster::watch(const std::stop_token& stop) {
  std::vector<double> silences(size_);
  std::string failure;
  for (Clock::time_point last = Clock::now(); failure.empty();) {
    std::this_thread::sleep_for(kWatchInterval);
    const std::lock_guard lock(mutex_);
    if (stop.stop_requested() || !failure_.empty()) return;
    const Clock::time_point now = Clock::now();
    try {
      // The time for which a whole job was suspended is nobody's silence.
      failure = listen(silences, std::min(Seconds(now - std::exchange(last, now)).count(),
                                          options_.timeout / kBeatsInTimeout));
    } catch (...) {
      failure = describe(std::current_exception());
    }
    if (!failure.empty()) declare_failure(failure);
  }
  try {
    throw_described(failure);
  } catch (const Cancelled&) {  // it is no failure, and the next collective says so
  } catch (const Error& error) {
    if (options_.on_failure) options_.on_failure(error);
  }
}

}  // namespace rondo
