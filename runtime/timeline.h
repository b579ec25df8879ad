#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "rondo/core/stream.h"
#include "rondo/runtime/timing.h"

namespace rondo {

/// "forward 3", or "combine" where there is no layer.
std::string label_of(const Timing& timing);

/// The timings of one call or update. Thread-safe.
class Timeline {
  struct Entry {
    Timing timing;
    Timestamp begin;
    Timestamp end;
  };

 public:
  /// If it is not `enabled`, spans only make NVTX ranges.
  explicit Timeline(bool enabled) : enabled_(enabled) {}

  bool enabled() const { return enabled_; }

  /// Times what `stream` is given from construction to destruction, in the stream's order. Begin it
  /// after the waits that the work needs, or they count too. A thread's spans must nest.
  class Span {
   public:
    Span(Timeline& timeline, Stream& stream, const std::string& track, Activity activity, int layer,
         int micro_batch, std::size_t bytes = 0);
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

    void set_flops(double flops) { entry_.timing.flops = flops; }

   private:
    Timeline& timeline_;
    Stream& stream_;
    Entry entry_;
  };

  /// Takes the timings, ordered by their beginnings. Call it once an event that was recorded after
  /// the spans has completed on each stream: it never waits, and leaves out what has not finished.
  std::vector<Timing> collect();

 private:
  bool enabled_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

}  // namespace rondo
