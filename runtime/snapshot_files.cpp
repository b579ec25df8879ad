#include "rondo/runtime/snapshot_files.h"

#include <algorithm>
#include <charconv>
#include <future>

#include "rondo/core/check.h"
#include "rondo/core/checksum.h"
#include "rondo/core/numeric.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kElementsAtOnce = 1 << 18;

void add_heading(Checksum& checksum, const std::string& name, DType dtype, const Shape& shape) {
  checksum.add(name).add(to_string(dtype)).add(shape.data(), shape.size() * sizeof shape[0]);
}

// What a stored tensor is of a whole one.
struct Piece {
  std::string name;
  Range range;
};

Piece piece_in(const StoredTensor& tensor, const Json& record) {
  const std::string& name = tensor.name;
  const std::size_t at = record.contains(kShapes) ? name.rfind('@') : name.npos;
  std::int64_t first = 0;
  if (at != name.npos) std::from_chars(name.data() + at + 1, name.data() + name.size(), first);
  first = std::clamp<std::int64_t>(first, 0, INT64_MAX / 2);
  return {name.substr(0, at), {first, first + numel(tensor.shape)}};
}

std::vector<fs::path> files_in(const fs::path& folder, const Json& record, bool of_optimizer) {
  std::vector<fs::path> files;
  for (const auto& [name, checksum] : record.at("checksums").items()) {
    if (name.starts_with("optimizer") == of_optimizer)
      files.push_back(folder / fs::path(name).filename());
  }
  return files;
}

// Hands some files' tensors to their sinks.
class Delivery {
 public:
  Delivery(const Json& record, const Sinks& sinks) : record_(record), sinks_(sinks) {}

  void read(const fs::path& file, bool only_if_wanted) {
    try {
      const SafetensorsReader reader = SafetensorsReader::open_file(file);
      const auto is_wanted = [&](const StoredTensor& tensor) {
        const Piece piece = piece_in(tensor, record_);
        const Sink* sink = sink_for(tensor, piece);
        return sink == nullptr || piece.range.within(sink->wanted).size() > 0;
      };
      if (only_if_wanted && std::ranges::none_of(reader.tensors(), is_wanted)) return;
      Checksum checksum;
      for (const StoredTensor& tensor : reader.tensors()) read(reader, tensor, checksum);
      RONDO_CHECK(record_.at("checksums").at(file.filename().string()) == checksum.hex(),
                  "{}: its checksum is wrong", file.string());
    } catch (const InputError& error) {
      throw DamagedSnapshot(error.what());
    }
  }

  std::map<std::string, std::int64_t> delivered;
  /// A tensor that no sink fits.
  std::string stranger;

 private:
  const Sink* sink_for(const StoredTensor& tensor, const Piece& piece) const {
    const auto found = sinks_.find(piece.name);
    if (found == sinks_.end() || found->second.dtype != tensor.dtype) return nullptr;
    const Sink& sink = found->second;
    const bool fits = piece.name == tensor.name ? sink.shape == tensor.shape
                                                : piece.range.end <= numel(sink.shape);
    return fits ? &sink : nullptr;
  }

  void read(const SafetensorsReader& reader, const StoredTensor& tensor, Checksum& checksum) {
    const Piece piece = piece_in(tensor, record_);
    const Sink* sink = sink_for(tensor, piece);
    if (sink == nullptr) stranger = piece.name;
    for (std::int64_t done = 0; done < piece.range.size(); done += kElementsAtOnce) {
      const std::int64_t count = std::min(kElementsAtOnce, piece.range.size() - done);
      reader.read(tensor, done, count, buffer_.data());
      if (done == 0) add_heading(checksum, tensor.name, tensor.dtype, tensor.shape);
      checksum.add(buffer_.data(), count * size_of(tensor.dtype));
      const Range held = Range{done, done + count}.moved_by(piece.range.begin);
      const Range part = sink != nullptr ? sink->wanted.within(held) : Range{};
      if (part.size() == 0) continue;
      sink->write(part.begin, part.size(),
                  element_at(buffer_.data(), tensor.dtype, part.begin - held.begin));
      delivered[piece.name] += part.size();
    }
  }

