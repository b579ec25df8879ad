#include "rondo/core/master_weights.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

constexpr std::int64_t kBufferElements = 2048;
constexpr std::int64_t kElementsPerPiece = 65536;

}  // namespace

void write_weights(const Parameter& parameter, std::int64_t first, std::int64_t count,
                   const void* from, DType dtype) {
  ParameterState& state = state_of(parameter);
  ParameterBlock& block = *state.block();
  if (block.dtype() == DType::fp16 && dtype != DType::fp16 && state.trainable)
    std::atomic_ref(state.has_master).store(true);
  store_masters(parameter, block.weights(), first, count, from, dtype);
}

void read_weights(const Parameter& parameter, std::int64_t first, std::int64_t count, void* to,
                  DType dtype) {
  ParameterBlock& block = *state_of(parameter).block();
  block.wait_for_update();
  load_masters(parameter, block.weights(), first, count, to, dtype);
}

Range owned_part(const Parameter& parameter) {
  const ParameterState& state = state_of(parameter);
  return state.block()->owned().moved_by(-state.offset()).within({0, numel(state.shape)});
}

void store_masters(const Parameter& parameter, const Tensor& weights, std::int64_t first,
                   std::int64_t count, const void* from, DType dtype) {
  ParameterState& state = state_of(parameter);
  ParameterBlock& block = *state.block();
  const std::int64_t offset = state.offset() + first;
  void* to = element_at(address_of(weights), block.dtype(), offset);
  const Range owned = block.owned().moved_by(-offset).within({0, count});
  if (std::atomic_ref(state.has_master).load()) {
    convert(element_at(from, dtype, owned.begin), dtype,
            address_of<float>(block.master()) + offset + owned.begin, DType::fp32, owned.size());
  }
  if (block.dtype() != DType::bf16) return convert(from, dtype, to, block.dtype(), count);

  auto* high = static_cast<std::uint16_t*>(to);
  if (dtype == DType::bf16) {
    std::memcpy(high, from, count * sizeof *high);
    // The low halves start as zero, so evaluation never pays for them, in memory or on the disk.
    if (state.has_values)
      std::fill_n(address_of<std::int16_t>(block.low_bits()) + offset + owned.begin, owned.size(),
                  0);
    return;
  }
  const bool keeps_low = state.has_values || state.trainable;
  std::int16_t* low = keeps_low ? address_of<std::int16_t>(block.low_bits()) + offset : nullptr;
  std::array<float, kBufferElements> buffer;
  for (std::int64_t done = 0; done < count; done += kBufferElements) {
    const std::int64_t size = std::min(kBufferElements, count - done);
    convert(element_at(from, dtype, done), dtype, buffer.data(), DType::fp32, size);
    for (std::int64_t i = 0; i < size; ++i) {
      const SplitFloat parts = split_float(buffer[i]);
      high[done + i] = parts.high;
      if (keeps_low && done + i >= owned.begin && done + i < owned.end) low[done + i] = parts.low;
    }
  }
}

void load_masters(const Parameter& parameter, const Tensor& weights, std::int64_t first,
                  std::int64_t count, void* to, DType dtype) {
  const ParameterState& state = state_of(parameter);
  for (const Parameter& part : state.parts) {  // some may have a master and others none
    const std::int64_t start = state_of(part).offset_in_placement;
    const std::int64_t begin = std::max(first, start);
    const std::int64_t size = std::min(first + count, start + numel(part.shape())) - begin;
    if (size > 0)
      load_masters(part, weights, begin - start, size, element_at(to, dtype, begin - first), dtype);
  }
  if (!state.parts.empty()) return;
  if (packing_of(parameter) != nullptr) {
    std::vector<float> values(count);
    read_packed(parameter, first, count, values.data());
    return convert(values.data(), DType::fp32, to, dtype, count);
  }

  ParameterBlock& block = *state.block();
  const std::int64_t offset = state.offset() + first;
  if (state.has_master)
    return convert(address_of<float>(block.master()) + offset, DType::fp32, to, dtype, count);
  const void* from = element_at(address_of(weights), block.dtype(), offset);
  if (block.dtype() != DType::bf16 || dtype == DType::bf16)
    return convert(from, block.dtype(), to, dtype, count);

  const auto* high = static_cast<const std::uint16_t*>(from);
  const std::int16_t* low = address_of<std::int16_t>(block.low_bits()) + offset;
  std::array<float, kBufferElements> buffer;
  for (std::int64_t done = 0; done < count; done += kBufferElements) {
    const std::int64_t size = std::min(kBufferElements, count - done);
    for (std::int64_t i = 0; i < size; ++i) buffer[i] = join_float({high[done + i], low[done + i]});
    convert(buffer.data(), DType::fp32, element_at(to, dtype, done), dtype, size);
  }
}

void ensure_master(const Parameter& parameter, const Tensor& weights) {
  ParameterState& state = state_of(parameter);
  if (state.block()->dtype() != DType::fp16 || state.has_master) return;
  const Range owned = owned_part(parameter).moved_by(state.offset());
  const auto* halves = address_of<const std::uint16_t>(weights) + owned.begin;
  float* master = address_of<float>(state.block()->master()) + owned.begin;
  parallel_for(owned.size(), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    convert(halves + begin, DType::fp16, master + begin, DType::fp32, end - begin);
  });
  state.has_master = true;
}

}  // namespace rondo
