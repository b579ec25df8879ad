#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>

#include "rondo/models/hub/http.h"

namespace rondo::hub {

struct Revision {
  /// As it was asked for.
  std::string name;
  std::string commit;
  std::set<std::string> files;
};

struct RemoteFile {
  std::string name;
  std::string url;
  std::string etag;
  std::uint64_t size = 0;
};

/// One model on the hub. A refusal is an InputError; a NetworkError comes after the retries.
class RemoteModel {
 public:
  RemoteModel(std::string id, const Options& options, Log log);

  Revision find_revision(const std::string& name, int attempts);
  RemoteFile describe(const std::string& commit, const std::string& name);
  /// Continues from what `partial` holds, until it has the file's size and hash, and is on the
  /// disk.
  void download(const RemoteFile& file, const std::filesystem::path& partial);

 private:
  void check_status(const Response& response, const std::string& what) const;
  /// Counts the attempts afresh whenever `progress` reaches a new height.
  void retry(int attempts, const std::function<void()>& action,
             const std::function<std::uint64_t()>& progress = {}) const;
  void download_once(const RemoteFile& file, const std::filesystem::path& partial);

  std::string id_;
  Options options_;
  Log log_;
  HttpClient http_;
};

}  // namespace rondo::hub
