#pragma once

#include <span>
#include <vector>

#include "rondo/core/parameter.h"
#include "rondo/core/weight_formats.h"

// Parameters that are frozen for good, and stay in a WeightFormat in host memory, over the link and
// on the device, until a product needs them. In MXFP4, a tensor [experts, in, out] is stored as
// [experts, out, in], as it is published.

namespace rondo {

struct Placement;

/// How a placement's parameters lie in its bytes.
struct Packing {
  /// Parameters of one size that follow each other.
  struct Run {
    std::int64_t first_element, elements_each, count, first_byte;
  };

  WeightFormat format;
  std::vector<Run> runs = {};
  std::int64_t bytes = 0;

  bool has_four_bits() const { return format >= WeightFormat::nf4; }
  /// Of the other two formats.
  DType narrow_dtype() const { return format == WeightFormat::bf16 ? DType::bf16 : DType::fp16; }
  std::int64_t bytes_of(std::int64_t elements) const {
    return has_four_bits() ? FourBitTensor{format, elements}.bytes() : 2 * elements;
  }
};

/// Before `lay_out`. `parts` are all those of a fused parameter, in order, or one that is not
/// fused.
void pack(std::span<const Parameter> parts, WeightFormat format);

/// Null for a parameter that is not packed.
const Packing* packing_of(const Parameter& parameter);
/// In host memory, of a packed parameter that is not fused.
std::span<std::uint8_t> packed_bytes(const Parameter& parameter);
/// Gives such a parameter its values, which come in the order that they are stored in.
void write_packed(const Parameter& parameter, const FloatSource& source);
/// The values that devices see, in the order of the parameter's shape.
void read_packed(const Parameter& parameter, std::int64_t first, std::int64_t count, float* out);
/// The same, of an MXFP4 tensor [experts, in, out] at `data`.
void read_mxfp4(const std::uint8_t* data, const Shape& shape, std::int64_t first,
                std::int64_t count, float* out);

/// Weights on the current device, as they are stored. An op that keeps these for its backward pass
/// holds no expanded copy meanwhile.
class Weights {
 public:
  Weights(Tensor plain);
  explicit Weights(const Parameter& parameter);

  /// As they are stored.
  const Shape& shape() const { return shape_; }
  /// What they expand to.
  DType dtype() const { return dtype_; }
  /// What takes their gradient. No tensor if they are packed.
  const Tensor& plain() const { return plain_; }
  bool is_transposed() const;
  /// The 16-bit tensor that they are, or else no tensor.
  Tensor narrow() const;

  /// Some of the first dimension, in `dtype()`.
  Tensor expand(std::int64_t first, std::int64_t count, IdleGroups idle = {}) const;
  /// The same for a product's right factor, which on the CPU may stay in 16 bits.
  Tensor as_factor(std::int64_t first, std::int64_t count, IdleGroups idle = {}) const;
  Tensor as_factor() const { return as_factor(0, shape_[0]); }

 private:
  Shape shape_;
  DType dtype_;
  Tensor plain_;
  std::shared_ptr<const Placement> placement_;
  Tensor bytes_;
  std::int64_t first_element_ = 0;
};

}  // namespace rondo
