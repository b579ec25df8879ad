#include "rondo/tests/support/model_copy.h"

#include <cstring>
#include <fstream>

#include "rondo/core/numeric.h"
#include "rondo/core/safetensors.h"
#include "rondo/core/tensor_parts.h"

namespace rondo::test {

ModelCopy::ModelCopy(const std::string& name) {
  std::filesystem::copy(fixtures_dir() / "models" / name, path());
}

void ModelCopy::patch_config(const Json& patch) const {
  Json config = read_json_object(path() / "config.json");
  config.merge_patch(patch);
  write_file(path() / "config.json", config.dump());
}

void ModelCopy::change_weights(const std::function<void(Tensors&)>& change) const {
  Tensors tensors = read_tensors(path());
  change(tensors);
  std::vector<TensorSource> sources;
  for (const auto& entry : tensors) {
    const Tensor& tensor = entry.second;
    sources.push_back({entry.first, tensor.dtype(), tensor.shape(),
                       [&](std::int64_t first, std::int64_t count, void* out) {
                         std::memcpy(out, element_at(address_of(tensor), tensor.dtype(), first),
                                     count * size_of(tensor.dtype()));
                       }});
  }
  write_safetensors_folder(path(), sources, UINT64_MAX);
}

ModelCopy::Tensors read_tensors(const std::filesystem::path& folder) {
  const SafetensorsReader reader = SafetensorsReader::open_folder(folder);
  ModelCopy::Tensors tensors;
  for (const StoredTensor& tensor : reader.tensors()) tensors[tensor.name] = reader.read(tensor);
  return tensors;
}

std::vector<Json> read_json_lines(const std::filesystem::path& file) {
  std::vector<Json> objects;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);)
    objects.push_back(parse_json(line, file.string()));
  return objects;
}

}  // namespace rondo::test
