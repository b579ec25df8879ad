#pragma once

#include <vector>

#include "rondo/core/context.h"
#include "rondo/core/parameter_block.h"

namespace rondo {

/// One layer's use of a block of parameters.
struct BlockUse {
  std::shared_ptr<ParameterBlock> block;

  bool needs_gradient = false;
  /// No later layer uses the block, so this gradient is written to the host, and those of earlier
  /// layers are added to it.
  bool writes_gradient = false;
  /// Another layer that runs on a device uses the block too.
  bool is_shared = false;
  /// No other layer does, not even one on the host.
  bool is_only_use = false;
  /// As they were when the call was made.
  std::vector<Parameter> frozen;
  std::vector<Parameter> trainable;

  std::size_t weight_bytes() const { return block->elements() * size_of(block->dtype()); }
  /// With no tensors yet. It refers to this use.
  Binding binding() const { return {.block = block.get(), .frozen = frozen}; }
};

struct BufferUse {
  Buffer buffer;
  /// Another layer has it too.
  bool is_shared = false;
};

struct ListedLayer {
  std::shared_ptr<const Layer> layer;  // null for the loss
  std::shared_ptr<const Loss> loss;
  std::vector<BlockUse> blocks;
  std::vector<BufferUse> buffers;
};

/// A model as one call sees it: its layers, then its loss if the call has one.
struct LayerList {
  std::vector<ListedLayer> layers;
  /// So many leading layers run on the host.
  int host_layers = 0;
  /// Backward stops here; `size()` if there is none.
  int first_trained = 0;
  /// Backward runs through every layer, and gives the input's gradient too.
  bool input_needs_gradient = false;
  /// See this_pass::is_training.
  bool is_training = false;
  /// See RuntimeOptions::fp16_accumulation.
  bool fp16_accumulation = false;
  /// What attention makes of long rows goes to the host, and is not recomputed. It changes no bit.
  bool saves_attention = true;

  bool makes_input_gradient(int layer) const {
    return layer > first_trained || input_needs_gradient;
  }
  int size() const { return static_cast<int>(layers.size()); }
  const ListedLayer& operator[](int index) const { return layers[index]; }
};

LayerList list_layers(const Layers& layers, const std::shared_ptr<const Loss>& loss,
                      bool with_gradients, bool input_needs_gradient = false);

/// Throws if a parameter was never loaded or initialised.
void check_initialized(const LayerList& list);

}  // namespace rondo
