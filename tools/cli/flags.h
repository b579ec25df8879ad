#pragma once

#include <CLI/CLI.hpp>

#include "rondo/tools/cli/commands.h"

// Each adds a group of flags to a command. They write to its options, which must outlive it.

namespace rondo::cli {

/// Returns --data.
CLI::Option* add_data_flags(CLI::App& command, JobOptions& job);
void add_device_flags(CLI::App& command, JobOptions& job);
void add_host_flags(CLI::App& command, JobOptions& job);
/// `training` is null where nothing trains.
void add_tuning_flags(CLI::App& command, JobOptions& job, TrainOptions* training);
/// Returns --out.
CLI::Option* add_train_flags(CLI::App& command, TrainOptions& options);
void add_hosts_flags(CLI::App& command, HostsOptions& options);
/// For the commands that take image models. `training` is null for an evaluation.
void add_image_flags(CLI::App& command, JobOptions& job, TrainOptions* training);
/// Only here is it known whether these flags were given.
void settle_image_flags(const CLI::App& command, JobOptions& job);
void add_bench_flags(CLI::App& command, BenchOptions& options);
void add_machine_flags(CLI::App& command, PlanOptions& options);
void add_doctor_flags(CLI::App& command, CheckupOptions& options);
void add_tokenize_flags(CLI::App& command, TokenizeOptions& options);
void add_export_flags(CLI::App& command, ExportOptions& options, GgufOptions& gguf);
void add_merge_flags(CLI::App& command, MergeOptions& options);
void add_generate_flags(CLI::App& command, GenerateOptions& options);
/// Flags that commands share, where one has no use for them.
void add_idle_seed_flag(CLI::App& command, std::uint64_t& seed);
void add_report_flags(CLI::App& command, ReportOptions& options);

}  // namespace rondo::cli
