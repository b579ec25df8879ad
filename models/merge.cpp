#include "rondo/models/merge.h"

#include <algorithm>

#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/weight_formats.h"
#include "rondo/models/composite.h"

namespace rondo {
namespace {

// What an adapter adds to a stack of matrices as they are stored: left times right, for each.
struct Update {
  std::int64_t rows, columns, rank;
  std::vector<float> left;   // [stack, rows, rank], scaled
  std::vector<float> right;  // [stack, rank, columns]

  void add_to(std::int64_t first, std::int64_t count, float* values) const {
    const std::int64_t top = first / columns;
    parallel_for(ceil_div(first + count, columns) - top, 16,
                 [&](std::int64_t begin, std::int64_t end) {
                   std::vector<float> sums(columns);
                   for (std::int64_t row = top + begin; row < top + end; ++row) {
                     std::ranges::fill(sums, 0.0F);
                     for (std::int64_t r = 0; r < rank; ++r) {
                       const float factor = left[row * rank + r];
                       const float* terms = &right[(row / rows * rank + r) * columns];
                       for (std::int64_t i = 0; i < columns; ++i) sums[i] += factor * terms[i];
                     }
                     for (std::int64_t at = std::max(first, row * columns);
                          at < std::min(first + count, (row + 1) * columns); ++at)
                       values[at - first] += sums[at - row * columns];
                   }
                 });
  }
};

// Which of the adapter's pairs changes a tensor, and how it lies there.
struct Target {
  std::string name;
  LowRank low_rank;
  std::int64_t stack = 1;
  /// B's side runs along the stored rows, not down the columns.
  bool is_transposed = false;
  /// Of the tensor, within the stack.
  std::int64_t first_element = 0;
};

class Merger {
 public:
  Merger(const LanguageModel& model, const StoredWeights& base, std::optional<DType> dtype)
      : config_(model.config()),
        adapter_config_(*model.adapter()),
        adapter_(*model.stored_adapter()),
        reader_(base.reader()),
        dtype_(dtype) {}

  /// A config can say that all the experts are in MXFP4, or none.
  bool keeps_mxfp4() const {
    return config_.experts.are_mxfp4 &&
           std::ranges::none_of(adapter_.reader().tensors(), [](const StoredTensor& tensor) {
             return tensor.name.find(".experts.") != std::string::npos;
           });
  }

  std::vector<TensorSource> sources() {
    const bool expands = !keeps_mxfp4();
    std::vector<TensorSource> all;
    for (const StoredTensor& tensor : reader_.tensors()) {
      if (expands && tensor.name.ends_with(kMxfp4Scales)) continue;
      all.push_back(expands && tensor.name.ends_with(kMxfp4Codes) ? expanded(tensor)
                                                                  : source_of(tensor.name, tensor));
    }
    if (!config_.tuning.unties_head) return all;
    const StoredTensor* head = reader_.find(kHeadName);
    const StoredTensor* embedding = reader_.find(kEmbeddingName);
    if (embedding == nullptr) embedding = reader_.find(published_name(kEmbeddingName));
    if (head == nullptr) all.push_back(source_of(kHeadName, *embedding));
    if (embedding == nullptr) all.push_back(source_of(kEmbeddingName, *head));
    return all;
  }

 private:
  std::optional<Target> target_of(const std::string& stored, const Shape& shape) const {
    if (is_carried(stored)) return std::nullopt;
    const std::string name = text_name(stored);
    const std::optional<StackedPlace> place = stacked_place_of(name);
    if (place || (shape.size() == 3 && name.ends_with("_proj"))) {
      const std::string module = place ? place->module : name.substr(0, name.rfind('.'));
      const bool is_down = place ? place->is_down : name.ends_with("down_proj");
      const bool inputs_first = config_.experts.style == ExpertsConfig::Style::gpt_oss;
      const auto own = adapter_config_.of_experts(
          module, is_down ? ExpertMatrix::down : ExpertMatrix::gate_up, inputs_first);
      if (!own) return std::nullopt;
      return Target{module + '.' + own->prefix, *own, config_.experts.count,
                    inputs_first != own->is_swapped, place ? place->index * numel(shape) : 0};
    }
    const std::string module = name.substr(0, name.rfind('.'));
    if (!name.ends_with(".weight") || adapter_.find(module + kLoraA) == nullptr)
      return std::nullopt;
    const std::optional<LowRank> own = adapter_config_.of_module(module);
    return own ? std::optional(Target{module + '.', *own}) : std::nullopt;
  }

