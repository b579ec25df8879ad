// The owners of an exception are counted inside libstdc++, where ThreadSanitizer cannot see. It
// would report a race whenever a worker frees an error that the caller has read. These stand in
// front of the library's two ways to give an exception up, and tell it the order that the count
// gives, and no more. A suppression would hide true races on exceptions too.

#ifdef __SANITIZE_THREAD__

#include <cxxabi.h>
#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <exception>
#include <mutex>

extern "C" void AnnotateIgnoreSyncBegin(const char* file, int line);
extern "C" void AnnotateIgnoreSyncEnd(const char* file, int line);

namespace {

// A lock from which the sanitizer learns no order. Recursive, since exceptions nest.
class UnseenMutex {
 public:
  void lock() {
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    mutex_.lock();
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  }
  void unlock() {
    AnnotateIgnoreSyncBegin(__FILE__, __LINE__);
    mutex_.unlock();
    AnnotateIgnoreSyncEnd(__FILE__, __LINE__);
  }

 private:
  std::recursive_mutex mutex_;
};

// Keeps the annotations in the order of the decrements.
constinit UnseenMutex owner_count_mutex;

struct Originals {
  void (*release)(std::exception_ptr*) = reinterpret_cast<decltype(release)>(
      dlsym(RTLD_NEXT, "_ZNSt15__exception_ptr13exception_ptr10_M_releaseEv"));
  void (*end_catch)() = reinterpret_cast<decltype(end_catch)>(dlsym(RTLD_NEXT, "__cxa_end_catch"));
};

const Originals& originals() {
  static const Originals found;
  return found;
}

// Before there are threads, which that first call would order.
[[maybe_unused]] const Originals& found_at_start = originals();

}  // namespace

void std::exception_ptr::_M_release() noexcept {
  if (_M_exception_object == nullptr) return;
  const std::lock_guard lock(owner_count_mutex);
  __tsan_acquire(_M_exception_object);
  __tsan_release(_M_exception_object);
  originals().release(this);
}

extern "C" void __cxxabiv1::__cxa_end_catch() {
  // Outlives the handler's own reference, so that the function above has the last word.
  const std::exception_ptr handled = std::current_exception();
  originals().end_catch();
}

#endif
