#pragma once

#include <stdexcept>

namespace rondo {

/// The base of every exception that Rondo throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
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

}  // namespace rondo
