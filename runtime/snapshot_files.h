#pragma once

#include <map>
#include <optional>

#include "rondo/core/error.h"
#include "rondo/core/json.h"
#include "rondo/core/range.h"
#include "rondo/core/safetensors.h"

// A snapshot's tensors on the disk. One host writes them whole, and each of several its own pieces.
// Any number of hosts reads either kind. docs/runs.md has the format.

namespace rondo {

/// A snapshot's files are unreadable, or are not as they were written.
class DamagedSnapshot : public InputError {
 public:
  using InputError::InputError;
};

/// Only the record of a snapshot in pieces has this key, with the parameters' shapes.
constexpr const char* kShapes = "shapes";

struct SnapshotFiles {
  std::string weights;
  std::string optimizer;
};
SnapshotFiles snapshot_files(std::optional<int> host);

TensorSource piece_of(TensorSource whole, Range part);

/// Returns the file's checksum. Calls `on_read` before the sync, once it needs the sources no more.
std::string write_summed(const std::filesystem::path& file, std::vector<TensorSource> sources,
                         const std::function<void()>& on_read);

/// Takes the `wanted` elements of a tensor.
struct Sink {
  DType dtype;
  Shape shape;
  Range wanted;
  std::function<void(std::int64_t first, std::int64_t count, const void* from)> write;
};
using Sinks = std::map<std::string, Sink>;

/// Throws DamagedSnapshot, or another InputError if the files and the sinks differ in a tensor.
void read_snapshot(const std::filesystem::path& folder, const Json& record, const Sinks& sinks);

/// The master weights in fp32 and the buffers, whole and under their own names. It verifies their
/// files first.
std::vector<TensorSource> weights_in_snapshot(const std::filesystem::path& folder,
                                              const Json& record);

}  // namespace rondo
