#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace rondo {

/// The threads that `parallel_for` may use. Several threads can share one pool.
class ThreadPool {
 public:
  /// 0 means `available_processors()`.
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();

  int threads() const { return threads_; }

  /// While it lives, this thread's `parallel_for` calls use `pool`. Without one they use every
  /// processor.
  class Scope {
   public:
    explicit Scope(ThreadPool& pool);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    ThreadPool* outer_;
  };

 private:
  friend void parallel_for(std::int64_t, std::int64_t,
                           const std::function<void(std::int64_t, std::int64_t)>&);
  struct Arena;

  int threads_;
  std::unique_ptr<Arena> arena_;
};

/// How many threads this thread's `parallel_for` may use. No result may depend on it.
int parallel_threads();

/// Calls `body(begin, end)` on [0, grain), [grain, 2 grain), ... up to `count`, in any order and on
/// any threads. The pieces never depend on the number of threads, so neither does a result that is
/// combined piece by piece. Rethrows one of the body's exceptions.
void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t begin, std::int64_t end)>& body);

}  // namespace rondo
