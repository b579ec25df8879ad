#include "rondo/models/stored_weights.h"

#include <algorithm>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/safetensors_format.h"

namespace rondo {
namespace {

constexpr std::int64_t kElementsPerPiece = 1 << 17;  // stays in cache between read and conversion

// Older checkpoints store RoPE's frequencies, which transformers also ignores.
bool is_derived(std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); }

}  // namespace

StoredWeights::StoredWeights(const std::filesystem::path& folder,
                             std::vector<NamedParameter> parameters,
                             const std::map<std::string, std::string>& aliases)
    : reader_(SafetensorsReader::open_folder(folder)),
      parameters_(std::move(parameters)),
      has_stray_file_(std::filesystem::exists(folder / safetensors::kWeightsName)) {
  std::set<std::string_view> used;
  const auto match = [&](const std::string& name, const Shape& shape) {
    const StoredTensor* tensor = reader_.find(name);
    if (tensor == nullptr) return tensor;
    const std::string file = reader_.file_of(*tensor).string();
    RONDO_CHECK(tensor->shape == shape,
                "{}: {} has the shape {}, but config.json makes it {}. Do the two belong together?",
                file, name, to_string(tensor->shape), to_string(shape));
    RONDO_CHECK(is_compute_dtype(tensor->dtype),
                "{}: {} is {}. Rondo reads fp32, bf16 and fp16 weights.", file, name,
                to_string(tensor->dtype));
    used.insert(tensor->name);
    return tensor;
  };

  for (const NamedParameter& named : parameters_) {
    const StoredTensor* source = match(named.name, named.parameter.shape());
    if (const auto alias = aliases.find(named.name); alias != aliases.end()) {
      const StoredTensor* copy = match(alias->second, named.parameter.shape());
      if (source == nullptr) source = copy;
      if (copy != nullptr && copy != source) copies_.emplace_back(*source, *copy);
    }
    RONDO_CHECK(source != nullptr,
                "{}: the weights lack {}, which config.json calls for. Do the two belong together?",
                folder.string(), named.name);
    sources_.push_back(*source);
  }
  for (const StoredTensor& tensor : reader_.tensors()) {
    if (reader_.file_of(tensor).filename() == safetensors::kWeightsName) has_stray_file_ = false;
    RONDO_CHECK(
        used.contains(tensor.name) || is_derived(tensor.name),
        "{}: the model that config.json describes has no use for {}. Do the two belong together?",
        reader_.file_of(tensor).string(), tensor.name);
  }
}

void StoredWeights::check_equal(const StoredTensor& original, const StoredTensor& copy) const {
  parallel_for(numel(original.shape), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    const auto bytes_of = [&](const StoredTensor& tensor) {
      std::vector<std::byte> bytes((end - begin) * size_of(tensor.dtype));
      reader_.read(tensor, begin, end - begin, bytes.data());
      return bytes;
    };
    RONDO_CHECK(
        bytes_of(original) == bytes_of(copy),
        "{}: {} differs from {}, but config.json ties them. Set tie_word_embeddings to false.",
        reader_.file_of(copy).string(), copy.name, original.name);
  });
}

std::vector<DType> StoredWeights::load() const {
  for (const auto& [original, copy] : copies_) check_equal(original, copy);
  std::vector<DType> dtypes;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const StoredTensor& source = sources_[i];
    const Parameter& parameter = parameters_[i].parameter;
    parallel_for(numel(source.shape), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
      const auto buffer = std::make_unique_for_overwrite<float[]>(end - begin);
      reader_.read(source, begin, end - begin, buffer.get());
      write_weights(parameter, begin, end - begin, buffer.get(), source.dtype);
    });
    state_of(parameter).has_values = true;
    dtypes.push_back(source.dtype);
  }
  return dtypes;
}

void write_weights_folder(const std::filesystem::path& folder,
                          const std::vector<NamedParameter>& parameters,
                          const std::vector<DType>& dtypes) {
  std::vector<TensorSource> sources;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i].parameter;
    sources.push_back(
        {parameters[i].name, dtypes[i], parameter.shape(),
         [&parameter, dtype = dtypes[i]](std::int64_t first, std::int64_t count, void* out) {
           read_weights(parameter, first, count, out, dtype);
         }});
  }
  write_safetensors_folder(folder, sources, kShardBytes);
}

}  // namespace rondo