  const Json& record_;
  const Sinks& sinks_;
  std::vector<std::int64_t> buffer_ = std::vector<std::int64_t>(kElementsAtOnce);
};

}  // namespace

SnapshotFiles snapshot_files(std::optional<int> host) {
  if (!host) return {"model.safetensors", "optimizer.safetensors"};
  return {fmt::format("weights-{}.safetensors", *host),
          fmt::format("optimizer-{}.safetensors", *host)};
}

TensorSource piece_of(TensorSource whole, Range part) {
  return {fmt::format("{}@{}", whole.name, part.begin),
          whole.dtype,
          {part.size()},
          [read = std::move(whole.read), part](std::int64_t first, std::int64_t count, void* out) {
            read(part.begin + first, count, out);
          }};
}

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
  if (left == 0) on_read();
  write_safetensors(file, sources);
  return checksum.hex();
}

void read_snapshot(const fs::path& folder, const Json& record, const Sinks& sinks) {
  const auto deliver = [&](bool of_optimizer) {
    Delivery delivery(record, sinks);
    for (const fs::path& file : files_in(folder, record, of_optimizer))
      delivery.read(file, /*only_if_wanted=*/of_optimizer && record.contains(kShapes));
    return delivery;
  };
  std::future<Delivery> reading = std::async(std::launch::async, deliver, false);
  Delivery others = deliver(true);
  Delivery weights = reading.get();
  std::string stranger = weights.stranger.empty() ? others.stranger : weights.stranger;
  for (const auto& [name, sink] : sinks) {
    if (weights.delivered[name] + others.delivered[name] == sink.wanted.size()) continue;
    stranger = name;
    break;
  }
  const SnapshotFiles whole = snapshot_files(std::nullopt);
  const std::string& file =
      stranger.find('/') == std::string::npos ? whole.weights : whole.optimizer;
  RONDO_CHECK(
      stranger.empty(),
      "{} and this run differ in {}. Resume with the model, --dtype, --update and optimizer "
      "that it was saved with.",
      (record.contains(kShapes) ? folder : folder / file).string(), stranger);
}

std::vector<TensorSource> weights_in_snapshot(const fs::path& folder, const Json& record) {
  struct Stored {
    std::shared_ptr<const SafetensorsReader> reader;
    const StoredTensor* tensor;
    Range range;
  };
  std::vector<TensorSource> sources;
  std::map<std::string, std::vector<Stored>> pieces;
  for (const fs::path& file : files_in(folder, record, /*of_optimizer=*/false)) {
    const Sinks none;
    Delivery(record, none).read(file, /*only_if_wanted=*/false);
    const auto reader = std::make_shared<SafetensorsReader>(SafetensorsReader::open_file(file));
    for (const StoredTensor& tensor : reader->tensors()) {
      const Piece piece = piece_in(tensor, record);
      pieces[piece.name].push_back({reader, &tensor, piece.range});
      if (!record.contains(kShapes)) sources.push_back({tensor.name, tensor.dtype, tensor.shape});
    }
  }
  const Json shapes = record.value(kShapes, Json::object());
  for (const auto& [name, shape] : shapes.items())
    sources.push_back({name, DType::fp32, shape.get<Shape>()});
  for (TensorSource& source : sources) {
    std::int64_t stored = 0;
    for (const Stored& piece : pieces[source.name])
      stored += piece.tensor->dtype == source.dtype ? piece.range.size() : 0;
    if (stored != numel(source.shape))
      fail<DamagedSnapshot>("{}: a part of {} is missing", folder.string(), source.name);
    source.read = [all = pieces[source.name], dtype = source.dtype](std::int64_t first,
                                                                    std::int64_t count, void* out) {
      for (const Stored& piece : all) {
        const Range part = piece.range.within({first, first + count});
        if (part.size() == 0 || piece.tensor->dtype != dtype) continue;
        piece.reader->read(*piece.tensor, part.begin - piece.range.begin, part.size(),
                           element_at(out, dtype, part.begin - first));
      }
    };
  }
  return sources;
}

}  // namespace rondo
