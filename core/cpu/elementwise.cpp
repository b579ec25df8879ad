#include "rondo/core/elementwise.h"

#include <algorithm>
#include <array>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"

namespace rondo {
namespace {

constexpr std::int64_t kElementsPerPiece = 1 << 16;
constexpr std::int64_t kBufferElements = 1024;
using Scratch = std::array<float, kBufferElements>;

// Calls `body(first, count)` on runs that fit a Scratch.
template <class Body>
void for_each_run(std::int64_t count, const Body& body) {
  parallel_for(count, kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    for (; begin < end; begin += kBufferElements)
      body(begin, std::min(kBufferElements, end - begin));
  });
}

const float* widened(const void* data, DType dtype, std::int64_t first, std::int64_t count,
                     Scratch& buffer) {
  if (dtype == DType::fp32) return static_cast<const float*>(data) + first;
  convert(element_at(data, dtype, first), dtype, buffer.data(), DType::fp32, count);
  return buffer.data();
}

}  // namespace

void Fill::cpu() const {
  Scratch values;
  values.fill(value);
  for_each_run(count, [&](std::int64_t first, std::int64_t size) {
    convert(values.data(), DType::fp32, element_at(out, dtype, first), dtype, size);
  });
}

void Cast::cpu() const {
  parallel_for(count, kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    convert(element_at(from, from_dtype, begin), from_dtype, element_at(to, to_dtype, begin),
            to_dtype, end - begin);
  });
}

void Sum::cpu() const {
  for_each_run(count, [&](std::int64_t first, std::int64_t size) {
    Scratch a_buffer;
    Scratch b_buffer;
    const float* left = widened(a, dtype, first, size, a_buffer);
    const float* right = widened(b, b_dtype, first, size, b_buffer);
    float* sums = dtype == DType::fp32 ? static_cast<float*>(out) + first : a_buffer.data();
    for (std::int64_t i = 0; i < size; ++i) sums[i] = left[i] + right[i];
    if (dtype != DType::fp32)
      convert(sums, DType::fp32, element_at(out, dtype, first), dtype, size);
  });
}

}  // namespace rondo
