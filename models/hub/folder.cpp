#include "rondo/models/hub/folder.h"

#include <algorithm>
#include <cstdlib>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/file.h"
#include "rondo/core/json.h"
#include "rondo/core/safetensors_format.h"
#include "rondo/models/hub/cache.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

bool may_be_read(const fs::path& name) {
  return name.extension() == ".safetensors" || name.extension() == ".jinja" ||
         name == safetensors::kIndexName || name == "adapter_config.json" ||
         name == kNamedTemplates || std::ranges::count(kModelFiles, name.native()) > 0;
}

// In a model's own store, or in the one that a whole cache shares: blobs/XX/HASH.
bool is_hub_blob(const fs::path& file) {
  constexpr std::size_t kHashDigits = 64;
  const fs::path parent = file.parent_path().filename();
  const fs::path above = file.parent_path().parent_path().filename();
  return (parent == "blobs" && above.native().starts_with("models--")) ||
         (above == "blobs" && hub::is_hex(file.filename().native(), kHashDigits));
}

void check_entry(const fs::path& entry, const fs::path& root) {
  std::error_code broken;  // reading it says so
  const fs::path target = fs::canonical(entry, broken);
  if (broken) return;
  RONDO_CHECK(fs::is_regular_file(target) || fs::is_directory(target),
              "{} is no plain file, so it is not read. Replace it with one.", entry.string());
  const char* trust = std::getenv("RONDO_TRUST_LINKS");
  RONDO_CHECK(
      *target.lexically_relative(root).begin() != ".." || is_hub_blob(target) ||
          (trust != nullptr && std::string_view(trust) == "1"),
      "{} leads outside the model's folder, to {}. Copy that file into the folder, or if you "
      "made the link yourself, set RONDO_TRUST_LINKS=1.",
      entry.string(), target.string());
}

}  // namespace

void check_model_folder(const fs::path& folder) {
  const fs::path root = fs::canonical(folder);
  std::error_code absent;
  for (const fs::path& part : {folder, folder / kNamedTemplates}) {
    for (const fs::directory_entry& entry : fs::directory_iterator(part, absent)) {
      if (may_be_read(entry.path().filename())) check_entry(entry, root);
    }
  }
  // An index may name shards of any name, and in folders below.
  const fs::path index = folder / safetensors::kIndexName;
  if (!fs::is_regular_file(index, absent)) return;
  const auto parsed = nlohmann::json::parse(read_file(index), nullptr, /*allow_exceptions=*/false);
  if (!parsed.contains("weight_map")) return;
  std::set<fs::path> shards;
  for (const auto& shard : parsed["weight_map"]) {
    if (shard.is_string()) shards.insert(fs::path(shard.get<std::string>()).lexically_normal());
  }
  for (const fs::path& shard : shards) {
    // The reader has its own message for a name that leads out.
    if (!shard.empty() && shard.is_relative() && *shard.begin() != "..")
      check_entry(folder / shard, root);
  }
}

}  // namespace rondo
