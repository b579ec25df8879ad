#include "rondo/models/state_dict.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <set>

#include "rondo/core/buffer_state.h"
#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/tensor_parts.h"

namespace rondo {
namespace {

// A parameter or a buffer, under one of its names.
struct Slot {
  std::string name;
  const void* identity;
  Shape shape;
  DType dtype;
  std::function<void(const Tensor&)> write;
};

std::vector<Slot> slots_of(const Module& module) {
  std::vector<Slot> slots;
  for (const NamedParameter& named : module.named_parameters(false)) {
    const Parameter& parameter = named.parameter;
    RONDO_CHECK(state_of(parameter).placement->block,
                "load_state_dict: {} has no memory yet. Call initialize first, which also sets its "
                "dtype.",
                named.name);
    slots.push_back({named.name, &state_of(parameter), parameter.shape(), DType::fp32,
                     [parameter](const Tensor& values) { parameter.write(values); }});
  }
  for (const NamedBuffer& named : module.named_buffers(false)) {
    const Buffer& buffer = named.buffer;
    const DType dtype = state_of(buffer).dtype();
    slots.push_back({named.name, &state_of(buffer), buffer.shape(), dtype,
                     [buffer, dtype](const Tensor& values) {
                       buffer.write(values.dtype() == dtype ? values : values.to(dtype));
                     }});
  }
  return slots;
}

// Empty if the tensor fits.
std::string misfit(const Slot& slot, const Tensor& tensor) {
  if (!tensor.on_host()) return slot.name + " is not in host memory";
  if (tensor.shape() != slot.shape) {
    return fmt::format("{} has the shape {} where the model's is {}", slot.name,
                       to_string(tensor.shape()), to_string(slot.shape));
  }
  const bool converts = is_compute_dtype(slot.dtype);
  if (converts ? is_compute_dtype(tensor.dtype()) : tensor.dtype() == slot.dtype) return {};
  return fmt::format("{} is {} where the model takes {}", slot.name, to_string(tensor.dtype()),
                     converts ? "fp32, bf16 or fp16" : to_string(slot.dtype));
}

// " Missing: a, b, c and 2 more."
std::string sentence(std::string_view title, const std::vector<std::string>& items) {
  constexpr std::size_t kShown = 4;
  if (items.empty()) return {};
  std::string text = fmt::format(" {}: ", title);
  for (std::size_t i = 0; i < std::min(kShown, items.size()); ++i)
    text += (i > 0 ? ", " : "") + items[i];
  if (items.size() > kShown) text += fmt::format(" and {} more", items.size() - kShown);
  return text + '.';
}

IncompatibleKeys load(const Module& module, const StateDict& state, const LoadStateOptions& options,
                      std::string_view origin) {
  const std::vector<Slot> slots = slots_of(module);
  std::set<std::string_view> names;
  std::map<const void*, const Slot*> found;
  std::vector<std::string> wrong;
  for (const Slot& slot : slots) {
    names.insert(slot.name);
    const auto entry = state.find(slot.name);
    if (entry == state.end()) continue;
    found[slot.identity] = &slot;
    if (std::string fault = misfit(slot, entry->second); !fault.empty())
      wrong.push_back(std::move(fault));
  }
  IncompatibleKeys keys;
  for (const Slot& slot : slots) {
    // Older files have no count of batches, and PyTorch loads them too.
    if (!found.contains(slot.identity) && !slot.name.ends_with("num_batches_tracked"))
      keys.missing_keys.push_back(slot.name);
  }
  for (const auto& entry : state) {
    if (!names.contains(entry.first)) keys.unexpected_keys.push_back(entry.first);
  }
  const bool names_fit = keys.missing_keys.empty() && keys.unexpected_keys.empty();
  RONDO_CHECK(wrong.empty() && (names_fit || !options.strict),
              "{}: the tensors do not fit the model.{}{}{} Do the two belong together?", origin,
              sentence("Missing", keys.missing_keys), sentence("Unexpected", keys.unexpected_keys),
              sentence("Wrong", wrong));
  for (const auto& [identity, slot] : found) slot->write(state.at(slot->name));
  return keys;
}

}  // namespace

StateDict state_dict(const Module& module) {
  StateDict state;
  const auto add = [&](const std::string& name, const Tensor& values) {
    RONDO_CHECK(state.emplace(name, values).second,
                "state_dict: two tensors are named {}. Give their modules different names.", name);
  };
  for (const auto& [name, parameter] : module.named_parameters(false)) add(name, parameter.read());
  for (const auto& [name, buffer] : module.named_buffers(false)) add(name, buffer.read());
  return state;
}

IncompatibleKeys load_state_dict(const Module& module, const StateDict& state,
                                 const LoadStateOptions& options) {
  return load(module, state, options, "load_state_dict");
}

IncompatibleKeys load_state_dict(const Module& module, const std::filesystem::path& path,
                                 const LoadStateOptions& options) {
  return load(module, load_safetensors(path), options, path.string());
}

StateDict load_safetensors(const std::filesystem::path& path) {
  std::error_code unreadable;
  const SafetensorsReader reader = std::filesystem::is_directory(path, unreadable)
                                       ? SafetensorsReader::open_folder(path)
                                       : SafetensorsReader::open_file(path);
  StateDict state;
  for (const StoredTensor& tensor : reader.tensors()) state[tensor.name] = reader.read(tensor);
  return state;
}

void save_safetensors(const StateDict& state, const std::filesystem::path& path) {
  std::vector<TensorSource> sources;
  for (const auto& entry : state) {
    const Tensor& tensor = entry.second;
    RONDO_CHECK(tensor.on_host(), "save_safetensors: {} is not in host memory", entry.first);
    sources.push_back({entry.first, tensor.dtype(), tensor.shape(),
                       [&tensor](std::int64_t first, std::int64_t count, void* out) {
                         std::memcpy(out, element_at(address_of(tensor), tensor.dtype(), first),
                                     count * size_of(tensor.dtype()));
                       }});
  }
  std::error_code unreadable;
  if (!std::filesystem::is_directory(path, unreadable)) return write_safetensors(path, sources);
  write_safetensors_folder(path, sources, std::numeric_limits<std::int64_t>::max());
}

}  // namespace rondo
