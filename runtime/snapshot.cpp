#include "rondo/runtime/snapshot.h"

#include <atomic>
#include <cstring>
#include <map>

#include "rondo/core/checksum.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/optim/loss_scale.h"
#include "rondo/runtime/scheduler.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

std::string previous_name(const NamedParameter& named) { return named.name + "/previous"; }

Tensor part_of(const Tensor& array, const Parameter& parameter) {
  return view(array, state_of(parameter).offset(), parameter.shape());
}

Sink sink_of(const Tensor& tensor, const Shape& whole_shape, std::int64_t start = 0) {
  return {tensor.dtype(),
          whole_shape,
          {start, start + tensor.numel()},
          [tensor, start](std::int64_t first, std::int64_t count, const void* from) {
            std::memcpy(element_at(address_of(tensor), tensor.dtype(), first - start), from,
                        count * size_of(tensor.dtype()));
          }};
}

// `tensor` has the whole one's elements from `start` on.
TensorSource source_of(const std::string& name, const Tensor& tensor, std::int64_t start = 0) {
  return {name, tensor.dtype(), tensor.shape(),
          [tensor, start](std::int64_t first, std::int64_t count, void* out) {
            std::memcpy(out, element_at(address_of(tensor), tensor.dtype(), first - start),
                        count * size_of(tensor.dtype()));
          }};
}

// The optimizer's arrays themselves.
std::vector<NamedState> optimizer_state(const TrainingState& state, const NamedParameter& named) {
  if (!named.parameter.trainable()) return {};
  std::vector<NamedState> parts = state.optimizer.stored_state(named.parameter);
  for (NamedState& part : parts) part.name = named.name + '/' + part.name;
  return parts;
}

}  // namespace

Snapshot::Snapshot(const TrainingState& state) : state_(state) {
  for (const NamedBuffer& named : state.buffers) buffers_.push_back(named.buffer.read());
  Scheduler& scheduler = scheduler_of(state.pipeline);
  steps_ = scheduler.steps();
  scaler_ = scheduler.options().loss_scaler;
  if (scaler_) next_scale_ = next_scale(*scaler_);

  std::vector<const ParameterBlock*> blocks;
  for (const NamedParameter& named : state.parameters)
    blocks.push_back(state_of(named.parameter).block().get());
  const Signal released = released_.get_future();
  const Workers::Lock lock = scheduler.workers().lock(blocks);
  for (const NamedParameter& named : state.parameters) {
    ParameterBlock& block = *state_of(named.parameter).block();
    arrays_.push_back({block.book_weights(/*may_lag=*/false, released).weights,
                       block.book_weights(/*may_lag=*/true, released).weights});
  }
  // Only the update thread writes the masters, the moments and the scale, so it is held up.
  const auto updated = std::make_shared<std::promise<void>>();
  updated_ = updated->get_future();
  scheduler.workers().post_update(lock, [updated, released] {
    updated->set_value();
    released.wait();
  });
}

void Snapshot::release() {
  std::call_once(release_once_, [&] { released_.set_value(); });
}

Json Snapshot::write(const fs::path& folder) {
  updated_.wait();
  Json record = {{"steps", steps_}};
  if (scaler_) {
    const ScalerPosition position = position_of(*scaler_);
    record["loss_scaler"] = {{"scale", position.scale},
                             {"good_steps", position.good_steps},
                             {"next_scale", next_scale_.get()}};
  }
  record["checksums"] = write_files(folder);
  if (state_.host) {
    for (const auto& [name, parameter] : state_.parameters)
      record[kShapes][name] = parameter.shape();
  }
  return record;
}

