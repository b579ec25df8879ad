#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "rondo/tools/doctor/checkup.h"
#include "rondo/tools/report/report.h"
#include "rondo/tools/train/bench.h"
#include "rondo/tools/train/generator.h"
#include "rondo/tools/train/run_plan.h"

namespace rondo::cli {

struct TokenizeOptions {
  /// Only what decides the tokens is looked at.
  JobOptions job;
  std::optional<std::string> text;
  std::filesystem::path text_file;
  bool show = false;
  LossKind loss = LossKind::cross_entropy;
  std::filesystem::path add_tokens;
};

// Each prints its result to standard output, and throws on failure.
/// Returns the exit status, which tells of a signal that stopped it.
int run_train(TrainOptions options, bool json);
void run_export(const ExportOptions& options, bool json);
void run_gguf_export(const GgufOptions& options, bool json);
void run_report(const ReportOptions& options, bool json);
void run_merge(const MergeOptions& options, bool json);
void run_generate(GenerateOptions options, bool json);
void run_eval(const JobOptions& options, bool json);
void run_plan(const PlanOptions& options, bool json);
void run_bench(BenchOptions options, bool json);
void run_doctor(const CheckupOptions& options, bool json);
void run_tokenize(const TokenizeOptions& options);

}  // namespace rondo::cli
