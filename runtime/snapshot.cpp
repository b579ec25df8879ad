#include "rondo/runtime/snapshot.h"

#include <atomic>
#include <cstring>
#include <map>

#include "rondo/core/checksum.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/optim/loss_scale.h"
#include "rondo/runtime/scheduler.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kElementsPerPiece = 1 << 18;

std::string previous_name(const NamedParameter& named) { return named.name + "/previous"; }

Tensor part_of(const Tensor& array, const Parameter& parameter) {
  return view(array, state_of(parameter).offset(), parameter.shape());
}

// The optimizer's arrays themselves.
std::vector<NamedState> optimizer_state(const TrainingState& state) {
  std::vector<NamedState> all;
  for (const auto& [name, parameter] : state.parameters) {
    if (!parameter.trainable()) continue;
    for (const NamedState& part : state.optimizer.stored_state(parameter))
      all.push_back({name + '/' + part.name, part.tensor});
  }
  return all;
}

void add_heading(Checksum& checksum, const std::string& name, DType dtype, const Shape& shape) {
  checksum.add(name).add(to_string(dtype)).add(shape.data(), shape.size() * sizeof shape[0]);
}

TensorSource source_of(const std::string& name, const Tensor& tensor) {
  return {name, tensor.dtype(), tensor.shape(),
          [tensor](std::int64_t first, std::int64_t count, void* out) {
            std::memcpy(out, element_at(address_of(tensor), tensor.dtype(), first),
                        count * size_of(tensor.dtype()));
          }};
}

// Returns the file's checksum. Calls `on_read` before the sync, once it needs the sources no more.
std::string write_summed(const fs::path& file, std::vector<TensorSource> sources,
                         const std::function<void()>& on_read) {
  Checksum checksum;
  std::int64_t left = 0;
  for (TensorSource& source : sources) {
    left += numel(source.shape);
    source.read = [&, read = source.read](std::int64_t first, std::int64_t count, void* out) {
      read(first, count, out);
      if (first == 0) add_heading(checksum, source.name, source.dtype, source.shape);
      checksum.add(out, count * size_of(source.dtype));
      if ((left -= count) == 0) on_read();
    };
  }
  write_safetensors(file, sources);
  return checksum.hex();
}

struct Sink {
  DType dtype;
  Shape shape;
  std::function<void(std::int64_t first, std::int64_t count, const void* from)> write;
};
using Sinks = std::map<std::string, Sink>;

Sink sink_of(const Tensor& tensor) {
  return {tensor.dtype(), tensor.shape(),
          [tensor](std::int64_t first, std::int64_t count, const void* from) {
            std::memcpy(element_at(address_of(tensor), tensor.dtype(), first), from,
                        count * size_of(tensor.dtype()));
          }};
}

bool fits(const Sink& sink, const StoredTensor& tensor) {
  return sink.dtype == tensor.dtype && sink.shape == tensor.shape;
}

// Returns the file's checksum, and leaves in `sinks` those that no tensor fits.
std::string read_summed(const fs::path& file, Sinks& sinks, std::string& stranger) {
  const SafetensorsReader reader = SafetensorsReader::open_file(file);
  Checksum checksum;
  std::vector<std::int64_t> buffer(kElementsPerPiece);
  for (const StoredTensor& tensor : reader.tensors()) {
    const auto sink = sinks.find(tensor.name);
    const bool is_wanted = sink != sinks.end() && fits(sink->second, tensor);
    const std::int64_t elements = numel(tensor.shape);
    for (std::int64_t first = 0; first < elements; first += kElementsPerPiece) {
      const std::int64_t count = std::min(kElementsPerPiece, elements - first);
      reader.read(tensor, first, count, buffer.data());
      if (first == 0) add_heading(checksum, tensor.name, tensor.dtype, tensor.shape);
      checksum.add(buffer.data(), count * size_of(tensor.dtype));
      if (is_wanted) sink->second.write(first, count, buffer.data());
    }
    if (is_wanted) sinks.erase(sink);
    if (!is_wanted) stranger = tensor.name;
  }
  return checksum.hex();
}

