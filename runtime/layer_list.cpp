#include "rondo/runtime/layer_list.h"

#include <algorithm>
#include <unordered_set>

#include "rondo/core/check.h"

namespace rondo {
namespace {

const Module& module_of(const ListedLayer& listed) {
  return listed.layer ? static_cast<const Module&>(*listed.layer) : *listed.loss;
}

std::vector<BlockUse> blocks_of(const Module& module, bool with_gradients) {
  std::vector<BlockUse> uses;
  for (const Parameter& parameter : module.parameters()) {
    const std::shared_ptr<ParameterBlock>& block = state_of(parameter).block();
    auto use = std::find_if(uses.begin(), uses.end(),
                            [&](const BlockUse& other) { return other.block == block; });
    if (use == uses.end()) use = uses.insert(use, {block, block->update()});
    if (!parameter.trainable()) use->frozen.push_back(parameter);
    use->needs_gradient |= with_gradients && parameter.trainable();
  }
  return uses;
}

}  // namespace

bool BlockUse::is_updated() const {
  return !update.valid() || update.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void BlockUse::wait_for_update() const {
  if (update.valid()) update.wait();
}

LayerList list_layers(const Layers& layers, const std::shared_ptr<const Loss>& loss,
                      bool with_gradients) {
  LayerList list;
  for (const auto& layer : layers) {
    if (layer->runs_on_host()) {
      RONDO_CHECK(list.host_layers++ == list.size(),
                  "layer {} runs on the host, after one that does not. Only the first layers can.",
                  list.size());
    }
    list.layers.push_back({layer, nullptr, blocks_of(*layer, with_gradients)});
  }
  if (loss) list.layers.push_back({nullptr, loss, blocks_of(*loss, with_gradients)});

  list.first_trained = list.size();
  std::unordered_set<const ParameterBlock*> written;
  for (int index = list.size() - 1; index >= 0; --index) {
    for (BlockUse& use : list.layers[index].blocks) {
      if (!use.needs_gradient) continue;
      use.writes_gradient = written.insert(use.block.get()).second;
      list.first_trained = index;
    }
  }
  RONDO_CHECK(!with_gradients || !written.empty(), "the model has no trainable parameter");
  return list;
}

void check_initialized(const LayerList& list) {
  for (int index = 0; index < list.size(); ++index) {
    for (const auto& [name, parameter] : module_of(list[index]).named_parameters()) {
      RONDO_CHECK(state_of(parameter).has_values,
                  "{} of layer {} has no values. Load or initialize the model.", name, index);
    }
  }
}

}  // namespace rondo
