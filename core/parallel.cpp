#include "rondo/core/parallel.h"

#include <oneapi/tbb/info.h>
#include <oneapi/tbb/parallel_for.h>
#include <oneapi/tbb/task_arena.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <utility>
#include <vector>

#include "rondo/core/system.h"

namespace rondo {
namespace {

// ThreadSanitizer cannot see the synchronisation inside a TBB that was built without it.
#ifdef __SANITIZE_THREAD__
constexpr bool kPlainThreads = true;
#else
constexpr bool kPlainThreads = false;
#endif

thread_local ThreadPool* current_pool = nullptr;

template <class Piece>
void run_on_plain_threads(std::int64_t pieces, std::int64_t threads, const Piece& piece) {
  std::atomic<std::int64_t> next = 0;
  const auto drain = [&] {
    for (std::int64_t index = next++; index < pieces; index = next++) piece(index);
  };
  std::vector<std::future<void>> helpers(std::min(pieces, threads) - 1);
  for (auto& helper : helpers) helper = std::async(std::launch::async, drain);
  drain();
  for (auto& helper : helpers) helper.get();
}

}  // namespace

struct ThreadPool::Arena : tbb::task_arena {
  using task_arena::task_arena;
};

ThreadPool::ThreadPool(int threads)
    : threads_(threads > 0 ? threads : available_processors()),
      arena_(std::make_unique<Arena>(std::min(threads_, tbb::info::default_concurrency()))) {}

ThreadPool::~ThreadPool() = default;

ThreadPool::Scope::Scope(ThreadPool& pool) : outer_(std::exchange(current_pool, &pool)) {}

ThreadPool::Scope::~Scope() { current_pool = outer_; }

int parallel_threads() {
  return current_pool != nullptr ? current_pool->threads() : tbb::info::default_concurrency();
}

void parallel_for(std::int64_t count, std::int64_t grain,
                  const std::function<void(std::int64_t, std::int64_t)>& body) {
  const std::int64_t pieces = (count + grain - 1) / grain;
  const auto piece = [&](std::int64_t index) {
    body(index * grain, std::min(count, (index + 1) * grain));
  };
  ThreadPool* pool = current_pool;
  if (pieces <= 1 || (pool != nullptr && pool->threads() == 1)) {
    for (std::int64_t index = 0; index < pieces; ++index) piece(index);
  } else if (kPlainThreads) {
    run_on_plain_threads(pieces, pool != nullptr ? pool->threads() : 2, piece);
  } else {
    // Isolated, so that a thread waiting here never takes up another caller's piece.
    const auto loop = [&] {
      tbb::this_task_arena::isolate([&] { tbb::parallel_for(std::int64_t{0}, pieces, piece); });
    };
    pool != nullptr ? pool->arena_->execute(loop) : loop();
  }
}

}  // namespace rondo
