#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

namespace rondo {

/// A first-in, first-out queue from any threads to one consumer.
template <class Item>
class WorkQueue {
 public:
  void push(Item item) {
    const std::lock_guard lock(mutex_);
    items_.push_back(std::move(item));
    changed_.notify_one();
  }

  /// Blocks for the next item. Empty once the queue is closed and drained.
  std::optional<Item> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return closed_ || !items_.empty(); });
    if (items_.empty()) return std::nullopt;
    std::optional<Item> item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  /// A copy of the item that `pop` would return, if it is there already.
  std::optional<Item> peek() {
    const std::lock_guard lock(mutex_);
    return items_.empty() ? std::nullopt : std::optional<Item>(items_.front());
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
  bool closed_ = false;
};

}  // namespace rondo
