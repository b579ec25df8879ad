// What ThreadSanitizer makes of a shared exception, with support/exception_ordering.cpp.

#ifdef __SANITIZE_THREAD__

#include <gtest/gtest.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <future>
#include <thread>
#include <utility>

namespace rondo::test {
namespace {

struct SharedError {
  int code = 7;
};

// Runs one on this thread and then the other on a second, in a way that orders no memory.
template <class First, class Second>
void one_after_the_other(const First& first, const Second& second) {
  std::atomic<bool> may_go = false;
  const std::jthread other([&] {
    while (!may_go.load(std::memory_order_relaxed)) std::this_thread::yield();
    second();
  });
  first();
  may_go.store(true, std::memory_order_relaxed);
}

// The handler's is the last reference of the caller's to go.
int take_code(std::exception_ptr& error) {
  try {
    std::rethrow_exception(std::exchange(error, nullptr));
  } catch (const SharedError& shared) {
    return shared.code;
  }
}

TEST(SharedExceptions, AreFreedByTheirLastOwnerWithNoReport) {
  std::exception_ptr mine, theirs;
  const auto read_mine = [&] { EXPECT_EQ(take_code(mine), 7); };

  mine = theirs = std::make_exception_ptr(SharedError{});
  one_after_the_other(read_mine, [&] { theirs = nullptr; });

  mine = theirs = std::make_exception_ptr(SharedError{});
  one_after_the_other(read_mine, [&] { EXPECT_EQ(take_code(theirs), 7); });

  mine = std::make_exception_ptr(SharedError{});
  std::promise<void> promise;
  promise.set_exception(mine);
  one_after_the_other(read_mine, [&] { promise = {}; });
}

TEST(SharedExceptions, OrderNothingBetweenThreadsThatDropDifferentOnes) {
  const auto race = [] {
    std::int64_t unguarded = 0;  // the sanitizer recalls only a few accesses to each 8 bytes
    std::exception_ptr mine = std::make_exception_ptr(SharedError{});
    std::exception_ptr theirs = std::make_exception_ptr(SharedError{});
    one_after_the_other(
        [&] {
          unguarded = 1;
          mine = nullptr;
        },
        [&] {
          theirs = nullptr;
          unguarded = 2;
        });
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(race(), "ThreadSanitizer: data race");
}

TEST(SharedExceptions, AreStillWatchedWhileBothOwnersHoldThem) {
  const auto race = [] {
    const std::exception_ptr error = std::make_exception_ptr(SharedError{});
    try {
      std::rethrow_exception(error);
    } catch (SharedError& shared) {
      one_after_the_other([&] { shared.code = 1; }, [&] { shared.code = 2; });
    }
    std::exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(race(), "ThreadSanitizer: data race");
}

}  // namespace
}  // namespace rondo::test

#endif
