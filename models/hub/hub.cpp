#include "rondo/models/hub/hub.h"

#include <array>
#include <cstdlib>
#include <set>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/models/hub/cache.h"
#include "rondo/models/hub/folder.h"
#include "rondo/models/hub/options.h"
#include "rondo/models/hub/remote.h"

namespace rondo {
namespace hub {
namespace {

namespace fs = std::filesystem;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kWeights = "model.safetensors";

/// When a cached snapshot without this file is incomplete.
enum class Need { never, if_known_to_exist, unless_known_absent, always };

struct TextFile {
  const char* name;
  Need need;
};

// The most needed come last, so that an interrupted download never looks complete.
constexpr std::array<TextFile, 12> kTextFiles = {{
    {"preprocessor_config.json", Need::never},
    {"video_preprocessor_config.json", Need::never},
    {"vocab.json", Need::never},
    {"merges.txt", Need::never},
    {"added_tokens.json", Need::never},
    {"special_tokens_map.json", Need::never},
    {"generation_config.json", Need::if_known_to_exist},
    {"additional_chat_templates/tool_use.jinja", Need::if_known_to_exist},
    {"chat_template.jinja", Need::if_known_to_exist},
    {"tokenizer_config.json", Need::unless_known_absent},
    {"tokenizer.json", Need::unless_known_absent},
    {"config.json", Need::always},
}};

bool is_model_id(std::string_view id) {
  const std::size_t slash = id.find('/');
  const bool owner_ok = slash == id.npos || is_plain_name(id.substr(0, slash));
  return owner_ok && is_plain_name(id.substr(slash + 1)) && id.find("--") == id.npos &&
         id.find("..") == id.npos;
}

// A commit, a tag or a branch, which may have slashes, as "refs/pr/3" does.
bool is_revision(std::string_view name) {
  const std::size_t slash = name.find('/');
  return is_plain_name(name.substr(0, slash)) &&
         (slash == name.npos || is_revision(name.substr(slash + 1)));
}

std::set<std::string> shards_in(const fs::path& index) {
  const Json map = read_json_object(index).value("weight_map", Json());
  RONDO_CHECK(map.is_object() && !map.empty(), "{}: expected an object 'weight_map'",
              index.string());
  std::set<std::string> shards;
  for (const Json& entry : map) {
    const std::string name = entry.is_string() ? entry.get<std::string>() : "";
    RONDO_CHECK(is_plain_name(name) && name.ends_with(".safetensors"),
                "{}: {} is not the name of a safetensors file beside the index", index.string(),
                entry.dump());
    shards.insert(name);
  }
  return shards;
}

struct Cached {
  /// Empty unless the snapshot is complete.
  fs::path folder;
  std::string problem;
};

Cached find_cached(const ModelCache& cache, const std::string& revision, HubFiles wanted) {
  const std::optional<std::string> commit = cache.commit_of(revision);
  if (!commit || !fs::exists(cache.snapshot(*commit))) return {.problem = "has no copy"};
  const fs::path folder = cache.snapshot(*commit);

  std::set<std::string> needed;
  if (wanted == HubFiles::all) {
    if (fs::exists(folder / kIndex)) {
      needed = shards_in(folder / kIndex);
    } else {
      needed.insert(cache.exists_upstream(*commit, kIndex).value_or(false) ? kIndex : kWeights);
    }
  }
  for (const auto& [name, need] : kTextFiles) {
    if (need == Need::never || fs::exists(folder / name)) continue;
    if (need == Need::always ||
        cache.exists_upstream(*commit, name).value_or(need == Need::unless_known_absent)) {
      needed.insert(name);
    }
  }
  for (const std::string& name : needed) {
    if (!fs::exists(folder / name)) return {.problem = "has a copy that lacks " + name};
  }
  return {.folder = folder};
}

fs::path download(RemoteModel& remote, const Revision& revision, const ModelCache& cache,
                  HubFiles wanted, const Log& log) {
  fs::path folder = cache.snapshot(revision.commit);
  const auto fetch = [&](const std::string& name) {
    if (fs::exists(folder / name)) return;
    const RemoteFile file = remote.describe(revision.commit, name);
    const fs::path blob = cache.blob(file.etag);
    const DownloadLock lock(cache.lock(file.etag), log);
    if (fs::exists(folder / name)) return;
    if (!fs::exists(blob) || fs::file_size(blob) != file.size) {
      const fs::path partial = blob.string() + ".incomplete";
      fs::create_directories(blob.parent_path());
      remote.download(file, partial);
      fs::rename(partial, blob);
    }
    cache.link(revision.commit, name, file.etag);
  };

  const std::set<std::string>& files = revision.files;
  RONDO_CHECK(files.contains("config.json"),
              "it has no config.json, so it is not a transformers model");
  RONDO_CHECK(wanted == HubFiles::text || files.contains(kIndex) || files.contains(kWeights),
              "it has neither {} nor {}, and only safetensors weights are read", kWeights, kIndex);
  for (const TextFile& file : kTextFiles) {
    if (files.contains(file.name)) {
      fetch(file.name);
    } else {
      cache.mark_absent(revision.commit, file.name);
    }
  }
  if (wanted == HubFiles::all && files.contains(kIndex)) {
    fetch(kIndex);
    const std::set<std::string> shards = shards_in(folder / kIndex);
    for (const std::string& shard : shards) {
      RONDO_CHECK(files.contains(shard), "its index names {}, which it does not have", shard);
    }
    for (const std::string& shard : shards) fetch(shard);
  } else if (wanted == HubFiles::all) {
    fetch(kWeights);
  }
  // Last, so that an older complete snapshot stays in use until this one is complete too.
  cache.set_commit(revision.name, revision.commit, log);
  return folder;
}

fs::path resolve_id(const std::string& id, const std::string& revision, HubFiles wanted,
                    const Log& log, const Options& options) {
  const ModelCache cache(options.cache, id);
  Cached cached;
  try {
    cached = find_cached(cache, revision, wanted);
  } catch (const InputError& error) {
    cached.problem = fmt::format("has a broken copy ({})", error.what());
  }
  const bool complete = !cached.folder.empty();
  const std::string lack = fmt::format("the cache {} {}", options.cache.string(), cached.problem);
  if (options.offline || !RONDO_CURL) {
    RONDO_CHECK(
        complete, "{}, and {}", lack,
        RONDO_CURL
            ? "HF_HUB_OFFLINE forbids a download; unset it"
            : "this build cannot download; rebuild with RONDO_CURL=ON, or run `hf download`");
    return cached.folder;
  }

  if (complete && is_hex(revision, kCommitDigits)) return cached.folder;  // it cannot change

  RemoteModel remote(id, options, log);
  try {
    return download(remote, remote.find_revision(revision, complete ? 1 : options.attempts), cache,
                    wanted, log);
  } catch (const Error& error) {
    if (complete) {
      if (log.warning) log.warning(fmt::format("{}: {}; using the cached copy", id, error.what()));
      return cached.folder;
    }
    if (dynamic_cast<const NetworkError*>(&error) == nullptr) throw;
    fail<Error>("{}, and {}; check the network and run again, which resumes", error.what(), lack);
  }
}

}  // namespace

fs::path resolve_model(const std::string& folder_or_id, HubFiles wanted, const Log& log,
                       const Options& options) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(folder_or_id, unreadable);
  if (fs::is_directory(status)) return folder_or_id;
  RONDO_CHECK(!fs::exists(status),
              "'{}' is a file; give the model's folder, which holds config.json", folder_or_id);
  const std::size_t at = folder_or_id.find('@');
  const std::string id = folder_or_id.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : folder_or_id.substr(at + 1);
  RONDO_CHECK(
      is_model_id(id) && is_revision(revision),
      "'{}' is neither a folder ({}) nor a hub id such as Qwen/Qwen3-0.6B or Qwen/Qwen3-0.6B@main",
      folder_or_id, unreadable.message());

  const std::string context = fmt::format("there is no folder '{}', and as a hub id", folder_or_id);
  try {
    return resolve_id(id, revision, wanted, log, options);
  } catch (const InputError& error) {
    fail("{}: {}", context, error.what());
  } catch (const Error& error) {
    fail<Error>("{}: {}", context, error.what());
  } catch (const fs::filesystem_error& error) {
    fail<Error>(
        "cannot use {} in the Hugging Face cache: {}; set HF_HUB_CACHE to a folder that you can "
        "write to",
        error.path1().string(), error.code().message());
  }
}

}  // namespace hub

std::filesystem::path resolve_model(const std::string& folder_or_id, HubFiles wanted,
                                    const Log& log) {
  // A folder must work whatever the environment holds.
  std::error_code unreadable;
  if (std::filesystem::is_directory(folder_or_id, unreadable)) {
    check_model_folder(folder_or_id);
    return folder_or_id;
  }
  return hub::resolve_model(
      folder_or_id, wanted, log,
      hub::options_from_environment([](const char* name) { return std::getenv(name); }));
}

}  // namespace rondo
