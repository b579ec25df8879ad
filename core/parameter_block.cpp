#include "rondo/core/parameter_block.h"

#include <cstring>
#include <map>
#include <unordered_map>
#include <utility>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

constexpr std::int64_t kAlignedElements = kAlignment / 2;  // aligned in the narrowest dtype

Tensor as_dtype(const Tensor& array, DType dtype) {
  return TensorParts::make(TensorParts::storage(array), 0, array.shape(), dtype);
}

std::shared_ptr<const void> new_version() { return std::make_shared<char>(); }

}  // namespace

Signals ParameterBlock::Booked::read(const Signal& done) {
  readers.add(done);
  return writer;
}

Signals ParameterBlock::Booked::write(const Signal& done) {
  Signals after = std::exchange(readers, {});
  after.add(writer);
  // The earlier work stays listed, since work that fails may end without having waited for it.
  writer = after;
  writer.add(done);
  version = new_version();
  return after;
}

Tensor ParameterBlock::allocate_array(DType dtype) const {
  return allocate_page_tensor(elements_, dtype, folder_);
}

const Tensor& ParameterBlock::array(Tensor& slot, DType dtype) {
  const std::lock_guard lock(mutex_);
  if (!slot.defined()) slot = allocate_array(dtype);
  return slot;
}

ParameterBlock::Booked& ParameterBlock::newest() {
  if (!weights_.tensor.defined()) weights_ = {allocate_array(dtype_), {}, {}, new_version()};
  return weights_;
}

ParameterBlock::Booked ParameterBlock::take_spare() {
  return spare_.tensor.defined() ? std::exchange(spare_, {}) : Booked{allocate_array(dtype_)};
}

void ParameterBlock::retire_lagging() {
  if (!lagging_.tensor.defined()) return;
  spare_ = std::exchange(lagging_, {});
  spare_.version.reset();
}

Tensor ParameterBlock::weights() {
  const std::lock_guard lock(mutex_);
  return newest().tensor;
}

Tensor ParameterBlock::gradient() {
  const std::lock_guard lock(mutex_);
  if (!gradient_.tensor.defined()) gradient_ = take_spare();
  return as_dtype(gradient_.tensor, gradient_dtype_);
}

void ParameterBlock::wait_for_update() {
  check_may_wait("Parameter::read");
  std::unique_lock lock(mutex_);
  const Signals writer = weights_.writer;
  lock.unlock();
  writer.wait();
}

void ParameterBlock::overwrite(std::int64_t first, std::int64_t count,
                               const std::function<void()>& write) {
  check_may_wait("Parameter::write");
  std::unique_lock lock(mutex_);
  Signals after = newest().write({});
  if (lagging_.tensor.defined()) after.add(lagging_.write({}));
  const Tensor from = weights_.tensor;
  const Tensor lagging = lagging_.tensor;
  lock.unlock();
  after.wait();
  write();
  if (!lagging.defined()) return;
  std::memcpy(element_at(address_of(lagging), dtype_, first),
              element_at(address_of(from), dtype_, first), count * size_of(dtype_));
}

Tensor ParameterBlock::read_gradient(std::int64_t first, const Shape& shape) {
  check_may_wait("Parameter::gradient");
  std::unique_lock lock(mutex_);
  if (!gradient_.tensor.defined() || gradient_is_forgotten_) {
    RONDO_CHECK(!gradient_scale_.valid() || gradient_is_forgotten_,
                "an async step writes the new weights over the gradient. Read it before the step.");
    return Tensor::zeros(shape, DType::fp32);
  }
  const Tensor stored = view(as_dtype(gradient_.tensor, gradient_dtype_), first, shape);
  const Signals writer = gradient_.writer;
  const GradientScale scale = gradient_scale_;
  lock.unlock();
  writer.wait();
  Tensor gradient = stored.to(DType::fp32);
  if (const float divisor = scale.valid() ? scale.get() : 1; divisor != 1) {
    for (float& value : gradient.elements<float>()) value /= divisor;
  }
  return gradient;
}

void ParameterBlock::forget_gradient() {
  const std::lock_guard lock(mutex_);
  gradient_is_forgotten_ = true;
}

ParameterBlock::WeightsBooking ParameterBlock::book_weights(bool may_lag, const Signal& done) {
  const std::lock_guard lock(mutex_);
  Booked& weights = may_lag && lagging_.tensor.defined() ? lagging_ : newest();
  return {weights.tensor, weights.read(done), weights.version};
}

