#pragma once

#include <string>

#include "rondo/core/module.h"
#include "rondo/models/decoder_config.h"

// What mixes a block's tokens. Beside x it reads the "positions", the "offsets" and the
// "max_length". In generation it also finds a "cache" and what Decoding says of it, and without
// "offsets" it goes on from that.

namespace rondo {

class Mixer : public Module {
 public:
  virtual Tensor operator()(const Tensor& x, const Value& input) const = 0;
};

// For the module at `path`.
std::shared_ptr<Mixer> make_attention(const DecoderConfig& config, const BlockConfig& block,
                                      const std::string& path);
/// Qwen3.5's gated DeltaNet. Its cache is the states, and each sequence's last inputs.
std::shared_ptr<Mixer> make_delta_net(const DecoderConfig& config, const std::string& path);

}  // namespace rondo
