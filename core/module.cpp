#include "rondo/core/module.h"

#include <algorithm>
#include <unordered_set>

#include "rondo/core/buffer_state.h"
#include "rondo/core/check.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/parallel.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/random.h"

namespace rondo {
namespace {

void fill(const Parameter& parameter, RandomKey key) {
  constexpr std::int64_t kDrawsPerPiece = 16384;
  ParameterState& state = state_of(parameter);
  const Initializer initializer = state.initializer;
  const FloatSource draw = [&](std::int64_t begin, std::int64_t count, float* out) {
    const std::span values(out, count);
    const std::int64_t end = begin + count;
    std::ranges::fill(values, 0.0F);
    if (initializer.stddev != 0) key.normal(begin, values);
    for (float& value : values) value = initializer.mean + initializer.stddev * value;
    for (std::int64_t i = begin; initializer.bound != 0 && i < end; ++i) {
      const float unit = static_cast<float>(key.bits(i) >> 40) * 0x1p-24F;
      values[i - begin] += initializer.bound * (2 * unit - 1);
    }
    if (initializer.zero_row >= 0 && !state.shape.empty()) {
      const std::int64_t width = numel(state.shape) / state.shape[0];
      const std::int64_t first = initializer.zero_row * width;
      for (std::int64_t i = std::max(begin, first); i < std::min(end, first + width); ++i)
        values[i - begin] = 0;
    }
  };
  if (packing_of(parameter) != nullptr) {
    write_packed(parameter, draw);
  } else {
    parallel_for(numel(state.shape), kDrawsPerPiece, [&](std::int64_t begin, std::int64_t end) {
      std::vector<float> values(end - begin);
      draw(begin, end - begin, values.data());
      write_weights(parameter, begin, end - begin, values.data(), DType::fp32);
    });
  }
  state.has_values = true;
}

}  // namespace

void Module::collect(const std::string& prefix, std::vector<Entry>& out) const {
  for (const Entry& entry : entries_) {
    if (entry.module) {
      entry.module->collect(entry.name.empty() ? prefix : prefix + entry.name + '.', out);
    } else {
      out.emplace_back(entry).name.insert(0, prefix);
    }
  }
}

void Module::list_modules(std::vector<const Module*>& out) const {
  out.push_back(this);
  for (const Entry& entry : entries_) {
    if (entry.module) entry.module->list_modules(out);
  }
}

void Module::train(bool mode) const {
  std::vector<const Module*> modules;
  list_modules(modules);
  std::erase_if(modules, [&](const Module* module) { return module->may_train_ == mode; });
  if (modules.empty()) return;
  // A queued call must end in the mode that it was made in. Writing nothing waits for its readers.
  for (const Parameter& parameter : parameters()) {
    const ParameterState& state = state_of(parameter);
    if (state.has_values) state.block()->overwrite(0, 0, [] {});
  }
  for (const NamedBuffer& named : named_buffers()) state_of(named.buffer).settle();
  for (const Module* module : modules) module->may_train_ = mode;
}

std::vector<NamedBuffer> Module::named_buffers() const { return named_buffers(true); }

std::vector<NamedBuffer> Module::named_buffers(bool remove_duplicate) const {
  std::vector<Entry> entries;
  collect("", entries);
  std::vector<NamedBuffer> named;
  for (const Entry& entry : entries) {
    const auto is_same = [&](const NamedBuffer& other) { return other.buffer == entry.buffer; };
    if (!entry.buffer.defined()) continue;
    if (!remove_duplicate || std::none_of(named.begin(), named.end(), is_same))
      named.push_back({entry.name, entry.buffer});
  }
  return named;
}

Buffer Module::add_buffer(std::string name, const Tensor& initial) {
  RONDO_CHECK(initial.on_host(), "the buffer {} needs first values in host memory", name);
  Buffer buffer(std::make_shared<BufferState>(name, initial));
  entries_.push_back({std::move(name), {}, nullptr, buffer});
  return buffer;
}

std::vector<NamedParameter> Module::named_parameters() const { return named_parameters(true); }

std::vector<NamedParameter> Module::named_parameters(bool remove_duplicate) const {
  std::vector<Entry> entries;
  collect("", entries);
  std::vector<NamedParameter> named;
  for (Entry& entry : entries) {
    if (entry.parameter.defined()) named.push_back({std::move(entry.name), entry.parameter});
  }
  if (!remove_duplicate) return named;
  std::unordered_set<const ParameterState*> seen;
  std::erase_if(named, [&](const NamedParameter& entry) {
    return !seen.insert(&state_of(entry.parameter)).second;
  });
  return named;
}

std::vector<Parameter> Module::parameters() const {
  std::vector<Parameter> all;
  for (NamedParameter& entry : named_parameters()) all.push_back(std::move(entry.parameter));
  return all;
}

Parameter Module::add_parameter(std::string name, Shape shape, Initializer initializer) {
  auto placement = std::make_shared<Placement>(Placement{.elements = numel(shape)});
  return share_parameter(std::move(name),
                         Parameter(std::make_shared<ParameterState>(
                             ParameterState{std::move(shape), initializer, std::move(placement)})));
}

Parameter Module::add_fused_parameter(const std::vector<std::pair<std::string, Shape>>& parts,
                                      Initializer initializer) {
  RONDO_CHECK(!parts.empty() && !parts[0].second.empty(),
              "a fused parameter needs parts with at least one dimension");
  const auto placement = std::make_shared<Placement>();
  ParameterState whole{parts[0].second, initializer, placement};
  whole.shape[0] = 0;
  for (const auto& [name, shape] : parts) {
    RONDO_CHECK(shape.size() == whole.shape.size() &&
                    std::equal(shape.begin() + 1, shape.end(), whole.shape.begin() + 1),
                "{} cannot be fused with {}: their shapes are {} and {}", name, parts[0].first,
                to_string(shape), to_string(parts[0].second));
    const Parameter part(std::make_shared<ParameterState>(
        ParameterState{shape, initializer, placement, placement->elements}));
    whole.parts.push_back(share_parameter(name, part));
    whole.shape[0] += shape[0];
    placement->elements += numel(shape);
  }
  return Parameter(std::make_shared<ParameterState>(std::move(whole)));
}

Parameter Module::share_parameter(std::string name, Parameter parameter) {
  RONDO_CHECK(state_of(parameter).parts.empty(), "{}: share a fused parameter's parts instead",
              name);
  entries_.push_back({std::move(name), parameter, nullptr});
  return parameter;
}

void initialize(const Modules& modules, DType dtype, std::uint64_t seed) {
  lay_out(modules, dtype);
  for (std::size_t index = 0; index < modules.size(); ++index) {
    for (const auto& [name, parameter] : modules[index]->named_parameters()) {
      if (!state_of(parameter).has_values)
        fill(parameter, RandomKey(seed).child(index).child(name));
    }
  }
}

}  // namespace rondo
