#include <fmt/format.h>

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/say.h"
#include "rondo/models/adapter_files.h"
#include "rondo/models/composite.h"
#include "rondo/models/hub/folder.h"
#include "rondo/models/model_files.h"
#include "rondo/models/stored_weights.h"
#include "rondo/runtime/snapshot_files.h"
#include "rondo/tools/train/checkpoint.h"
#include "rondo/tools/train/flag_values.h"
#include "rondo/tools/train/model_destination.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

fs::path choose_checkpoint(const ExportOptions& options) {
  RONDO_CHECK(!options.step || !options.best, "give --step or --best, not both");
  std::error_code error;
  if (fs::exists(options.run / "checkpoint.json", error) && !options.step && !options.best)
    return options.run;
  RONDO_CHECK(fs::is_directory(options.run, error), "{} is no folder. Give the --out of a run.",
              options.run.string());
  const auto checkpoints = list_checkpoints(options.run);
  RONDO_CHECK(
      !checkpoints.empty(),
      "{} has no checkpoint. A run saves them with --save-every, and when it ends, its model "
      "is in model/.",
      options.run.string());
  if (options.best) {
    const auto best = find_best(options.run);
    RONDO_CHECK(best, "no checkpoint in {} was evaluated. Give --step.", options.run.string());
    return checkpoints.at(best->first);
  }
  const auto found = checkpoints.find(options.step.value_or(checkpoints.rbegin()->first));
  if (found != checkpoints.end()) return found->second;
  std::vector<std::int64_t> steps;
  steps.reserve(checkpoints.size());
  for (const auto& entry : checkpoints) steps.push_back(entry.first);
  fail("{} has no checkpoint of step {}. Give --step one of: {}.", options.run.string(),
       *options.step, fmt::join(steps, ", "));
}

// A run in bf16 saves the weights that it computes with, whose ties are rounded another way.
TensorSource converted(const TensorSource& tensor, DType dtype, bool trained_in_bf16) {
  return {tensor.name, dtype, tensor.shape,
          [&tensor, dtype, trained_in_bf16](std::int64_t first, std::int64_t count, void* out) {
            if (dtype == tensor.dtype) return tensor.read(first, count, out);
            std::vector<float> masters(count);
            tensor.read(first, count, masters.data());
            if (dtype != DType::bf16 || !trained_in_bf16)
              return convert(masters.data(), DType::fp32, out, dtype, count);
            std::ranges::transform(masters, static_cast<std::uint16_t*>(out),
                                   [](float master) { return split_float(master).high; });
          }};
}

void write_model(const fs::path& checkpoint, const Json& record,
                 const std::vector<TensorSource>& weights, std::optional<DType> dtype,
                 const fs::path& out) {
  const Json& saved_dtypes = record.at("saved_dtypes");
  std::vector<TensorSource> sources;
  for (const TensorSource& tensor : weights) {
    const auto saved = saved_dtypes.find(tensor.name);  // a buffer has none
    const DType own =
        saved == saved_dtypes.end()
            ? tensor.dtype
            : dtype.value_or(read_choice(tensor.name, kDTypeNames, saved->get<std::string>()));
    sources.push_back(converted(tensor, own, record.at("settings").at("dtype") == "bf16"));
  }
  if (fs::exists(checkpoint / kAdapterConfig)) {
    check_room_for(out, sources);
    write_adapter(out, AdapterConfig::read(checkpoint), std::move(sources));
    return ModelFiles(checkpoint).write_text_files(out);
  }
  check_holds_no_adapter(out);
  std::vector<TensorSource> carried;
  if (fs::exists(checkpoint / kCarriedFile))
    carried = carried_tensors(std::make_shared<SafetensorsReader>(
        SafetensorsReader::open_file(checkpoint / kCarriedFile)));
  const std::vector<TensorSource> published =
      as_published(sources, read_json_object(checkpoint / "config.json"), carried);
  check_room_for(out, published);
  write_safetensors_folder(out, published, kShardBytes);
  if (record.at("settings").contains("image_size")) {
    replace_file(out / "config.json", read_file(checkpoint / "config.json"));
  } else {
    ModelFiles(checkpoint).write(out, sources.front().dtype);
  }
}

}  // namespace

std::int64_t export_checkpoint(const ExportOptions& options, const Log& log) {
  const ModelDestination destination(options.out, options.overwrite, options.save_dtype);
  const fs::path checkpoint = choose_checkpoint(options);
  say(log.info, "exporting {}", checkpoint.string());
  check_model_folder(checkpoint);
  Json record;
  std::vector<TensorSource> weights;
  try {
    record = read_record(checkpoint);
    verify_model_files(checkpoint, record);
    weights = weights_in_snapshot(checkpoint, record.at("snapshot"));
  } catch (const DamagedSnapshot& error) {
    fail("{}. That checkpoint is damaged. Give another --step.", error.what());
  }
  destination.write([&](const fs::path& folder) {
    write_model(checkpoint, record, weights, options.save_dtype, folder);
  });
  return record.at("progress").at("step");
}

}  // namespace rondo
