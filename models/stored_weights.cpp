#include "rondo/models/stored_weights.h"

#include <algorithm>
#include <atomic>
#include <charconv>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/parameter_block.h"
#include "rondo/core/safetensors_format.h"
#include "rondo/models/composite.h"

namespace rondo {
namespace {

constexpr std::int64_t kElementsPerPiece = 1 << 17;  // stays in cache between read and conversion
constexpr std::int64_t kMxfp4Block = FourBitTensor{WeightFormat::mxfp4}.block();

bool is_table(std::string_view name) { return name == kEmbeddingName || name == kHeadName; }

// Older checkpoints store RoPE's frequencies, which transformers also ignores.
bool is_derived(std::string_view name) { return name.ends_with("rotary_emb.inv_freq"); }

}  // namespace

class StoredWeights::Matcher {
 public:
  Matcher(StoredWeights& weights, const std::filesystem::path& folder, const DecoderConfig& config)
      : weights_(weights), reader_(*weights.reader_), folder_(folder), config_(config) {}

  Source source_of(const std::string& name, Shape shape) {
    if (is_table(name)) shape[0] = config_.tuning.stored_vocab_size.value_or(shape[0]);
    if (config_.experts.are_mxfp4 && shape.size() == 3) {
      const Shape blocks = {shape[0], shape[2], shape[1] / kMxfp4Block};
      return {need(name + std::string(kMxfp4Codes), {blocks[0], blocks[1], blocks[2], 16}, true),
              need(name + std::string(kMxfp4Scales), blocks, true)};
    }
    if (config_.tied_head && is_table(name)) {
      const StoredTensor* embedding = match(kEmbeddingName, shape);
      const StoredTensor* head = match(kHeadName, shape);
      if (embedding != nullptr && head != nullptr) weights_.copies_.emplace_back(*embedding, *head);
      return {embedding == nullptr && head != nullptr ? *head : need(kEmbeddingName, shape)};
    }
    const std::optional<StackedPlace> place = stacked_place_of(name);
    if (place && find(name) == nullptr) {
      const StoredTensor* stack =
          match(place->module + (place->is_down ? ".down_proj" : ".gate_up_proj"),
                {config_.experts.count, shape[0] * (place->is_down ? 1 : 2), shape[1]});
      if (stack != nullptr) {
        return {{stack->name, stack->dtype, shape, stack->file,
                 stack->offset + place->index * numel(shape) * size_of(stack->dtype)}};
      }
    }
    return {need(name, shape)};
  }

  bool has_used(const StoredTensor& tensor) const { return used_.contains(&tensor); }

 private:
  const StoredTensor* find(const std::string& name) const {
    const StoredTensor* tensor = reader_.find(name);
    return tensor != nullptr ? tensor : reader_.find(published_name(name));
  }

  const StoredTensor* match(const std::string& name, const Shape& shape, bool as_bytes = false) {
    const StoredTensor* tensor = find(name);
    if (tensor == nullptr) return tensor;
    const std::filesystem::path& file = reader_.file_of(*tensor);
    RONDO_CHECK(as_bytes ? tensor->dtype == DType::uint8 : is_compute_dtype(tensor->dtype),
                "{}: {} is {}. {}", file.string(), name, to_string(tensor->dtype),
                as_bytes
                    ? "MXFP4 is stored as uint8."
                    : "Rondo reads fp32, bf16 and fp16 weights. If the model is quantised, use "
                      "the original, with --quantize nf4.");
    RONDO_CHECK(tensor->shape == shape,
                "{}: {} has the shape {}, but config.json makes it {}. Do the two belong together?",
                file.string(), name, to_string(tensor->shape), to_string(shape));
    used_.insert(tensor);
    return tensor;
  }

  const StoredTensor& need(const std::string& name, const Shape& shape, bool as_bytes = false) {
    const StoredTensor* tensor = match(name, shape, as_bytes);
    RONDO_CHECK(tensor != nullptr,
                "{}: the weights lack {}, which config.json calls for. Do the two belong together?",
                folder_.string(), name);
    return *tensor;
  }