  // Tensors are written in turn, so each is made about once.
  const Update& update_of(const Target& target) {
    if (const auto found = updates_.find(target.name); found != updates_.end())
      return found->second;
    if (updates_.size() == 2) updates_.clear();  // Qwen's experts alternate between two
    const auto read = [&](const char* suffix) {
      return adapter_.reader().read(*adapter_.find(target.name + suffix)).to(DType::fp32);
    };
    const Tensor a = read("lora_A.weight");
    const Tensor b = read("lora_B.weight");
    const std::int64_t rank = target.low_rank.rank;
    const auto of_a = [&, values = a.elements<float>()](auto matrix, auto r, auto i) {
      return values[(matrix * rank + r) * a.size(1) + i];
    };
    const auto of_b = [&, values = b.elements<float>()](auto matrix, auto r, auto i) {
      return values[(i * rank + r) * target.stack + matrix];
    };
    const bool flips = target.is_transposed;
    Update update{flips ? a.size(1) : b.size(0), flips ? b.size(0) : a.size(1), rank};
    for (std::int64_t m = 0; m < target.stack; ++m) {
      for (std::int64_t i = 0; i < update.rows; ++i) {
        for (std::int64_t r = 0; r < rank; ++r)
          update.left.push_back(
              static_cast<float>(target.low_rank.scale * (flips ? of_a(m, r, i) : of_b(m, r, i))));
      }
      for (std::int64_t r = 0; r < rank; ++r) {
        for (std::int64_t i = 0; i < update.columns; ++i)
          update.right.push_back(flips ? of_b(m, r, i) : of_a(m, r, i));
      }
    }
    return updates_[target.name] = std::move(update);
  }

  TensorSource changed(const std::string& name, DType own, const Shape& shape, FloatSource read) {
    const DType dtype = dtype_.value_or(own);
    return {name, dtype, shape,
            [this, dtype, read = std::move(read), target = target_of(name, shape)](
                std::int64_t first, std::int64_t count, void* out) {
              std::vector<float> values(count);
              read(first, count, values.data());
              if (target)
                update_of(*target).add_to(target->first_element + first, count, values.data());
              convert(values.data(), DType::fp32, out, dtype, count);
            }};
  }

  TensorSource source_of(const std::string& name, const StoredTensor& base) {
    const bool is_tied = config_.tied_head && !config_.tuning.unties_head &&
                         (name == kHeadName || text_name(name) == kEmbeddingName);
    const StoredTensor* whole = adapter_.find(text_name(name));
    if (is_tied && whole == nullptr)
      whole = adapter_.find(name == kHeadName ? kEmbeddingName : kHeadName);
    const SafetensorsReader* reader = whole != nullptr ? &adapter_.reader() : &reader_;
    const StoredTensor* tensor = whole != nullptr ? whole : &base;
    if (!is_compute_dtype(base.dtype) || is_carried(name) ||
        (tensor->dtype == dtype_.value_or(base.dtype) && !target_of(name, base.shape))) {
      return {name, tensor->dtype, tensor->shape,
              [=](std::int64_t first, std::int64_t count, void* out) {
                reader->read(*tensor, first, count, out);
              }};
    }
    return changed(name, base.dtype, tensor->shape, [=](auto first, auto count, float* out) {
      std::vector<float> stored(count);
      reader->read(*tensor, first, count, stored.data());
      convert(stored.data(), tensor->dtype, out, DType::fp32, count);
    });
  }

  TensorSource expanded(const StoredTensor& codes) {
    const std::string name = codes.name.substr(0, codes.name.size() - kMxfp4Codes.size());
    const StoredTensor& scales = *reader_.find(name + std::string(kMxfp4Scales));
    const Shape shape = {codes.shape[0], 2 * codes.shape[2] * codes.shape[3], codes.shape[1]};
    const std::int64_t each = shape[1] * shape[2];
    return changed(name, DType::bf16, shape, [&, each](auto first, auto count, float* out) {
      for (std::int64_t at = first; at < first + count;) {
        if (const std::pair wanted(&codes, at / each); wanted != expert_) {
          expert_ = wanted;
          expert_values_ = read_mxfp4_expert(reader_, codes, scales, at / each);
        }
        const std::int64_t size = std::min(first + count - at, each - at % each);
        out = std::copy_n(&expert_values_[at % each], size, out);
        at += size;
      }
    });
  }

  const DecoderConfig& config_;
  const AdapterConfig& adapter_config_;
  const StoredAdapter& adapter_;
  const SafetensorsReader& reader_;
  std::optional<DType> dtype_;
  std::map<std::string, Update> updates_;
  std::pair<const StoredTensor*, std::int64_t> expert_ = {};
  std::vector<float> expert_values_;
};

}  // namespace

void write_merged(LanguageModel& model, const StoredWeights& base, std::optional<DType> dtype,
                  const std::filesystem::path& folder) {
  check_holds_no_adapter(folder);
  Merger merger(model, base, dtype);
  const std::vector<TensorSource> sources = merger.sources();
  check_room_for(folder, sources);
  write_safetensors_folder(folder, sources, kShardBytes);
  Json changes = Json::object();
  if (merger.keeps_mxfp4())
    changes["quantization_config"] = model.files().config()["quantization_config"];
  if (model.config().tuning.unties_head) changes["tie_word_embeddings"] = false;
  model.files().write(folder, dtype.value_or(declared_dtype_of(model.folder())), changes);
}

}  // namespace rondo
