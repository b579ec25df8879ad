#pragma once

#include <span>
#include <vector>

#include "rondo/models/decoder.h"
#include "rondo/models/weight_carousel.h"

namespace rondo {

/// The most that a Decoding is asked for.
struct DecodingBounds {
  /// Of all the sequences that are under way, with the tokens that they may yet get.
  std::int64_t cache_rows = 0;
  /// In one call.
  std::int64_t sequences = 0;
  std::int64_t tokens = 0;
};

/// A decoder with a cache of keys and values, on one device or on the host.
class Decoding {
 public:
  struct Needs {
    std::size_t cache = 0;
    std::size_t activations = 0;
    /// See WeightCarousel::least_bytes.
    std::size_t weights = 0;
  };
  /// The decoder need not be loaded.
  static Needs needs(const Decoder& decoder, const DecoderConfig& config, DType dtype,
                     const DecodingBounds& bounds);

  /// `weight_room` is what the weights may take of the device.
  Decoding(const Decoder& decoder, const DecoderConfig& config, DType dtype,
           std::shared_ptr<Device> device, const DecodingBounds& bounds, std::size_t weight_room);

  struct Sequence {
    /// All of its tokens so far.
    std::span<const std::int32_t> ids;
    /// Its place in the cache.
    std::int64_t first_row;
    /// Its number, below the bounds' `sequences`.
    std::int32_t place = 0;
  };
  // Both return each sequence's next logits, in fp32 on the host.
  Tensor start(std::span<const Sequence> sequences) { return run(sequences, true); }
  /// For sequences that have one more token than at their last call.
  Tensor advance(std::span<const Sequence> sequences) { return run(sequences, false); }

  std::size_t streamed_bytes() const { return weights_.streamed_bytes(); }

 private:
  class HostAllocator final : public Allocator {
    std::shared_ptr<Storage> allocate(std::size_t bytes, Stream& /*stream*/) override {
      return allocate_host(bytes);
    }
  };

  Tensor run(std::span<const Sequence> sequences, bool is_start);
  Value describe_places(const Value& input, std::span<const Sequence> sequences,
                        std::span<const std::int32_t> offsets) const;
  Value embed(const Value& input);
  Value run_layer(std::size_t index, const Value& input);

  const Decoder& decoder_;
  std::int64_t hidden_size_;
  DType dtype_;
  std::shared_ptr<Device> device_;
  HostStream host_stream_;
  HostAllocator host_allocator_;
  Stream& stream_;
  Allocator& allocator_;
  /// All but the embedding, and then the head.
  Layers layers_;
  WeightCarousel weights_;
  /// For each of them that has a mixer.
  std::vector<std::optional<Value>> caches_;
  /// Of DeltaNets' convolutions, or 0.
  std::int64_t taps_;
};

}  // namespace rondo
