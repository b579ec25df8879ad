#include "rondo/tools/cli/commands.h"

#include <csignal>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/core/say.h"
#include "rondo/tools/cli/console.h"
#include "rondo/tools/cli/signals.h"

namespace rondo::cli {
namespace {

void print_json(const Json& object) {
  print_result(object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
}

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json json_of(const DeviceCheckup& device) {
  Json object = {{"name", device.name}, {"usable", device.problem.empty()}};
  if (!device.problem.empty()) {
    object["problem"] = device.problem;
    return object;
  }
  if (device.kind == DeviceKind::cuda) {
    object["memory_bytes"] = device.memory;
    object["numa_node"] = or_null(device.numa_node);
    object["can_pin"] = device.pinned.has_value();
  }
  for (const auto& [dtype, rate] : device.matmul_rates)
    object["matmul_tflops"][std::string(to_string(dtype))] = rate / 1e12;
  if (device.fp16_accumulation_rate)
    object["fp16_accumulation_tflops"] = *device.fp16_accumulation_rate / 1e12;
  for (const auto& [name, rates] :
       {std::pair{"pinned", device.pinned}, {"staged", device.staged}, {"plain", device.plain}}) {
    if (!rates) continue;
    object["copy_bytes_per_second"][name] = {
        {"upload", rates->upload}, {"download", rates->download}, {"both", rates->both}};
  }
  return object;
}

// "model" or "adapter".
std::string kind_of(const TrainResult& result) { return result.model.stem(); }

Json json_of(const TrainResult& result) {
  Json object = {{"steps", result.steps},          {"skipped_steps", result.skipped_steps},
                 {"tokens", result.tokens},        {"loss", result.loss},
                 {"model", result.model.string()}, {"device_bytes", result.device_bytes}};
  if (kind_of(result) == "adapter") object["adapter"] = result.model.string();
  if (result.hosts > 1) object["hosts"] = result.hosts;
  if (result.images > 0) object["images"] = result.images;
  if (result.initial_eval_loss) object["initial_eval_loss"] = *result.initial_eval_loss;
  if (result.eval_loss) object["eval_loss"] = *result.eval_loss;
  if (result.initial_eval_accuracy) object["initial_eval_accuracy"] = *result.initial_eval_accuracy;
  if (result.eval_accuracy) object["eval_accuracy"] = *result.eval_accuracy;
  if (result.resumed_from > 0) object["resumed_from"] = result.resumed_from;
  if (!result.checkpoint.empty()) object["checkpoint"] = result.checkpoint.string();
  if (result.cancelled) object["stopped"] = true;
  return object;
}

std::string to_string(const TrainResult& result) {
  if (result.cancelled) {
    return fmt::format("stopped after step {}; the {} is in {}{}\n", result.steps, kind_of(result),
                       result.model.string(),
                       result.checkpoint.empty()
                           ? ""
                           : ", and --resume goes on from " + result.checkpoint.string());
  }
  return fmt::format("trained {} on {}; the {} is in {}\n", count_of(result.steps, "step"),
                     count_of(result.tokens, result.images > 0 ? "image" : "token"),
                     kind_of(result), result.model.string());
}

}  // namespace

int run_train(TrainOptions options, bool json) {
  std::signal(SIGPIPE, SIG_IGN);  // a run outlives whatever reads its log
  catch_stop_signals();
  Console console;
  options.on_step = [&](const StepReport& report) { console.show_step(report); };
  options.job.should_stop = [] { return stop_signal() != 0; };
  // Checkpoints survive that, and the steps that are queued could take minutes.
  options.hosts.on_failure = [](const Error& error) { std::_Exit(report(error)); };
  try {
    const TrainResult result = train(options, console.log());
    if (result.host == 0)
      json ? print_json(json_of(result)) : print_result(printable(to_string(result)));
    return result.cancelled ? status_after_stop() : 0;
  } catch (const Cancelled&) {
    console.log().info("stopped before the first step, so there is nothing to save");
    return status_after_stop();
  }
}

void run_export(const ExportOptions& options, bool json) {
  Console console;
  const std::int64_t step = export_checkpoint(options, console.log());
  if (json) return print_json({{"step", step}, {"model", options.out.string()}});
  print_result(
      printable(fmt::format("the model of step {} is in {}\n", step, options.out.string())));
}

void run_gguf_export(const GgufOptions& options, bool json) {
  Console console;
  const std::string modelfile = export_gguf(options, console.log());
  if (json) return print_json({{"gguf", options.file.string()}, {"modelfile", modelfile}});
  print_result(
      printable(fmt::format("wrote {}, and {} for Ollama\n", options.file.string(), modelfile)));
}

void run_report(const ReportOptions& options, bool json) {
  Console console;
  const ReportResult result = write_report(options, console.log());
  if (json) return print_json({{"report", result.page.string()}, {"findings", result.findings}});
  for (const std::string& finding : result.findings) print_result(printable(finding) + '\n');
  print_result(printable(fmt::format("wrote {}\n", result.page.string())));
}

void run_merge(const MergeOptions& options, bool json) {
  Console console;
  merge_adapter(options, console.log());
  if (json) return print_json({{"model", options.out.string()}});
  print_result(printable(fmt::format("the merged model is in {}\n", options.out.string())));
}

void run_eval(const JobOptions& options, bool json) {
  Console console;
  const EvalResult result = evaluate(options, console.log());
  if (result.accuracy && json)
    return print_json(
        {{"loss", result.loss}, {"accuracy", *result.accuracy}, {"images", result.images}});
  if (result.accuracy) {
    return print_result(fmt::format("loss {:.6f}\naccuracy {:.4f}\nimages {}\n", result.loss,
                                    *result.accuracy, result.images));
  }
  if (json)
    return print_json(
        {{"loss", result.loss}, {"tokens", result.tokens}, {"label_tokens", result.label_tokens}});
  print_result(fmt::format("loss {:.6f}\ntokens {}\nlabel_tokens {}\n", result.loss, result.tokens,
                           result.label_tokens));
}

void run_plan(const PlanOptions& options, bool json) {
  Console console;
  const RunPlan plan = plan_run(options, console.log());
  if (!json) return print_result(printable(plan.text));
  Json object = {{"parameters", plan.parameters},
                 {"host_bytes", plan.host_bytes},
                 {"device_bytes", plan.device_bytes},
                 {"fits", plan.fits},
                 {"predicted_tokens_per_second", plan.predicted_tokens_per_second},
                 {"host_limit", plan.host_limit},
                 {"device_limit", plan.device_limit},
                 {"fits_with", plan.fits_with},
                 {"can_train", plan.can_train},
                 {"stages", to_string(plan.plan)},
                 {"micro_batches", plan.micro_batches},
                 {"rounds", plan.rounds},
                 {"async_pays", plan.async_pays}};
  if (options.hosts > 1) object["network_bytes"] = plan.network_bytes;
  if (plan.predicted_hours) object["predicted_hours"] = *plan.predicted_hours;
  if (plan.disk_bytes) object["disk_bytes"] = *plan.disk_bytes;
  if (plan.checkpoint_bytes) object["checkpoint_bytes"] = *plan.checkpoint_bytes;
  print_json(object);
}

void run_bench(BenchOptions options, bool json) {
  Console console;
  options.train.on_step = [&](const StepReport& report) { console.show_step(report); };
  const BenchResult result = bench(options, console.log());
  const Throughput& speed = result.speed;
  if (!json) return print_result(to_string(result));
  print_json({{"tokens_per_second", speed.tokens_per_second},
              {"tokens_per_second_min", speed.slowest},
              {"tokens_per_second_median", speed.median},
              {"tokens_per_second_max", speed.fastest},
              {"model_tflops", result.model_tflops()},
              {"host_bytes", result.host_bytes},
              {"device_bytes", result.device_bytes},
              {"predicted_tokens_per_second", result.predicted_tokens_per_second},
              {"predicted_host_bytes", result.predicted_host_bytes},
              {"predicted_device_bytes", result.predicted_device_bytes},
              {"step_seconds", result.step_seconds},
              {"tokens_per_step", result.tokens_per_step},
              {"flops_per_token", result.flops_per_token},
              {"parameters", result.parameters},
              {"dtype", to_string(result.dtype)},
              {"micro_batches", result.micro_batches},
              {"stages", result.stages}});
}

void run_doctor(const CheckupOptions& options, bool json) {
  Console console;
  const Checkup checkup = check_machine(options, console.log());
  if (!json) return print_result(printable(to_string(checkup)));
  Json object = {{"simulated", checkup.is_simulated},
                 {"processor", checkup.processor},
                 {"simd", checkup.simd},
                 {"threads", checkup.threads},
                 {"processors", checkup.limits.processors},
                 {"cpu_quota", or_null(checkup.limits.cpu_quota)},
                 {"available_bytes", checkup.available_memory},
                 {"memory_limit_bytes", or_null(checkup.limits.memory)},
                 {"locked_limit_bytes", or_null(checkup.limits.locked_memory)},
                 {"numa_nodes", Json::array()},
                 {"host_bytes_per_second", checkup.host_memory_rate},
                 {"optimizer_parameters_per_second", checkup.optimizer_rate},
                 {"devices", Json::array()},
                 {"advice", advise(checkup)}};
  if (!checkup.cuda_problem.empty()) object["cuda_problem"] = checkup.cuda_problem;
  for (const Topology::Node& node : checkup.numa_nodes)
    object["numa_nodes"].push_back({{"node", node.index}, {"processors", node.processors}});
  for (const DeviceCheckup& device : checkup.devices) object["devices"].push_back(json_of(device));
  print_json(object);
}

}  // namespace rondo::cli