  StoredWeights& weights_;
  const SafetensorsReader& reader_;
  const std::filesystem::path& folder_;
  const DecoderConfig& config_;
  std::set<const StoredTensor*> used_;
};

StoredWeights::StoredWeights(const std::filesystem::path& folder,
                             std::vector<NamedParameter> parameters, const DecoderConfig& config)
    : reader_(std::make_shared<SafetensorsReader>(SafetensorsReader::open_folder(folder))),
      parameters_(std::move(parameters)),
      has_stray_file_(std::filesystem::exists(folder / safetensors::kWeightsName)) {
  Matcher matcher(*this, folder, config);
  const NewTokens& added = config.tuning.new_tokens;
  new_rows_ = {added.first_id, added.first_id + std::ssize(added.texts)};
  for (const auto& [name, parameter] : parameters_) {
    by_name_[name] = sources_.size();
    sources_.push_back(matcher.source_of(name, parameter.shape()));
  }
  for (const StoredTensor& tensor : reader_->tensors()) {
    if (reader_->file_of(tensor).filename() == safetensors::kWeightsName) has_stray_file_ = false;
    RONDO_CHECK(
        matcher.has_used(tensor) || is_derived(tensor.name) ||
            (config.gated_attention && is_carried(tensor.name)),
        "{}: the model that config.json describes has no use for {}. Do the two belong together?",
        reader_->file_of(tensor).string(), tensor.name);
  }
}

const StoredTensor& StoredWeights::tensor_of(const std::string& name) const {
  return sources_[by_name_.at(name)].tensor;
}

// As the mean of the rows that have tokens, so that the model's other predictions hardly change.
void StoredWeights::start_new_rows(const StoredTensor& table, const Parameter& parameter) const {
  const std::int64_t width = table.shape[1];
  const std::int64_t rows = std::min(new_rows_.begin, table.shape[0]);
  std::vector<double> sums(width);
  std::vector<float> stored(width);
  std::vector<float> values(width);
  for (std::int64_t row = 0; row < rows; ++row) {
    reader_->read(table, row * width, width, stored.data());
    convert(stored.data(), table.dtype, values.data(), DType::fp32, width);
    for (std::int64_t i = 0; i < width; ++i) sums[i] += values[i];
  }
  for (std::int64_t i = 0; i < width; ++i)
    values[i] = static_cast<float>(sums[i] / static_cast<double>(rows));
  convert(values.data(), DType::fp32, stored.data(), table.dtype, width);
  for (std::int64_t row = rows; row < new_rows_.end; ++row)
    write_weights(parameter, row * width, width, stored.data(), table.dtype);
}

void StoredWeights::load_mxfp4(const Source& source, const Parameter& parameter) const {
  const std::int64_t elements = numel(parameter.shape());
  const bool stays_packed = packing_of(parameter) != nullptr;
  std::uint8_t* data = stays_packed ? packed_bytes(parameter).data() : nullptr;
  const std::int64_t each = elements / parameter.shape()[0];
  parallel_for(elements, each, [&](std::int64_t first, std::int64_t /*end*/) {
    if (stays_packed) {
      reader_->read(source.tensor, first / 2, each / 2, data + first / 2);
      reader_->read(*source.scales, first / kMxfp4Block, each / kMxfp4Block,
                    data + elements / 2 + first / kMxfp4Block);
    } else {
      const auto values = read_mxfp4_expert(*reader_, source.tensor, *source.scales, first / each);
      write_weights(parameter, first, each, values.data(), DType::fp32);
    }
  });
  state_of(parameter).has_values = true;
}

std::vector<DType> StoredWeights::load(const Log& log) const {
  for (const auto& [original, copy] : copies_) {
    RONDO_CHECK(
        are_equal(*reader_, original, copy),
        "{}: {} differs from {}, but config.json ties them. Set tie_word_embeddings to false.",
        reader_->file_of(copy).string(), copy.name, original.name);
  }
  std::vector<DType> dtypes;
  bool has_warned = false;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const auto& [tensor, scales] = sources_[i];
    const Parameter& parameter = parameters_[i].parameter;
    const Packing* packing = packing_of(parameter);
    if (packing != nullptr && !packing->has_four_bits() &&
        packing->narrow_dtype() != tensor.dtype && log.warning &&
        !std::exchange(has_warned, true)) {
      log.warning(fmt::format(
          "{}: {} is {}, but the frozen weights are kept in {}, the dtype that config.json gives",
          reader_->file_of(tensor).string(), tensor.name, to_string(tensor.dtype),
          to_string(packing->narrow_dtype())));
    }
    scales ? load_mxfp4(sources_[i], parameter) : load_tensor(*reader_, tensor, parameter);
    if (is_table(parameters_[i].name) && new_rows_.size() > 0) start_new_rows(tensor, parameter);
    dtypes.push_back(scales ? DType::bf16 : tensor.dtype);
  }
  return dtypes;
}