ParameterBlock::GradientBooking ParameterBlock::book_gradient(const GradientRequest& request,
                                                              const Signal& done) {
  const std::lock_guard lock(mutex_);
  GradientBooking booking;
  if (request.continues) {
    booking.earlier = as_dtype(gradient_.tensor, gradient_dtype_);
    booking.earlier_scale = gradient_scale_;
  }
  const bool has_array = gradient_.tensor.defined();
  if (request.stores_sums && (!has_array || gradient_.tensor.dtype() != DType::fp32)) {
    Booked wide = dtype_ == DType::fp32 ? take_spare() : Booked{allocate_array(DType::fp32)};
    booking.after = gradient_.writer;
    gradient_ = std::move(wide);
  } else if (!has_array) {
    gradient_ = take_spare();
  }
  booking.after.add(gradient_.write(done));
  gradient_dtype_ = request.ends_in_fp32 ? DType::fp32 : dtype_;
  gradient_scale_ = request.scale;
  gradient_is_forgotten_ = false;
  booking.gradient = as_dtype(gradient_.tensor, gradient_dtype_);
  if (request.stores_sums) booking.sums = gradient_.tensor;
  return booking;
}

void ParameterBlock::reserve_update(bool lags) {
  const std::lock_guard lock(mutex_);
  if (lags && gradient_.tensor.dtype() != dtype_ && !lagging_.tensor.defined())
    spare_ = take_spare();
}

ParameterBlock::UpdateBooking ParameterBlock::book_update(bool lags, const Signal& done) {
  const std::lock_guard lock(mutex_);
  UpdateBooking booking{newest().tensor, as_dtype(gradient_.tensor, gradient_dtype_),
                        gradient_scale_};
  retire_lagging();
  // A wider gradient has an array of its own, and two arrays of weights take turns beside it.
  const bool overwrites_gradient = lags && gradient_.tensor.dtype() == dtype_;
  if (lags) {
    Booked next = overwrites_gradient ? std::exchange(gradient_, {}) : take_spare();
    lagging_ = std::exchange(weights_, std::move(next));
    booking.after = lagging_.read(done);
  }
  if (!overwrites_gradient) booking.after.add(gradient_.read(done));
  booking.after.add(weights_.write(done));
  booking.new_weights = weights_.tensor;
  booking.holds_up_gradient = lags && !overwrites_gradient;
  return booking;
}

void ParameterBlock::catch_up() {
  const std::lock_guard lock(mutex_);
  retire_lagging();
}

std::shared_ptr<void> ParameterBlock::gatherer() const {
  const std::lock_guard lock(mutex_);
  return gatherer_.lock();
}

void ParameterBlock::set_gatherer(const std::shared_ptr<void>& gatherer) {
  const std::lock_guard lock(mutex_);
  gatherer_ = gatherer;
}

const std::shared_ptr<ParameterBlock>& ParameterState::block() const {
  RONDO_CHECK(placement->block, "a parameter has no memory yet. Load or initialize its model.");
  return placement->block;
}

void lay_out(const Modules& modules, DType dtype) {
  RONDO_CHECK(is_compute_dtype(dtype), "parameters are fp32, bf16 or fp16, not {}",
              to_string(dtype));
  struct Use {
    std::vector<std::size_t> modules;
    bool trainable = false;
    bool is_packed = false;
    auto operator<=>(const Use&) const = default;  // NOLINT(modernize-use-nullptr): generated
  };
  std::vector<Placement*> order;
  std::unordered_map<Placement*, Use> uses;
  for (std::size_t index = 0; index < modules.size(); ++index) {
    for (const Parameter& parameter : modules[index]->parameters()) {
      Placement* placement = state_of(parameter).placement.get();
      if (placement->block) continue;
      Use& use = uses[placement];
      if (use.modules.empty()) order.push_back(placement);
      if (use.modules.empty() || use.modules.back() != index) use.modules.push_back(index);
      use.trainable |= parameter.trainable();
      use.is_packed = placement->packing.has_value();
    }
  }

  const auto booking_mutex = std::make_shared<std::mutex>();
  std::map<Use, std::vector<Placement*>> groups;
  for (Placement* placement : order) groups[uses[placement]].push_back(placement);
  for (const auto& [use, placements] : groups) {
    std::int64_t elements = 0;
    for (Placement* placement : placements) {
      placement->offset = elements;
      placement->dtype = dtype;
      elements += placement->packing ? round_up(placement->packing->bytes, kAlignment)
                                     : round_up(placement->elements, kAlignedElements);
    }
    const auto block = std::make_shared<ParameterBlock>(use.is_packed ? DType::uint8 : dtype,
                                                        elements, booking_mutex);
    for (Placement* placement : placements) placement->block = block;
  }
}

}  // namespace rondo
