#include <CLI/CLI.hpp>

#include <csignal>
#include <cstdio>

#include "rondo/core/check.h"
#include "rondo/tools/cli/commands.h"
#include "rondo/tools/cli/console.h"
#include "rondo/tools/cli/flags.h"
#include "rondo/tools/cli/parse.h"

namespace rondo::cli {
namespace {

int run(int argc, char** argv) {
  CLI::App app("Rondo trains models far larger than GPU memory.", "rondo");
  app.set_version_flag("--version", "rondo " RONDO_VERSION);
  app.footer(
      "Example: rondo train --model Qwen/Qwen3-0.6B --data chats.jsonl --out run\nEach command has "
      "its own --help.");
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  bool json = false;
  std::uint64_t unused_seed = 0;

  TrainOptions training;
  CLI::App& train = *app.add_subcommand("train", "Fine-tune a model, or train one from scratch");
  train.footer("Example: rondo train --model Qwen/Qwen3-0.6B --data chats.jsonl --out run");
  add_data_flags(train, training.job)->required();
  add_train_flags(train, training)->required();
  add_tuning_flags(train, training.job, &training);
  add_image_flags(train, training.job, &training);
  add_device_flags(train, training.job);
  add_host_flags(train, training.job);
  add_hosts_flags(train, training.hosts);

  JobOptions evaluation;
  CLI::App& eval =
      *app.add_subcommand("eval", "Measure a model's loss, and its accuracy on images");
  eval.footer("Example: rondo eval --model run/model --data held_out.jsonl --json");
  add_data_flags(eval, evaluation)->required();
  add_tuning_flags(eval, evaluation, nullptr);
  add_image_flags(eval, evaluation, nullptr);
  add_device_flags(eval, evaluation);
  add_host_flags(eval, evaluation);
  add_idle_seed_flag(eval, unused_seed);

  PlanOptions planning;
  CLI::App& plan = *app.add_subcommand("plan", "Say whether a run will fit, and predict its speed");
  plan.footer("Example: rondo plan --model Qwen/Qwen3-32B --hardware 8x4090 --max-length 2048");
  add_data_flags(plan, planning.train.job);
  add_machine_flags(plan, planning);
  add_device_flags(plan, planning.train.job);
  add_train_flags(plan, planning.train);
  add_tuning_flags(plan, planning.train.job, &planning.train);
  add_host_flags(plan, planning.train.job);
  add_hosts_flags(plan, planning.train.hosts);

  BenchOptions benching;
  CLI::App& bench = *app.add_subcommand("bench", "Measure training's speed on random weights");
  bench.footer("Example: rondo bench --model Qwen/Qwen3-1.7B --batch-size 16 --max-length 2048");
  add_bench_flags(bench, benching);
  add_tuning_flags(bench, benching.train.job, &benching.train);
  for (const char* flag : {"--loss", "--beta"}) bench.remove_option(bench.get_option(flag));
  add_device_flags(bench, benching.train.job);
  add_host_flags(bench, benching.train.job);

  CheckupOptions checking;
  CLI::App& doctor = *app.add_subcommand("doctor", "Measure what limits training on this machine");
  doctor.footer("Example: rondo doctor --devices cuda:0");
  add_doctor_flags(doctor, checking);
  add_idle_seed_flag(doctor, unused_seed);

  TokenizeOptions tokenizing;
  CLI::App& tokenize = *app.add_subcommand("tokenize", "Print rows as they would be trained on");
  tokenize.footer("Example: rondo tokenize --model Qwen/Qwen3-0.6B --data chats.jsonl --show");
  add_tokenize_flags(tokenize, tokenizing);
  add_idle_seed_flag(tokenize, unused_seed);

  ExportOptions exporting;
  CLI::App& export_run =
      *app.add_subcommand("export", "Turn a checkpoint into a model, or a model into GGUF");
  GgufOptions serving;
  export_run.footer(
      "Example: rondo export run --step 1000 --out model\n         rondo export --model run/model "
      "--gguf model.gguf");
  add_export_flags(export_run, exporting, serving);

  MergeOptions merging;
  CLI::App& merge = *app.add_subcommand("merge", "Fold an adapter into its base");
  merge.footer("Example: rondo merge --model Qwen/Qwen3-0.6B --adapter run/adapter --out merged");
  add_merge_flags(merge, merging);

  GenerateOptions generating;
  CLI::App& generate = *app.add_subcommand("generate", "Continue a text, or answer a message");
  generate.footer("Example: rondo generate --model run/model --chat --prompt 'What is a rondo?'");
  add_generate_flags(generate, generating);

  ReportOptions reporting;
  CLI::App& report = *app.add_subcommand("report", "Show a run, or compare several, in a web page");
  report.footer("Example: rondo report run_a run_b --out both.html");
  add_report_flags(report, reporting);

  for (CLI::App* command :
       {&train, &eval, &plan, &bench, &doctor, &export_run, &merge, &generate, &report})
    command->add_flag("--json", json, "Print the result as one JSON object");
  tokenize.add_flag("--json", json, "No effect: rows are JSON already");

  if (const std::optional<int> status = parse(app, argc, argv)) return *status;
  for (const auto& [command, job] : {std::pair{&train, &training.job},
                                     {&eval, &evaluation},
                                     {&plan, &planning.train.job},
                                     {&bench, &benching.train.job},
                                     {&generate, &generating.job},
                                     {&tokenize, &tokenizing.job}}) {
    if (command->parsed()) settle_image_flags(*command, *job);
  }
  for (const TrainOptions* run : {&training, &planning.train, &benching.train}) {
    RONDO_CHECK(
        run->job.map_weights.empty() || run->lora.rank > 0 || !run->job.adapter.empty(),
        "--map-weights is for a frozen base, so training with it needs --lora-rank or --adapter");
  }
  if (train.parsed()) return run_train(training, json);
  if (export_run.parsed() && !serving.file.empty()) {
    serving.overwrite = exporting.overwrite;
    run_gguf_export(serving, json);
  } else if (export_run.parsed()) {
    RONDO_CHECK(!exporting.run.empty(), "give a run and --out, or --model and --gguf");
    run_export(exporting, json);
  } else if (merge.parsed()) {
    run_merge(merging, json);
  } else if (report.parsed()) {
    run_report(reporting, json);
  } else if (generate.parsed()) {
    run_generate(generating, json);
  } else if (eval.parsed()) {
    run_eval(evaluation, json);
  } else if (plan.parsed()) {
    run_plan(planning, json);
  } else if (bench.parsed()) {
    run_bench(benching, json);
  } else if (doctor.parsed()) {
    run_doctor(checking, json);
  } else if (tokenize.parsed()) {
    run_tokenize(tokenizing);
  } else {
    std::fputs(app.help().c_str(), stderr);
    return kBadInput;
  }
  return 0;
}

}  // namespace
}  // namespace rondo::cli

int main(int argc, char** argv) {
  using namespace rondo;
  // Passing a file-size limit on standard output then gives an error.
  std::signal(SIGXFSZ, SIG_IGN);
  try {
    return cli::run(argc, argv);
  } catch (const std::bad_alloc&) {
    std::fputs(
        "error: the host refused more memory. Free some, or raise `ulimit -d` and `ulimit -v`, "
        "which also count each thread's stack. --threads, --ram and --device-memory lower what a "
        "run "
        "takes.\n",
        stderr);
    return cli::kFailure;
  } catch (const std::exception& error) {
    return cli::report(error);
  }
}
