#pragma once

#include <stdexcept>
#include <string>

namespace rondo {

/// The base of every exception that Rondo throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
  Error(const std::string& message, int layer, int micro_batch)
      : runtime_error(message), layer_(layer), micro_batch_(micro_batch) {}

  /// Where in a pipeline's call it happened, counting from 0 with the loss as the last layer; -1 if
  /// that does not apply. The message says so too, and `std::rethrow_if_nested` then throws the
  /// original exception, which may be the layer's own.
  int layer() const { return layer_; }
  int micro_batch() const { return micro_batch_; }

 private:
  int layer_ = -1;
  int micro_batch_ = -1;
};

/// A file, option or argument is wrong. The message says where, why, and what to do about it.
class InputError : public Error {
 public:
  using Error::Error;
};

/// A device or the host has too little memory for the work.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

/// A device or its driver failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// A job was stopped by its `should_stop` before it had anything to keep.
class Cancelled : public Error {
 public:
  using Error::Error;
};

}  // namespace rondo
