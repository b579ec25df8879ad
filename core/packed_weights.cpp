#include "rondo/core/packed_weights.h"

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/elementwise.h"
#include "rondo/core/launch.h"
#include "rondo/core/parallel.h"
#include "rondo/core/parameter_block.h"

namespace rondo {
namespace {

constexpr std::int64_t kPackedPerPiece = 1 << 17;

std::int64_t first_byte_of(const Packing& packing, std::int64_t element) {
  const Packing::Run& run =
      *std::prev(std::ranges::upper_bound(packing.runs, element, {}, &Packing::Run::first_element));
  return run.first_byte +
         (element - run.first_element) / run.elements_each * packing.bytes_of(run.elements_each);
}

}  // namespace

void pack(std::span<const Parameter> parts, WeightFormat format) {
  Packing packing{format};
  for (const Parameter& part : parts) {
    const std::int64_t elements = numel(part.shape());
    RONDO_CHECK(!packing.has_four_bits() || elements % FourBitTensor{format}.block() == 0,
                "a tensor {} is not made of whole four-bit blocks", to_string(part.shape()));
    if (packing.runs.empty() || packing.runs.back().elements_each != elements)
      packing.runs.push_back({state_of(part).offset_in_placement, elements, 0, packing.bytes});
    ++packing.runs.back().count;
    packing.bytes += packing.bytes_of(elements);
    part.set_trainable(false);
  }
  state_of(parts.front()).placement->packing = std::move(packing);
}

const Packing* packing_of(const Parameter& parameter) {
  const std::optional<Packing>& packing = state_of(parameter).placement->packing;
  return packing ? &*packing : nullptr;
}

std::span<std::uint8_t> packed_bytes(const Parameter& parameter) {
  const ParameterState& state = state_of(parameter);
  const Packing& packing = *packing_of(parameter);
  return state.block()->weights().elements<std::uint8_t>().subspan(
      state.placement->offset + first_byte_of(packing, state.offset_in_placement),
      packing.bytes_of(numel(state.shape)));
}

void write_packed(const Parameter& parameter, const FloatSource& source) {
  const Packing& packing = *packing_of(parameter);
  const std::int64_t elements = numel(parameter.shape());
  std::uint8_t* data = packed_bytes(parameter).data();
  if (packing.has_four_bits()) return quantize({packing.format, elements}, source, data);
  parallel_for(elements, kPackedPerPiece, [&](std::int64_t begin, std::int64_t end) {
    const auto values = std::make_unique_for_overwrite<float[]>(end - begin);
    source(begin, end - begin, values.get());
    convert(values.get(), DType::fp32, data + 2 * begin, packing.narrow_dtype(), end - begin);
  });
}

void read_mxfp4(const std::uint8_t* data, const Shape& shape, std::int64_t first,
                std::int64_t count, float* out) {
  constexpr std::array kLevels = levels_of(WeightFormat::mxfp4);
  const FourBitTensor tensor{WeightFormat::mxfp4, numel(shape)};
  const std::int64_t in = shape[1];
  const std::int64_t width = shape[2];
  for (std::int64_t index = first; index < first + count;) {
    const std::int64_t row = index / width;
    const std::int64_t end = std::min(first + count, (row + 1) * width);
    for (std::int64_t at = (row / in * width + index % width) * in + row % in; index < end;
         ++index, at += in) {
      *out++ = kLevels[data[at / 2] >> at % 2 * 4 & 15] * tensor.scale(data, at / tensor.block());
    }
  }
}

void read_packed(const Parameter& parameter, std::int64_t first, std::int64_t count, float* out) {
  const Packing& packing = *packing_of(parameter);
  const std::uint8_t* data = packed_bytes(parameter).data();
  if (!packing.has_four_bits())
    return convert(data + 2 * first, packing.narrow_dtype(), out, DType::fp32, count);
  if (packing.format == WeightFormat::mxfp4)
    return read_mxfp4(data, parameter.shape(), first, count, out);
  const FourBitTensor tensor{packing.format, numel(parameter.shape())};
  const std::int64_t before = first % tensor.block();
  std::vector<float> blocks(round_up(before + count, tensor.block()));
  Expand{tensor, data, first - before, std::ssize(blocks), DType::fp32, blocks.data()}.cpu();
  std::copy_n(blocks.begin() + before, count, out);
}

Weights::Weights(Tensor plain)
    : shape_(plain.shape()), dtype_(plain.dtype()), plain_(std::move(plain)) {}

Weights::Weights(const Parameter& parameter) : shape_(parameter.shape()) {
  const ParameterState& state = state_of(parameter);
  const Packing* packing = packing_of(parameter);
  dtype_ = state.placement->dtype;
  if (packing == nullptr) {
    plain_ = parameter;
    return;
  }
  placement_ = state.placement;
  bytes_ = view(Context::current().binding(*state.block()).weights, placement_->offset,
                {packing->bytes});
  first_element_ = state.offset_in_placement;
  if (is_transposed()) std::swap(shape_[1], shape_[2]);
}

bool Weights::is_transposed() const {
  return placement_ && placement_->packing->format == WeightFormat::mxfp4;
}

Tensor Weights::narrow() const {
  if (!placement_ || placement_->packing->has_four_bits()) return {};
  return TensorParts::make(TensorParts::storage(bytes_),
                           TensorParts::offset(bytes_) + 2 * first_element_, shape_,
                           placement_->packing->narrow_dtype());
}

Tensor Weights::as_factor(std::int64_t first, std::int64_t count, IdleGroups idle) const {
  const Tensor whole = Context::current().stream().kind() == DeviceKind::cpu ? narrow() : Tensor();
  return whole.defined() ? Weights(whole).expand(first, count) : expand(first, count, idle);
}

Tensor Weights::expand(std::int64_t first, std::int64_t count, IdleGroups idle) const {
  Shape shape = shape_;
  shape[0] = 1;
  const std::int64_t each = numel(shape);
  shape[0] = count;
  if (plain_.defined()) return view(plain_, first * each, shape);
  const Packing& packing = *placement_->packing;
  if (!packing.has_four_bits()) return cast(view(narrow(), first * each, shape), dtype_);

  Tensor out = empty(shape, dtype_);
  const std::int64_t begin = first_element_ + first * each;
  for (const Packing::Run& run : packing.runs) {
    const std::int64_t from = std::max(begin, run.first_element);
    const std::int64_t to =
        std::min(begin + count * each, run.first_element + run.count * run.elements_each);
    if (from >= to) continue;
    launch(Expand{{packing.format, run.elements_each},
                  address_of<std::uint8_t>(bytes_) + run.first_byte,
                  from - run.first_element,
                  to - from,
                  dtype_,
                  element_at(address_of(out), dtype_, from - begin),
                  from == begin ? idle : IdleGroups()});
  }
  return out;
}

}  // namespace rondo
