#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace rondo {

/// Each has its own order of collectives, which one thread of every host issues.
enum class Channel { control, saving, data };

/// MPI, as far as Rondo uses it. Nothing here blocks, and calls never overlap.
class Messenger {
 public:
  /// Where in a buffer each rank's bytes lie.
  struct Layout {
    std::vector<int> sizes;
    std::vector<int> offsets;
  };
  /// Makes progress, and says whether the collective has ended. Until then, its buffers and layouts
  /// must stay.
  using Test = std::function<bool()>;
  struct Note {
    int from;
    std::string text;
  };

  virtual ~Messenger() = default;
  virtual int rank() const = 0;
  virtual int size() const = 0;

  virtual Test all_to_all(Channel channel, const void* from, const Layout& sent, void* to,
                          const Layout& received) = 0;
  /// In place.
  virtual Test all_gather(Channel channel, void* data, const Layout& layout) = 0;

  virtual void post(int to, const std::string& text) = 0;
  virtual std::optional<Note> take_note() = 0;

  /// All hosts have ended in good order. Otherwise MPI is not shut down, which would wait for them.
  virtual void end() = 0;
};

}  // namespace rondo

/// The MPI plug-in's entry. The caller owns the result.
extern "C" __attribute__((visibility("default"))) rondo::Messenger* rondo_open_mpi_1();
