#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "rondo/core/module.h"
#include "rondo/core/packed_weights.h"
#include "rondo/core/range.h"
#include "rondo/core/signals.h"

namespace rondo {

/// The loss scale that a gradient was made with.
using GradientScale = std::shared_future<float>;

/// Parameters that lie side by side in host memory, and are uploaded, downloaded and updated as
/// one. Each array has one dimension, is zero between parameters, and is allocated on first use.
/// Thread-safe, but for the arrays' elements.
///
/// Queued work books the arrays that it will use, giving the signal of its end, and is told what to
/// wait for. So work on a block takes effect in the order asked for, with no global barrier, and
/// which array plays which part is known long before the work runs.
class ParameterBlock {
 public:
  ParameterBlock(DType dtype, std::int64_t elements, std::shared_ptr<std::mutex> booking_mutex)
      : dtype_(dtype), elements_(elements), booking_mutex_(std::move(booking_mutex)) {}
  /// Before any array is used: keeps them all in files in `folder`; see allocate_file_pages.
  void map_in(const std::filesystem::path& folder) { folder_ = folder; }

  DType dtype() const { return dtype_; }
  std::int64_t elements() const { return elements_; }
  /// The elements that this host updates. It has masters and optimizer state for no others. Set it
  /// before any array is used.
  Range owned() const { return owned_; }
  void own(Range range) { owned_ = range; }

  /// The newest weights, once `wait_for_update` has returned.
  Tensor weights();
  /// For a bf16 block: the int16 halves that make its weights fp32 masters; see SplitFloat.
  const Tensor& low_bits() { return array(low_bits_, DType::int16); }
  /// For an fp16 block: fp32 weights, of the parameters with `has_master`.
  const Tensor& master() { return array(master_, DType::fp32); }
  /// The last gradient that was booked, as it is stored.
  Tensor gradient();

  void wait_for_update();
  /// Calls `write`, which changes `count` of `weights()` from `first` on, when no booked work uses
  /// them any more. All later work sees the change.
  void overwrite(std::int64_t first, std::int64_t count, const std::function<void()>& write);
  /// An unscaled fp32 copy of part of the last gradient, once it is complete.
  Tensor read_gradient(std::int64_t first, const Shape& shape);

  /// Held from booking some work's first block until it is queued, so that all blocks and queues
  /// agree on its place. Blocks that were laid out together have the same.
  std::mutex& booking_mutex() const { return *booking_mutex_; }

  /// It then reads as zero, until another is booked.
  void forget_gradient();

  struct WeightsBooking {
    Tensor weights;
    Signals after;
    /// The same for the same values. The block lets go of it when nobody can book them any more.
    std::shared_ptr<const void> version;
  };
  /// With `may_lag`, the weights from before the last update if that one lags.
  WeightsBooking book_weights(bool may_lag, const Signal& done);

  struct GradientRequest {
    /// Add to the last gradient, in place of starting from zero.
    bool continues = false;
    /// Whether fp32 sums are stored on the way, and whether they also end as such.
    bool stores_sums = false;
    bool ends_in_fp32 = false;
    GradientScale scale;
  };
  struct GradientBooking {
    Tensor gradient;
    /// The same memory as fp32, if sums are stored.
    Tensor sums;
    /// What to continue from, if anything. It may be the same memory too.
    Tensor earlier;
    GradientScale earlier_scale;
    Signals after;
  };
  GradientBooking book_gradient(const GradientRequest& request, const Signal& done);

  struct UpdateBooking {
    Tensor weights;
    Tensor gradient;
    GradientScale scale;
    /// Must be written even if the update is skipped, unless it is `weights`.
    Tensor new_weights;
    Signals after;
    /// It lags, yet the next step's gradient must wait for it.
    bool holds_up_gradient = false;
  };
  /// Takes the memory that `book_update` needs, which then cannot fail for want of it.
  void reserve_update(bool lags);
  /// An update that `lags` leaves the weights before it for training to read, and writes over the
  /// gradient that it consumes. So three arrays take turns.
  UpdateBooking book_update(bool lags, const Signal& done);
  /// Training reads the newest weights from now on.
  void catch_up();

  /// Whoever gathers the block's gradient for a step that has yet to be asked for, while it lives.
  std::shared_ptr<void> gatherer() const;
  void set_gatherer(const std::shared_ptr<void>& gatherer);

 private:
  /// An array, and the booked work that uses it.
  struct Booked {
    Tensor tensor;
    Signals writer;
    Signals readers;
    std::shared_ptr<const void> version;

    Signals read(const Signal& done);
    Signals write(const Signal& done);
  };

  Tensor allocate_array(DType dtype) const;
  const Tensor& array(Tensor& slot, DType dtype);
  Booked& newest();
  Booked take_spare();
  void retire_lagging();

  std::filesystem::path folder_;
  DType dtype_;
  std::int64_t elements_;
  Range owned_{0, elements_};
  std::shared_ptr<std::mutex> booking_mutex_;
  mutable std::mutex mutex_;
  Booked weights_;
  Booked lagging_;
  Booked gradient_;
  Booked spare_;
  DType gradient_dtype_ = dtype_;  // its array may be wider
  GradientScale gradient_scale_;
  bool gradient_is_forgotten_ = false;
  Tensor low_bits_;
  Tensor master_;
  std::weak_ptr<void> gatherer_;
};

/// Where a parameter lies, or several that are fused.
struct Placement {
  std::int64_t elements = 0;
  std::shared_ptr<ParameterBlock> block;  // null until laid out
  /// In the block's elements, which are bytes if it is packed.
  std::int64_t offset = 0;
  std::optional<Packing> packing = {};
  /// What devices compute in.
  DType dtype = DType::fp32;
};

struct ParameterState {
  Shape shape;
  Initializer initializer;
  std::shared_ptr<Placement> placement;
  std::int64_t offset_in_placement = 0;
  std::vector<Parameter> parts;  // of a fused parameter
  bool trainable = true;
  bool has_values = false;
  bool has_master = false;  // in fp16; see master_weights.h

  /// Throws if the parameter has not been laid out.
  const std::shared_ptr<ParameterBlock>& block() const;
  /// Its first element's index in the block, unless it is packed.
  std::int64_t offset() const { return placement->offset + offset_in_placement; }
};

ParameterState& state_of(const Parameter& parameter);

/// Assigns blocks to the parameters that have none, and allocates nothing. Each module gets one
/// block for what trains, one for what is frozen and one for what is packed. What modules share has
/// blocks of its own, so that none of them uploads another's weights.
void lay_out(const Modules& modules, DType dtype);

}  // namespace rondo