// Returns the name of a tensor that only one side has, if there is one.
std::string read_verified(const fs::path& file, Sinks sinks, const Json& record) {
  std::string stranger;
  try {
    const std::string checksum = read_summed(file, sinks, stranger);
    RONDO_CHECK(record.at("checksums").at(file.filename().string()) == checksum,
                "{}: its checksum is wrong", file.string());
  } catch (const InputError& error) {
    throw DamagedSnapshot(error.what());
  }
  return sinks.empty() ? stranger : sinks.begin()->first;
}

void read_into(const fs::path& file, Sinks sinks, const Json& record) {
  const std::string stranger = read_verified(file, std::move(sinks), record);
  RONDO_CHECK(
      stranger.empty(),
      "{} and this run differ in {}. Resume with the model, --dtype, --update and optimizer "
      "that it was saved with.",
      file.string(), stranger);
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
  return record;
}

Json Snapshot::write_files(const fs::path& folder) {
  std::vector<TensorSource> weights;
  std::vector<TensorSource> others;
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    const NamedParameter& named = state_.parameters[i];
    const Arrays& arrays = arrays_[i];
    weights.push_back({named.name, DType::fp32, named.parameter.shape(),
                       [&named, &arrays](std::int64_t first, std::int64_t count, void* out) {
                         load_masters(named.parameter, arrays.newest, first, count, out,
                                      DType::fp32);
                       }});
    if (address_of(arrays.trained_on) != address_of(arrays.newest))
      others.push_back(
          source_of(previous_name(named), part_of(arrays.trained_on, named.parameter)));
  }
  for (std::size_t i = 0; i < buffers_.size(); ++i)
    weights.push_back(source_of(state_.buffers[i].name, buffers_[i]));
  for (const NamedState& part : optimizer_state(state_))
    others.push_back(source_of(part.name, part.tensor));

  // Side by side, so that training waits for neither file's sync.
  std::atomic<int> reading = 2;
  const std::function<void()> on_read = [&] {
    if (--reading == 0) release();
  };
  std::future<std::string> of_weights = std::async(std::launch::async, [&] {
    return write_summed(folder / kSnapshotWeights, weights, on_read);
  });
  const std::string of_others = write_summed(folder / kSnapshotOptimizer, others, on_read);
  return {{kSnapshotWeights, of_weights.get()}, {kSnapshotOptimizer, of_others}};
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

  Sinks weights;
  Sinks others;
  for (const NamedParameter& named : state.parameters) {
    const Parameter& parameter = named.parameter;
    weights[named.name] = {DType::fp32, parameter.shape(),
                           [&parameter](std::int64_t first, std::int64_t count, const void* from) {
                             write_weights(parameter, first, count, from, DType::fp32);
                           }};
    if (const auto array = previous.find(state_of(parameter).block()); array != previous.end())
      others[previous_name(named)] = sink_of(part_of(array->second, parameter));
  }
  std::vector<Tensor> buffers;
  for (const NamedBuffer& named : state.buffers)
    weights[named.name] = sink_of(buffers.emplace_back(named.buffer.read()));
  for (const NamedState& part : optimizer_state(state)) others[part.name] = sink_of(part.tensor);

  std::future<void> of_weights = std::async(
      std::launch::async, [&] { read_into(folder / kSnapshotWeights, weights, record); });
  read_into(folder / kSnapshotOptimizer, std::move(others), record);
  of_weights.get();

  for (std::size_t i = 0; i < buffers.size(); ++i) state.buffers[i].buffer.write(buffers[i]);
  scheduler.set_steps(record.at("steps"));
  if (const auto stored = record.find("loss_scaler"); stored != record.end()) {
    if (const std::optional<LossScaler>& scaler = scheduler.loss_scaler(nullptr))
      move_to(*scaler, {stored->at("scale"), stored->at("good_steps")}, stored->at("next_scale"));
  }
}

void verify_snapshot(const fs::path& file, const Json& record) { read_verified(file, {}, record); }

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
