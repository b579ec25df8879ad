#pragma once

#include <cstdint>
#include <memory>
#include <vector>

namespace rondo {

/// A point in a stream's work. Only `Stream::record` makes one, so there is no such thing as an
/// event that has yet to be recorded. An empty event is complete. Any thread may use one.
class Event {
 public:
  class State {
   public:
    State(const void* timeline, std::uint64_t position)
        : timeline_(timeline), position_(position) {}
    virtual ~State() = default;
    virtual void synchronize() const = 0;
    virtual bool is_complete() const = 0;

    /// Identifies the stream, for as long as this state lives.
    const void* timeline() const { return timeline_; }
    std::uint64_t position() const { return position_; }

   private:
    const void* timeline_;
    std::uint64_t position_;
  };

  Event() = default;
  explicit Event(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  /// Blocks until the work before the event is done. Throws if that work failed.
  void synchronize() const {
    if (state_) state_->synchronize();
  }
  bool is_complete() const { return !state_ || state_->is_complete(); }
  const State* state() const { return state_.get(); }

 private:
  std::shared_ptr<const State> state_;
};

/// The latest of the events added to it, for each stream.
class EventSet {
 public:
  void add(const Event& event);
  void add(const EventSet& others);

  void synchronize() const;
  /// As `synchronize`, for destructors: a stream that has failed does no more work either.
  void drain() const noexcept;
  bool is_complete() const;

  bool empty() const { return events_.empty(); }
  auto begin() const { return events_.begin(); }
  auto end() const { return events_.end(); }

 private:
  std::vector<Event> events_;
};

}  // namespace rondo
