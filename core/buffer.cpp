#include "rondo/core/buffer.h"

#include "rondo/core/buffer_state.h"
#include "rondo/core/check.h"
#include "rondo/core/context.h"

namespace rondo {
namespace {

BufferBinding& binding_of(const BufferState& state) {
  PassState* pass = Context::current().options().pass;
  RONDO_CHECK(pass != nullptr, "the buffer {} is used outside a layer. Use read or write.",
              state.name());
  for (BufferBinding& binding : pass->buffers) {
    if (binding.buffer == &state) return binding;
  }
  fail("the layer uses the buffer {}, which it does not declare. Use add_module.", state.name());
}

// An Eager's ops run at once, so it needs no value of its own.
bool is_direct(const BufferBinding& binding) { return !binding.value.defined(); }

void check_fits(const BufferState& state, const Tensor& value) {
  RONDO_CHECK(value.defined() && value.shape() == state.shape() && value.dtype() == state.dtype(),
              "the buffer {} is {} {}, and cannot take {} {}", state.name(),
              to_string(state.dtype()), to_string(state.shape()), to_string(value.dtype()),
              to_string(value.shape()));
}

}  // namespace

BufferState::BufferState(std::string name, const Tensor& initial)
    : name_(std::move(name)),
      shape_(initial.shape()),
      dtype_(initial.dtype()),
      value_(copy_on_heap(initial)) {}

Tensor BufferState::value() const {
  const std::lock_guard lock(mutex_);
  return value_;
}

void BufferState::commit(const Tensor& value) {
  Tensor copy = copy_on_heap(value);
  const std::lock_guard lock(mutex_);
  value_ = std::move(copy);
}

std::shared_ptr<void> BufferState::book(const Signal& done, const std::shared_ptr<void>& relay) {
  const std::lock_guard lock(mutex_);
  users_.add(done);
  std::shared_ptr<void> last = relay_.lock();
  if (relay) relay_ = relay;
  return last;
}

void BufferState::settle() {
  check_may_wait("Buffer::read or write");
  std::unique_lock lock(mutex_);
  const Signals users = users_;
  relay_.reset();
  lock.unlock();
  users.wait();
}

BufferState& state_of(const Buffer& buffer) {
  RONDO_CHECK(buffer.defined(), "this Buffer is empty. Modules make them: see add_buffer.");
  return *buffer.state_;
}

const Shape& Buffer::shape() const { return state_of(*this).shape(); }

// A copy, since the next micro-batch's value takes the same memory while backward or a download may
// still want this one.
Buffer::operator Tensor() const {
  const BufferBinding& binding = binding_of(state_of(*this));
  return copy_here(is_direct(binding) ? state_->value() : binding.value);
}

void Buffer::set(const Tensor& value) const {
  BufferBinding& binding = binding_of(state_of(*this));
  check_fits(*state_, value);
  check_resident("Buffer::set", {&value});
  if (!Context::current().is_training()) return;
  RONDO_CHECK(!binding.is_shared,
              "the buffer {} belongs to several layers, which run at the same time, so it cannot "
              "be set. Give each layer its own.",
              state_->name());
  if (is_direct(binding)) return state_->commit(value);
  binding.value = detached(value);
  binding.changed = true;
}

Tensor Buffer::read() const {
  state_of(*this).settle();
  return copy_on_heap(state_->value());
}

void Buffer::write(const Tensor& value) const {
  check_fits(state_of(*this), value);
  RONDO_CHECK(value.on_host(), "Buffer::write takes a tensor in host memory");
  state_->settle();
  state_->commit(value);
}

}  // namespace rondo
