#include "rondo/models/causal_lm.h"

#include "rondo/core/device.h"
#include "rondo/models/hub/hub.h"
#include "rondo/models/language_model.h"

namespace rondo {

const Layers& CausalLm::layers() const { return model_->decoder().layers(); }

const std::shared_ptr<const Loss>& CausalLm::loss() const { return model_->decoder().loss(); }

const std::shared_ptr<const Layer>& CausalLm::head() const { return model_->decoder().head(); }

std::vector<NamedParameter> CausalLm::named_parameters() const {
  return model_->decoder().named_parameters();
}

std::vector<Parameter> CausalLm::parameters() const { return model_->decoder().parameters(); }

void CausalLm::save(const std::filesystem::path& folder, std::optional<DType> dtype) const {
  model_->save(folder, dtype);
}

const std::shared_ptr<LanguageModel>& inside_of(const CausalLm& model) { return model.model_; }

CausalLm load_causal_lm(const std::string& folder_or_id, const LoadOptions& options) {
  DType dtype = options.dtype.value_or(DType::fp32);
  if (!options.dtype && find_cuda_devices().count > 0) dtype = DType::bf16;
  const Recipe recipe{folder_or_id,      options.adapter,    options.lora,
                      options.quantize,  !options.trainable, /*stays_narrow=*/false,
                      options.add_tokens};
  check_recipe(recipe);
  // The config comes first, so that a model that cannot run is refused before its weights download.
  auto model = std::make_shared<LanguageModel>(
      resolve_model(folder_or_id, HubFiles::text, options.log), dtype, recipe, options.log);
  if (!options.map_weights.empty()) model->map_weights(options.map_weights);
  ThreadPool threads;
  const ThreadPool::Scope scope(threads);
  std::optional<StoredWeights> weights;
  if (!options.from_scratch) {
    weights.emplace(
        model->match_weights(resolve_model(folder_or_id, HubFiles::all, options.log), options.log));
  }
  model->load(weights ? &*weights : nullptr, options.seed, options.log);
  return CausalLm(std::move(model));
}

}  // namespace rondo
