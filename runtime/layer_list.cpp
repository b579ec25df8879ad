#include "rondo/runtime/layer_list.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "rondo/core/buffer_state.h"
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
    if (use == uses.end()) use = uses.insert(use, {block});
    (parameter.trainable() ? use->trainable : use->frozen).push_back(parameter);
    use->needs_gradient |= with_gradients && parameter.trainable();
  }
  return uses;
}

ListedLayer listed(std::shared_ptr<const Layer> layer, std::shared_ptr<const Loss> loss, int index,
                   bool with_gradients) {
  ListedLayer result{std::move(layer), std::move(loss)};
  for (const auto& [name, parameter] : module_of(result).named_parameters()) {
    RONDO_CHECK(state_of(parameter).placement->block,
                "{} of layer {} has no memory yet. Load or initialize the model, with its loss.",
                name, index);
  }
  result.blocks = blocks_of(module_of(result), with_gradients);
  for (const NamedBuffer& named : module_of(result).named_buffers())
    result.buffers.push_back({named.buffer});
  return result;
}

void mark_shared(LayerList& list) {
  std::unordered_map<const void*, int> users;
  std::unordered_set<const void*> on_host;
  for (int index = 0; index < list.size(); ++index) {
    for (const BlockUse& use : list[index].blocks) {
      users[use.block.get()] += index >= list.host_layers ? 1 : 0;
      if (index < list.host_layers) on_host.insert(use.block.get());
    }
    for (const BufferUse& use : list[index].buffers) ++users[&state_of(use.buffer)];
  }
  for (ListedLayer& layer : list.layers) {
    for (BlockUse& use : layer.blocks) {
      use.is_shared = users[use.block.get()] > 1;
      use.is_only_use = !use.is_shared && !on_host.contains(use.block.get());
    }
    for (BufferUse& use : layer.buffers) use.is_shared = users[&state_of(use.buffer)] > 1;
  }
}

}  // namespace

LayerList list_layers(const Layers& layers, const std::shared_ptr<const Loss>& loss,
                      bool with_gradients, bool input_needs_gradient) {
  LayerList list{.input_needs_gradient = input_needs_gradient, .is_training = with_gradients};
  for (const auto& layer : layers) {
    if (layer->runs_on_host()) {
      RONDO_CHECK(list.host_layers++ == list.size(),
                  "layer {} runs on the host, after one that does not. Only the first layers can.",
                  list.size());
    }
    list.layers.push_back(listed(layer, nullptr, list.size(), with_gradients));
  }
  if (loss) list.layers.push_back(listed(nullptr, loss, list.size(), with_gradients));
  mark_shared(list);

  list.first_trained = list.size();
  std::unordered_set<const ParameterBlock*> written;
  for (int index = list.size() - 1; index >= 0; --index) {
    for (BlockUse& use : list.layers[index].blocks) {
      if (!use.needs_gradient) continue;
      use.writes_gradient = written.insert(use.block.get()).second;
      list.first_trained = index;
    }
  }
  if (input_needs_gradient) list.first_trained = 0;
  RONDO_CHECK(!with_gradients || !loss || list.first_trained < list.size(),
              "the model has no trainable parameter");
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
