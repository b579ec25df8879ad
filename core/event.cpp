#include "rondo/core/event.h"

#include <algorithm>

namespace rondo {

void EventSet::add(const Event& event) {
  if (event.state() == nullptr) return;
  for (Event& held : events_) {
    if (held.state()->timeline() != event.state()->timeline()) continue;
    if (held.state()->position() < event.state()->position()) held = event;
    return;
  }
  events_.push_back(event);
}

void EventSet::add(const EventSet& others) {
  for (const Event& event : others) add(event);
}

void EventSet::synchronize() const {
  for (const Event& event : events_) event.synchronize();
}

void EventSet::drain() const noexcept {
  for (const Event& event : events_) {
    try {
      event.synchronize();
    } catch (...) {  // whoever waits for the stream's results is told
    }
  }
}

bool EventSet::is_complete() const {
  return std::all_of(begin(), end(), [](const Event& event) { return event.is_complete(); });
}

}  // namespace rondo
