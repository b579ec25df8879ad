#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "rondo/core/log.h"

namespace rondo {

struct ReportOptions {
  /// Several give a comparison.
  std::vector<std::filesystem::path> runs;
  /// By default, report.html in the first of them.
  std::filesystem::path out;
};

struct ReportResult {
  std::filesystem::path page;
  /// For each run that has a timeline, what limits its speed and what would help.
  std::vector<std::string> findings;
};

/// What `rondo report` does.
ReportResult write_report(const ReportOptions& options, const Log& log);

}  // namespace rondo
