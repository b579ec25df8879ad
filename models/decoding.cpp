#include "rondo/models/decoding.h"

#include "rondo/core/parameter_block.h"
#include "rondo/kernels/ops.h"

namespace rondo {
namespace {

Layers device_layers(const Decoder& decoder) {
  Layers layers(decoder.layers().begin() + 1, decoder.layers().end());
  layers.push_back(decoder.head());
  return layers;
}

}  // namespace

Decoding::Needs Decoding::needs(const Decoder& decoder, const DecoderConfig& config, DType dtype,
                                const DecodingBounds& bounds) {
  const std::shared_ptr<Device> device = make_shape_only_device();
  Decoding trial(decoder, config, dtype, device, bounds, SIZE_MAX);
  Needs needs{.weights = WeightCarousel::least_bytes(trial.layers_)};
  for (const std::optional<Value>& cache : trial.caches_) {
    for (const Tensor& part : tensors_of(cache.value_or(Value())))
      needs.cache += aligned_size(part.bytes());
  }
  const std::size_t before = device->bytes_in_use();
  const std::vector<std::int32_t> ids(bounds.tokens);
  std::vector<Sequence> sequences(bounds.sequences, {std::span(ids).first(1), 0});
  sequences[0].ids = ids;
  trial.start(sequences);
  // Smaller calls may leave other gaps.
  needs.activations = (device->reach() - before) * 3 / 2;
  return needs;
}

Decoding::Decoding(const Decoder& decoder, const DecoderConfig& config, DType dtype,
                   std::shared_ptr<Device> device, const DecodingBounds& bounds,
                   std::size_t weight_room)
    : decoder_(decoder),
      hidden_size_(config.hidden_size),
      dtype_(dtype),
      device_(std::move(device)),
      stream_(device_ ? device_->add_stream() : host_stream_),
      allocator_(device_ ? static_cast<Allocator&>(*device_) : host_allocator_),
      layers_(device_layers(decoder)),
      weights_(layers_, device_.get(), stream_, weight_room),
      caches_(layers_.size()),
      taps_(config.conv_taps) {
  const auto rows = [&](std::int64_t count, std::int64_t width, DType of) {
    return allocate_tensor(allocator_, stream_, {count, width}, of);
  };
  const DeltaHeads& heads = config.delta_heads;
  for (std::size_t block = 0; block < config.blocks.size(); ++block) {
    std::optional<Value>& cache = caches_[decoder.mixing_layers()[block] - 1];
    if (config.blocks[block].is_linear) {
      cache = Value::List{rows(bounds.sequences, heads.state_size(), DType::fp32),
                          rows(bounds.sequences, taps_ * heads.qkv_width(), dtype)};
    } else {
      cache = rows(bounds.cache_rows, 2L * config.heads.key_value * config.heads.size, dtype);
    }
  }
}

// For DeltaNets. A sequence's "last_tokens" count from 1, with 0 for those before its start.
Value Decoding::describe_places(const Value& input, std::span<const Sequence> sequences,
                                std::span<const std::int32_t> offsets) const {
  std::vector<std::int32_t> places;
  std::vector<std::int32_t> last_tokens;
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    places.push_back(sequences[i].place);
    for (auto token = static_cast<std::int32_t>(offsets[i + 1] - taps_); token < offsets[i + 1];
         ++token)
      last_tokens.push_back(token < offsets[i] ? 0 : token + 1);
  }
  return input.with("places", Tensor::from(places))
      .with("last_tokens", Tensor::from(last_tokens))
      .with("one_each", Tensor::from(std::vector(offsets.begin(), offsets.end())));
}

Value Decoding::embed(const Value& input) {
  if (stream_.kind() == DeviceKind::shape_only)
    return input.with("hidden", empty({input["ids"].tensor().numel(), hidden_size_}, dtype_));
  const Layer& embedding = *decoder_.layers().front();
  ParameterBlock& block = *state_of(embedding.parameters().front()).block();
  block.wait_for_update();
  const Binding binding{&block, block.weights()};
  const Context context(host_stream_, host_allocator_, {.bindings = {&binding, 1}});
  return embedding.forward(input);
}

Value Decoding::run_layer(std::size_t index, const Value& input) {
  PassState pass;
  const Context context(stream_, allocator_,
                        {.bindings = weights_.bindings(index), .pass = &pass, .is_decoding = true});
  return layers_[index]->forward(caches_[index] ? input.with("cache", *caches_[index]) : input);
}

Tensor Decoding::run(std::span<const Sequence> sequences, bool is_start) {
  std::vector<std::int32_t> ids;
  std::vector<std::int32_t> positions;
  std::vector<std::int32_t> slots;
  std::vector<std::int32_t> offsets = {0};
  std::vector<std::int32_t> last_rows;
  std::int64_t longest = 0;
  for (const Sequence& sequence : sequences) {
    const auto length = static_cast<std::int32_t>(sequence.ids.size());
    for (std::int32_t i = is_start ? 0 : length - 1; i < length; ++i) {
      ids.push_back(sequence.ids[i]);
      positions.push_back(i);
      slots.push_back(static_cast<std::int32_t>(sequence.first_row + i));
    }
    offsets.push_back(static_cast<std::int32_t>(ids.size()));
    last_rows.push_back(offsets.back() - 1);
    longest = std::max<std::int64_t>(longest, length);
  }
  Value value = Value::Map{{"ids", Tensor::from(ids)},
                           {"positions", Tensor::from(positions)},
                           {"slots", Tensor::from(slots)}};
  if (is_start) value = value.with("offsets", Tensor::from(offsets)).with("max_length", longest);
  if (taps_ > 0) value = describe_places(value, sequences, offsets);

  const Context context(stream_, allocator_);
  const auto on_device = [&](const Tensor& tensor) {
    return device_ && tensor.on_host() ? copy_here(tensor) : tensor;
  };
  value = map_tensors(embed(value), on_device);
  const std::size_t norm = layers_.size() - 2;
  for (std::size_t i = 0; i < layers_.size(); ++i) {
    if (i == norm && is_start) {
      value = value.with(
          "hidden", index_select(value["hidden"].tensor(), 0, on_device(Tensor::from(last_rows))));
    }
    value = run_layer(i, value);
  }
  if (stream_.kind() == DeviceKind::shape_only) return {};
  const Tensor logits = value.tensor().to_host();
  return logits.dtype() == DType::fp32 ? logits : logits.to(DType::fp32);
}

}  // namespace rondo