Json Snapshot::write_files(const fs::path& folder) {
  std::vector<TensorSource> weights;
  std::vector<TensorSource> others;
  // Every host reads all files of weights, and of the others only those with its own moments.
  std::vector<TensorSource>& for_all = state_.host ? weights : others;
  const auto add = [&](std::vector<TensorSource>& file, TensorSource whole, Range part) {
    if (!state_.host) return file.push_back(std::move(whole));
    if (part.size() > 0) file.push_back(piece_of(std::move(whole), part));
  };
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    const NamedParameter& named = state_.parameters[i];
    const Arrays& arrays = arrays_[i];
    const Range owned = owned_part(named.parameter);
    add(weights,
        {named.name, DType::fp32, named.parameter.shape(),
         [&named, &arrays](std::int64_t first, std::int64_t count, void* out) {
           load_masters(named.parameter, arrays.newest, first, count, out, DType::fp32);
         }},
        owned);
    if (address_of(arrays.trained_on) != address_of(arrays.newest))
      add(for_all, source_of(previous_name(named), part_of(arrays.trained_on, named.parameter)),
          owned);
    for (const NamedState& part : optimizer_state(state_, named)) {
      const TensorSource source = source_of(part.name, part.tensor, part.first);
      if (part.is_scalar) {
        add(for_all, source, {0, owned.begin == 0 && owned.size() > 0 ? 1 : 0});
      } else {
        add(others, source, {part.first, part.first + part.tensor.numel()});
      }
    }
  }
  for (std::size_t i = 0; i < buffers_.size(); ++i)
    weights.push_back(source_of(state_.buffers[i].name, buffers_[i]));

  // Side by side, so that training waits for neither file's sync.
  std::atomic<int> reading = 2;
  const std::function<void()> on_read = [&] {
    if (--reading == 0) release();
  };
  const SnapshotFiles files = snapshot_files(state_.host);
  std::future<std::string> of_weights = std::async(
      std::launch::async, [&] { return write_summed(folder / files.weights, weights, on_read); });
  const std::string of_others = write_summed(folder / files.optimizer, others, on_read);
  return {{files.weights, of_weights.get()}, {files.optimizer, of_others}};
}

void restore(const TrainingState& state, const fs::path& folder, const Json& record) {
  Scheduler& scheduler = scheduler_of(state.pipeline);
  scheduler.synchronize();
  // Each block that was updated in `async` is left as that update left it, with two arrays.
  std::map<std::shared_ptr<ParameterBlock>, Tensor> previous;
  for (const NamedParameter& named : state.parameters) {
    if (scheduler.options().update == UpdateMode::async && named.parameter.trainable())
      previous[state_of(named.parameter).block()];
  }
  for (auto& [block, array] : previous) array = scheduler.lag_behind(block);

  Sinks sinks;
  for (const NamedParameter& named : state.parameters) {
    const Parameter& parameter = named.parameter;
    const Shape& shape = parameter.shape();
    sinks[named.name] = {DType::fp32,
                         shape,
                         {0, numel(shape)},
                         [&parameter](std::int64_t first, std::int64_t count, const void* from) {
                           write_weights(parameter, first, count, from, DType::fp32);
                         }};
    if (const auto array = previous.find(state_of(parameter).block()); array != previous.end())
      sinks[previous_name(named)] = sink_of(part_of(array->second, parameter), shape);
    for (const NamedState& part : optimizer_state(state, named))
      sinks[part.name] = sink_of(part.tensor, part.whole_shape, part.first);
  }
  std::vector<Tensor> buffers;
  for (const NamedBuffer& named : state.buffers) {
    const Tensor& buffer = buffers.emplace_back(named.buffer.read());
    sinks[named.name] = sink_of(buffer, buffer.shape());
  }
  read_snapshot(folder, record, sinks);

  for (std::size_t i = 0; i < buffers.size(); ++i) state.buffers[i].buffer.write(buffers[i]);
  scheduler.set_steps(record.at("steps"));
  if (const auto stored = record.find("loss_scaler"); stored != record.end()) {
    if (const std::optional<LossScaler>& scaler = scheduler.loss_scaler(nullptr))
      move_to(*scaler, {stored->at("scale"), stored->at("good_steps")}, stored->at("next_scale"));
  }
}

std::string checksum_of_weights(Pipeline& pipeline, const std::vector<Parameter>& parameters) {
  const ThreadPool::Scope threads(scheduler_of(pipeline).workers().threads());
  std::vector<std::string> parts(parameters.size());
  parallel_for(std::ssize(parameters), 1, [&](std::int64_t i, std::int64_t /*end*/) {
    if (packing_of(parameters[i]) != nullptr) {
      const std::span bytes = packed_bytes(parameters[i]);
      parts[i] = Checksum().add(bytes.data(), bytes.size()).hex();
      return;
    }
    const Tensor part = part_of(state_of(parameters[i]).block()->weights(), parameters[i]);
    parts[i] = Checksum().add(address_of(part), part.bytes()).hex();
  });
  Checksum whole;
  for (const std::string& part : parts) whole.add(part);
  return whole.hex();
}

}  // namespace rondo
