#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "rondo/core/parameter.h"
#include "rondo/core/random.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/core/value.h"

namespace rondo {

class BufferState;
class ParameterBlock;
class SparseGradient;
class Tape;

/// A block of parameters as one visit has it.
struct Binding {
  const ParameterBlock* block = nullptr;
  Tensor weights;
  /// The fp32 sum that backward adds into. Absent if no gradient is wanted.
  Tensor gradient;
  /// In its place, for a layer that runs on the host.
  SparseGradient* sparse_gradient = nullptr;
  /// The block's parameters that were frozen when the call was made. Their own flags may have
  /// changed since.
  std::span<const Parameter> frozen;
};

/// A buffer as one pass has it.
struct BufferBinding {
  const BufferState* buffer = nullptr;
  Tensor value;
  /// Another layer has it too, so their changes would have no order.
  bool is_shared = false;
  bool changed = false;
};

/// What a layer's `forward` can see and leave behind, beside its input and output.
struct PassState {
  int micro_batch = 0;
  int micro_batches = 1;
  std::vector<BufferBinding> buffers;
  /// See this_pass::save_for_recompute. A recomputation starts with them all.
  Value::List saved;
  std::size_t saves_so_far = 0;
  /// The same for what `attention` makes of long rows, which it saves only if it may.
  Value::List saved_attention;
  std::size_t attentions_so_far = 0;
  bool saves_attention = false;
  /// The layer may run other ops when it is recomputed, so none can be skipped by count.
  bool asked_if_recomputing = false;
};

/// The arithmetic of some kernels.
struct FlopCount {
  double all = 0;
  /// The part that fp16 accumulation applies to, whether or not it is on.
  double fp16 = 0;

  FlopCount& operator+=(const FlopCount& other) {
    all += other.all;
    fp16 += other.fp16;
    return *this;
  }
};

/// Takes what a kernel throws on a CPU stream's thread. The stream then goes on.
using KernelErrorHandler = std::function<void(const std::exception_ptr&)>;

/// Where the ops on this thread run, for as long as it lives. Contexts nest. Because a layer finds
/// its weights here and not in itself, it can run on two devices at once.
class Context {
 public:
  struct Options {
    std::span<const Binding> bindings;
    /// Where ops record their gradients, if anywhere.
    Tape* tape = nullptr;
    RandomKey random_key;
    /// Makes this a recomputation of a forward pass that had this many save points. Kernels after
    /// the last are not launched, since backward needs nothing that they compute.
    std::optional<int> recompute_save_points;
    /// Whether dropout drops.
    bool is_training = false;
    /// The gradient that `Tape::backward(loss)` starts from.
    float loss_scale = 1;
    PassState* pass = nullptr;
    /// Without one, a kernel that throws breaks its stream for good.
    std::shared_ptr<const KernelErrorHandler> on_kernel_error;
    /// See RuntimeOptions::fp16_accumulation.
    bool fp16_accumulation = false;
    /// Products of a few rows may take a quicker way, so a row's bits depend on how many there are.
    bool is_decoding = false;
  };

  Context(Stream& stream, Allocator& allocator, const Options& options);
  Context(Stream& stream, Allocator& allocator) : Context(stream, allocator, Options{}) {}
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  ~Context();

  /// Throws outside any context.
  static Context& current();
  /// The host is about to look at a tensor. If that is in a pass, whatever follows may depend on
  /// what it sees, so a recomputation must get this far.
  static void note_host_read();

  Stream& stream() const { return stream_; }
  Allocator& allocator() const { return allocator_; }
  const Options& options() const { return options_; }
  Tape* tape() const { return options_.tape; }
  bool is_training() const { return options_.is_training; }
  float loss_scale() const { return options_.loss_scale; }
  const Binding& binding(const ParameterBlock& block) const;

  /// A new key for each draw. A recomputation gets the same ones again.
  RandomKey next_random_key() { return options_.random_key.child(draws_++); }

  bool is_recomputing() const { return options_.recompute_save_points.has_value(); }
  /// Says that backward may need whatever has been launched so far.
  void mark_save_point() { ++save_points_; }
  int save_points() const { return save_points_; }
  bool skips_kernels() const {
    return is_recomputing() && save_points_ >= *options_.recompute_save_points;
  }

  /// Of the kernels launched in this context.
  const FlopCount& flops() const { return flops_; }
  void count_flops(const FlopCount& flops) { flops_ += flops; }

 private:
  Stream& stream_;
  Allocator& allocator_;
  Options options_;
  Context* outer_;
  std::uint64_t draws_ = 0;
  int save_points_ = 0;
  FlopCount flops_;
};

/// An uninitialised tensor on the current context's device, valid on its stream.
Tensor empty(Shape shape, DType dtype);

/// A copy there of a tensor that is there or on the host. A host tensor must be ready.
Tensor copy_here(const Tensor& tensor);

/// Throws, naming `op`, unless each defined tensor is on the current context's device.
void check_resident(std::string_view op, std::initializer_list<const Tensor*> tensors);

}  // namespace rondo
