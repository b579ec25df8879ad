#include "rondo/optim/update.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

constexpr std::int64_t kConvertedPerPiece = 65536;

// The function works on copies, so that the block is untouched if it throws.
class FunctionUpdate final : public Update {
 public:
  FunctionUpdate(StepFunction function, std::vector<Parameter> parameters)
      : function_(std::move(function)) {
    RONDO_CHECK(function_, "step: the function is empty");
    for (Parameter& parameter : parameters) {
      std::vector<Parameter>& shown = shown_[state_of(parameter).block().get()];
      if (std::find(shown.begin(), shown.end(), parameter) == shown.end())
        shown.push_back(std::move(parameter));
    }
    for (auto& [block, shown] : shown_) {
      std::stable_sort(shown.begin(), shown.end(), [](const Parameter& a, const Parameter& b) {
        return state_of(a).offset() < state_of(b).offset();
      });
    }
  }

  void prepare(ParameterBlock& block) override {
    if (!shown_.contains(&block)) return;
    prepare_masters(block);
    for (Tensor* copy : {&masters_, &gradient_}) {
      if (!copy->defined() || copy->numel() < block.elements())
        *copy = allocate_page_tensor(block.elements(), DType::fp32);
    }
  }

  void apply(const BlockUpdate& update) override {
    const auto shown = shown_.find(&update.block);
    if (shown == shown_.end()) return update.keep(0, update.block.elements());
    prepare(update.block);
    std::vector<ParameterView> views;
    for (const Parameter& parameter : shown->second) views.push_back(copy_out(update, parameter));
    function_(views);
    std::int64_t done = 0;
    for (const Parameter& parameter : shown->second) {
      const ParameterState& state = state_of(parameter);
      update.keep(done, state.offset());
      copy_in(update, parameter);
      done = std::max(done, state.offset() + numel(state.shape));
    }
    update.keep(done, update.block.elements());
  }

 private:
  ParameterView copy_out(const BlockUpdate& update, const Parameter& parameter) const {
    const std::int64_t offset = state_of(parameter).offset();
    const std::int64_t count = numel(parameter.shape());
    float* masters = address_of<float>(masters_) + offset;
    float* gradient = address_of<float>(gradient_) + offset;
    const DType dtype = update.gradient.dtype();
    parallel_for(count, kConvertedPerPiece, [&](std::int64_t begin, std::int64_t end) {
      load_masters(parameter, update.weights, begin, end - begin, masters + begin, DType::fp32);
      convert(element_at(address_of(update.gradient), dtype, offset + begin), dtype,
              gradient + begin, DType::fp32, end - begin);
      for (std::int64_t i = begin; i < end; ++i) gradient[i] *= update.gradient_scale;
    });
    return {parameter, std::span(masters, count), std::span(gradient, count)};
  }

  void copy_in(const BlockUpdate& update, const Parameter& parameter) const {
    ParameterState& state = state_of(parameter);
    const float* masters = address_of<float>(masters_) + state.offset();
    state.has_master = update.block.dtype() == DType::fp16;
    parallel_for(numel(state.shape), kConvertedPerPiece, [&](std::int64_t begin, std::int64_t end) {
      store_masters(parameter, update.new_weights, begin, end - begin, masters + begin,
                    DType::fp32);
    });
  }

  StepFunction function_;
  std::unordered_map<const ParameterBlock*, std::vector<Parameter>> shown_;  // in the block's order
  Tensor masters_;  // this and the next are as large as the largest block
  Tensor gradient_;
};

}  // namespace

bool BlockUpdate::is_in_place() const { return address_of(new_weights) == address_of(weights); }

void BlockUpdate::keep(std::int64_t begin, std::int64_t end) const {
  if (is_in_place() || begin >= end) return;
  const DType dtype = block.dtype();
  parallel_for(end - begin, kConvertedPerPiece, [&](std::int64_t first, std::int64_t last) {
    std::memcpy(element_at(address_of(new_weights), dtype, begin + first),
                element_at(address_of(weights), dtype, begin + first),
                (last - first) * size_of(dtype));
  });
}

void prepare_masters(ParameterBlock& block) {
  if (block.dtype() == DType::bf16) block.low_bits();
  if (block.dtype() == DType::fp16) block.master();
}

std::shared_ptr<Update> function_update(StepFunction function, std::vector<Parameter> parameters) {
  return std::make_shared<FunctionUpdate>(std::move(function), std::move(parameters));
}

}  // namespace rondo