std::vector<TensorSource> StoredWeights::carried() const { return carried_tensors(reader_); }

std::vector<float> read_mxfp4_expert(const SafetensorsReader& reader, const StoredTensor& codes,
                                     const StoredTensor& scales, std::int64_t expert) {
  const Shape shape = {1, scales.shape[2] * kMxfp4Block, scales.shape[1]};
  const FourBitTensor tensor{WeightFormat::mxfp4, numel(shape)};
  std::vector<std::uint8_t> data(tensor.bytes());
  reader.read(codes, expert * tensor.elements / 2, tensor.elements / 2, data.data());
  reader.read(scales, expert * tensor.blocks(), tensor.blocks(), &data[tensor.scales_offset()]);
  std::vector<float> values(tensor.elements);
  read_mxfp4(data.data(), shape, 0, tensor.elements, values.data());
  return values;
}

std::optional<StackedPlace> stacked_place_of(const std::string& name) {
  constexpr std::string_view kExperts = ".experts.";
  const std::size_t at = name.find(kExperts);
  if (at == std::string::npos || !name.ends_with("_proj.weight")) return std::nullopt;
  std::int64_t expert = 0;
  std::from_chars(&name[at + kExperts.size()], &name[name.size()], expert);
  const bool is_down = name.ends_with("down_proj.weight");
  return StackedPlace{name.substr(0, at + kExperts.size() - 1), is_down,
                      is_down ? expert : 2 * expert + (name.ends_with("up_proj.weight") ? 1 : 0)};
}

bool are_equal(const SafetensorsReader& reader, const StoredTensor& a, const StoredTensor& b) {
  std::atomic<bool> is_equal = a.dtype == b.dtype && a.shape == b.shape;
  parallel_for(numel(a.shape), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
    const auto bytes_of = [&](const StoredTensor& tensor) {
      std::vector<std::byte> bytes((end - begin) * size_of(tensor.dtype));
      reader.read(tensor, begin, end - begin, bytes.data());
      return bytes;
    };
    if (is_equal && bytes_of(a) != bytes_of(b)) is_equal = false;
  });
  return is_equal;
}

void load_tensor(const SafetensorsReader& reader, const StoredTensor& tensor,
                 const Parameter& parameter) {
  const auto read = [&](std::int64_t first, std::int64_t count) {
    auto buffer = std::make_unique_for_overwrite<float[]>(count);
    reader.read(tensor, first, count, buffer.get());
    return buffer;
  };
  if (packing_of(parameter) != nullptr) {
    write_packed(parameter, [&](std::int64_t first, std::int64_t count, float* out) {
      convert(read(first, count).get(), tensor.dtype, out, DType::fp32, count);
    });
  } else {
    parallel_for(numel(tensor.shape), kElementsPerPiece, [&](std::int64_t begin, std::int64_t end) {
      write_weights(parameter, begin, end - begin, read(begin, end - begin).get(), tensor.dtype);
    });
  }
  state_of(parameter).has_values = true;
}

std::vector<TensorSource> sources_of(const std::vector<NamedParameter>& parameters,
                                     const std::vector<DType>& dtypes, const WeightReader& read) {
  std::vector<TensorSource> sources;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Parameter& parameter = parameters[i].parameter;
    sources.push_back(
        {parameters[i].name, dtypes[i], parameter.shape(),
         [parameter, read, dtype = dtypes[i]](std::int64_t first, std::int64_t count, void* out) {
           read(parameter, first, count, out, dtype);
         }});
  }
  return sources;
}

}  // namespace rondo
