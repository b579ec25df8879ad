#include "rondo/kernels/select.h"

#include <cstring>

#include "rondo/kernels/cpu/runs.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "rondo/kernels/cpu/select.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

// Plain loops over runs, which the compiler vectorises for each of Highway's instruction sets.

HWY_BEFORE_NAMESPACE();
namespace rondo::HWY_NAMESPACE {
namespace {

template <class T>
void select_as(const std::uint8_t* mask, const void* a, const void* b, void* __restrict out,
               std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    const T yes = static_cast<const T*>(a)[i];
    const T no = static_cast<const T*>(b)[i];
    static_cast<T*>(out)[i] = mask[i] != 0 ? yes : no;
  }
}

template <class T>
void compare_as(Relation relation, const void* a, const void* b, std::uint8_t* __restrict out,
                std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i)
    out[i] = relation.holds(static_cast<const T*>(a)[i], static_cast<const T*>(b)[i]);
}

}  // namespace

void select_run(DType dtype, const std::uint8_t* mask, const void* a, const void* b, void* out,
                std::int64_t count) {
  if (size_of(dtype) == 1) return select_as<std::uint8_t>(mask, a, b, out, count);
  if (size_of(dtype) == 2) return select_as<std::uint16_t>(mask, a, b, out, count);
  if (size_of(dtype) == 4) return select_as<std::uint32_t>(mask, a, b, out, count);
  select_as<std::uint64_t>(mask, a, b, out, count);
}

void compare_run(Relation relation, DType dtype, const void* a, const void* b, std::uint8_t* out,
                 std::int64_t count) {
  if (dtype == DType::uint8) return compare_as<std::uint8_t>(relation, a, b, out, count);
  if (dtype == DType::int32) return compare_as<std::int32_t>(relation, a, b, out, count);
  if (dtype == DType::int64) return compare_as<std::int64_t>(relation, a, b, out, count);
  compare_as<float>(relation, a, b, out, count);
}

}  // namespace rondo::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace rondo {
namespace {

HWY_EXPORT(select_run);
HWY_EXPORT(compare_run);

// Room for a run of any dtype.
struct alignas(std::uint64_t) AnyRun {
  std::byte bytes[kRun * sizeof(std::uint64_t)];
};

// Whether the array lies as the output does.
bool is_dense(const Walk& walk, int array) {
  std::int64_t stride = walk.width;
  for (int i = 0; i < walk.rank; stride *= walk.sizes[i++]) {
    if (walk.strides[i][array] != stride) return false;
  }
  return walk.steps[array] == 1;
}

template <class T>
void collect(const WalkedArray& array, std::int64_t first, std::int64_t count, T* to) {
  if (array.data == nullptr) return std::fill(to, to + count, static_cast<T>(array.bits));
  const Walk& walk = array.walk;
  std::int64_t column = first % walk.width;
  for (std::int64_t row = first / walk.width; count > 0; ++row, column = 0) {
    const std::int64_t size = std::min(walk.width - column, count);
    const T* from = static_cast<const T*>(array.data) + walk.offsets(row)[array.index];
    to = walk.steps[array.index] == 0 ? std::fill_n(to, size, *from)
                                      : std::copy_n(from + column, size, to);
    count -= size;
  }
}

// Compute dtypes pass through floats.
template <class Body>
void with_number_type(DType dtype, const Body& body) {
  is_compute_dtype(dtype) ? body(float{}) : with_integer_type(dtype, body);
}

}  // namespace

const void* read_run(const WalkedArray& array, std::int64_t first, std::int64_t count,
                     void* buffer) {
  if (array.data != nullptr && is_dense(array.walk, array.index))
    return element_at(array.data, array.dtype, first);
  with_word_type(array.dtype,
                 [&]<class T>(T) { collect(array, first, count, static_cast<T*>(buffer)); });
  return buffer;
}

const float* read_floats(const WalkedArray& array, std::int64_t first, std::int64_t count,
                         Run<float>& buffer) {
  AnyRun stored;
  const void* run = read_run(array, first, count, stored.bytes);
  if (array.dtype == DType::fp32 && run != stored.bytes && count % kMostLanes == 0)
    return static_cast<const float*>(run);
  convert(run, array.dtype, buffer.data(), DType::fp32, count);
  std::fill(buffer.begin() + count, buffer.begin() + round_up(count, kMostLanes), 0);
  return buffer.data();
}

void SelectElements::cpu() const {
  for_each_run(walk.count(), [&](std::int64_t first, std::int64_t count) {
    void* to = element_at(out, dtype, first);
    if (mask == nullptr) {
      const void* run = read_run({walk, 0, a.data, dtype, a.bits}, first, count, to);
      if (run != to) std::memcpy(to, run, count * size_of(dtype));
      return;
    }
    std::array<AnyRun, Walk::kArrays> buffers;
    const void* yes = read_run({walk, 0, a.data, dtype, a.bits}, first, count, buffers[0].bytes);
    const void* no = read_run({walk, 1, b.data, dtype, b.bits}, first, count, buffers[1].bytes);
    const void* flags = read_run({walk, 2, mask, DType::uint8}, first, count, buffers[2].bytes);
    HWY_DYNAMIC_DISPATCH(select_run)
    (dtype, static_cast<const std::uint8_t*>(flags), yes, no, to, count);
  });
}

void CompareElements::cpu() const {
  for_each_run(walk.count(), [&](std::int64_t first, std::int64_t count) {
    std::array<Run<float>, 2> floats;
    std::array<AnyRun, 2> integers;
    const auto read = [&](int index, const ElementSource& source) -> const void* {
      const WalkedArray array{walk, index, source.data, dtype, source.bits};
      return is_compute_dtype(dtype) ? read_floats(array, first, count, floats[index])
                                     : read_run(array, first, count, integers[index].bytes);
    };
    HWY_DYNAMIC_DISPATCH(compare_run)(relation, dtype, read(0, a), read(1, b), out + first, count);
  });
}

void ConvertElements::cpu() const {
  for_each_run(count, [&](std::int64_t first, std::int64_t size) {
    Run<float> floats;
    const void* input = element_at(from, from_dtype, first);
    void* output = element_at(to, to_dtype, first);
    if (is_compute_dtype(from_dtype)) convert(input, from_dtype, floats.data(), DType::fp32, size);
    with_number_type(from_dtype, [&]<class From>(From) {
      with_number_type(to_dtype, [&]<class To>(To) {
        const auto* values =
            static_cast<const From*>(std::is_integral_v<From> ? input : floats.data());
        std::transform(values, values + size,
                       static_cast<To*>(std::is_integral_v<To> ? output : floats.data()),
                       [](From value) { return converted<To>(value); });
      });
    });
    if (is_compute_dtype(to_dtype)) convert(floats.data(), DType::fp32, output, to_dtype, size);
  });
}

}  // namespace rondo
#endif
