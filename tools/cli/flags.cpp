#include "rondo/tools/cli/flags.h"

#include <fmt/format.h>

#include "rondo/core/check.h"
#include "rondo/optim/options.h"
#include "rondo/tools/images/image_trainer.h"
#include "rondo/tools/train/flag_values.h"
#include "rondo/tools/train/hardware.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/set_flag.h"

namespace rondo::cli {
namespace {

constexpr std::int64_t kImageBatchSize = 64;

// A group of one command's flags.
class Flags {
 public:
  Flags(CLI::App& command, std::string group) : command_(command), group_(std::move(group)) {}

  const CLI::App& command() const { return command_; }

  CLI::Option* add(const std::string& flag, const std::string& kind, const std::string& help,
                   const std::function<void(const std::string&)>& read) {
    return command_.add_option_function<std::string>(flag, read, help)
        ->type_name(kind)
        ->group(group_)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  }

  template <class Target>
  CLI::Option* path(const std::string& flag, const std::string& kind, Target& target,
                    const std::string& help) {
    // Taking the last of several files would silently leave the others out.
    return add(flag, kind, help,
               [&target, flag](const std::string& text) {
                 RONDO_CHECK(!text.empty(), "{} is empty", flag);
                 target = text;
               })
        ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
  }

  template <class Number, class Target>
  CLI::Option* number(const std::string& flag, Target& target, const std::string& help) {
    return add(
        flag, std::is_integral_v<Number> ? "N" : "X", help,
        [&target, flag](const std::string& text) { target = read_number<Number>(flag, text); });
  }

  template <class Enum, std::size_t kCount, class Target>
  void choice(const std::string& flag, const Name<Enum> (&names)[kCount], Target& target,
              const std::string& help) {
    add(flag, choices_of(names), help, [&names, &target, flag](const std::string& text) {
      target = read_choice(flag, names, text);
    });
  }

  CLI::Option* toggle(const std::string& flag, bool& target, const std::string& help) {
    return command_.add_flag(flag, target, help)->group(group_);
  }

  template <class Options>
  void shared(std::span<const SharedFlag<Options>> flags, Options& options) {
    for (const SharedFlag<Options>& flag : flags) {
      const std::string name = "--" + std::string(flag.name);
      const auto set = [&flag, &options, name](const std::string& text) {
        RONDO_CHECK(!text.empty(), "{} is empty", name);
        flag.set(options, {name, text});
      };
      if (const std::string kind = flag.kind; kind.empty()) {
        command_
            .add_flag_callback(
                name, [set] { set("true"); }, flag.help)
            ->group(group_);
      } else if (kind.find('=') == std::string::npos) {
        add(name, kind, flag.help, set);
      } else {
        add(name, kind, flag.help, [](const std::string& /*text*/) {})
            ->each(set)
            ->multi_option_policy(CLI::MultiOptionPolicy::Join);
      }
    }
  }

 private:
  CLI::App& command_;
  std::string group_;
};

void add_model_flag(Flags& flags, std::string& model) {
  flags.path("--model", "DIR|HUB_ID", model, "A Hugging Face folder, or a hub id")->required();
  flags
      .add("--config", "FILE", "YAML with any flags, which those given here override",
           [](const std::string& /*file*/) {})  // `parse` has read it
      ->multi_option_policy(CLI::MultiOptionPolicy::Throw);
}

void add_thread_flag(Flags& flags, int& threads) {
  flags.number<std::uint16_t>("--threads", threads, "CPU threads [as affinity and cgroups allow]");
}

void add_plan_flags(Flags& flags, TrainOptions& options) {
  flags.path("--plan", "FILE", options.plan, "Use these stages in place of the planner's");
  flags.toggle("--timings", options.timings, "Log what each layer takes in a steady step");
}

void add_update_flags(Flags& flags, TrainOptions& options) {
  std::string names;
  for (const AnyOptions& optimizer : all_optimizers()) names += lower_name_of(optimizer) + " ";
  flags.add("--optimizer", "NAME", names + "[adamw]",
            [&options](const std::string& text) { options.optimizer = text; });
  const auto option = [&](const std::string& name, const char* kind, const char* help) {
    flags.add("--" + name, kind, help, [&options, name](const std::string& text) {
      options.optimizer_options[name] = text;
    });
  };
  option("moments", "fp32|bf16|int8", "How adam and adamw store theirs [fp32]");
  option("beta1", "X", "Of the Adam family [0.9]");
  option("beta2", "X", "[0.999]");
  option("eps", "X", "[PyTorch's: 1e-8 for the Adam family]");
  option("momentum", "X", "Of sgd and rmsprop [0]");
  flags
      .add("--optimizer-option", "NAME=VALUE", "Any other, by PyTorch's name. May be repeated.",
           [](const std::string& /*text*/) {})
      ->each([&options, &command = flags.command()](const std::string& text) {
        const std::size_t equals = text.find('=');
        RONDO_CHECK(equals != std::string::npos, "--optimizer-option is '{}': expected NAME=VALUE",
                    text);
        const std::string name = text.substr(0, equals);
        std::string flag = "--" + name;
        std::ranges::replace(flag, '_', '-');
        const CLI::Option* own = command.get_option_no_throw(flag);
        RONDO_CHECK(own == nullptr || own->count() == 0,
                    "{} is given both by {} and by --optimizer-option. Use {} alone.", name, flag,
                    flag);
        options.optimizer_options[name] = text.substr(equals + 1);
      })
      ->multi_option_policy(CLI::MultiOptionPolicy::Join);
  flags.choice("--update", kUpdateNames, options.update,
               "With async, an update runs beside the next step [exact]");
}

}  // namespace

CLI::Option* add_data_flags(CLI::App& command, JobOptions& job) {
  Flags flags(command, "Model and data");
  add_model_flag(flags, job.model);
  const auto set_data = [&job](const std::vector<std::string>& texts) {
    for (const std::string& text : texts) {
      RONDO_CHECK(!text.empty(), "--data is empty");
      job.more_data.push_back(read_weighted_data("--data", text));
    }
    job.data = job.more_data.front().path;
    job.data_weight = job.more_data.front().weight;
    job.more_data.erase(job.more_data.begin());
  };
  CLI::Option* data =
      command
          .add_option_function<std::vector<std::string>>(
              "--data", set_data,
              "JSON, CSV, Parquet or text: a file, folder or glob. May be repeated.")
          ->type_name("PATH[:WEIGHT]")
          ->group("Model and data");
  flags.choice("--train-on", kTrainOnNames, job.train_on,
               "Which tokens of a conversation are labels [assistant]");
  flags.number<std::int64_t>(
      "--max-length", job.max_length,
      "Longer rows are cut, and documents split [4096, or the model's limit]");
  Flags(command, "Reading rows").shared(reading_flags(), job.read);
  return data;
}

void add_device_flags(CLI::App& command, JobOptions& job) {
  Flags flags(command, "Devices and batches");
  flags.path("--devices", "LIST", job.runtime.devices,
             "auto, cuda, cuda:0,1, cpu or cpu:0,1,2 [auto]");
  flags.add("--device-memory", "SIZE", "Cap for each device, such as 8G",
            [&job](const std::string& text) {
              job.runtime.device_memory = read_size("--device-memory", text);
            });
  flags.choice("--dtype", kDTypeNames, job.dtype,
               "What devices compute in [bf16 on a GPU, fp32 on the CPU]");
  flags.toggle("--fp16-accumulation", job.runtime.fp16_accumulation,
               "With --dtype fp16, sum products in fp16: faster on GeForce cards");
  flags.number<std::int64_t>("--batch-size", job.batch_size, "Rows a step [16; images 64]");
  flags.number<std::int64_t>("--micro-batch-tokens", job.micro_batch_tokens,
                             "Pack micro-batches to this budget [4096, or --max-length if more]");
  flags.number<int>("--micro-batches", job.micro_batches, "Split a step into this many instead");
  add_thread_flag(flags, job.runtime.threads);
}

void add_host_flags(CLI::App& command, JobOptions& job) {
  Flags flags(command, "Host memory and tracing");
  flags.add("--ram", "SIZE", "Host memory to fit the run in [all that is available]",
            [&job](const std::string& text) { job.runtime.ram = read_size("--ram", text); });
  flags.choice("--host-memory", kHostMemoryNames, job.runtime.host_memory,
               "How host memory reaches a GPU [auto]");
  flags.add("--pinned-limit", "SIZE", "Pin at most this much, and stage the rest",
            [&job](const std::string& text) {
              job.runtime.pinned_limit = read_size("--pinned-limit", text);
            });
  flags.path("--trace", "FILE", job.runtime.trace, "Write a timeline that Perfetto opens");
}

void add_tuning_flags(CLI::App& command, JobOptions& job, TrainOptions* training) {
  Flags flags(command, training != nullptr ? "LoRA, tokens and the loss" : "The weights");
  if (training != nullptr) flags.shared(tuning_flags(), *training);
  flags.shared(base_flags(), job);
}

CLI::Option* add_train_flags(CLI::App& command, TrainOptions& options) {
  Flags run(command, "The run");
  CLI::Option* out = run.path("--out", "DIR", options.out, "The run's folder");
  run.toggle("--overwrite", options.overwrite, "Replace the run that is in it");
  run.number<std::int64_t>("--steps", options.steps, "Steps to train for");
  run.number<double>("--epochs", options.epochs, "Or passes over the data [1]");
  run.toggle("!--no-shuffle", options.shuffle, "Take rows in file order");
  run.number<std::uint64_t>("--seed", options.seed,
                            "For the order of rows and for new weights [0]");
  run.toggle("--from-scratch", options.from_scratch, "Start from random weights");
  run.choice("--save-dtype", kDTypeNames, options.save_dtype, "Of the saved model [the source's]");
  add_plan_flags(run, options);
  run.path("--save-plan", "FILE", options.save_plan, "Write the stages as JSON");

  Flags saves(command, "Evaluations and checkpoints");
  saves.path("--eval-data", "PATH", options.eval_data,
             "Rows to evaluate before, during and after training");
  saves.shared(checkpoint_flags(), options);

  Flags update(command, "The update");
  add_update_flags(update, options);
  update.number<double>(
      "--lr", options.lr,
      "Peak learning rate [for adamw 2e-5; LoRA 2e-4; from scratch 6e-4; dpo 1/40]");
  update.choice("--schedule", kDecayNames, options.schedule, "How it decays [cosine]");
  // The library cannot tell the default schedule from one that was asked for.
  command.get_option("--schedule")->each([&options](const std::string& text) {
    RONDO_CHECK(text != "cosine" || CLI::detail::to_lower(options.optimizer) != "rprop",
                "--schedule does not go with --optimizer rprop, which sets its own step sizes");
  });
  update.number<std::int64_t>("--warmup-steps", options.warmup_steps,
                              "[3% of the steps; 0 if constant]");
  update.add("--weight-decay", "X", "On matrices, not norms and biases [0.01 if decoupled, or 0]",
             [&options](const std::string& text) {
               options.weight_decay = read_number<double>("--weight-decay", text);
               options.optimizer_options["weight_decay"] = fmt::format("{}", options.weight_decay);
             });
  update.number<double>("--clip-norm", options.clip_norm, "Largest gradient norm, 0 for none [1]");
  update.number<double>("--loss-scale", options.loss_scale,
                        "In fp16, the first loss scale [65536]");
  return out;
}

void add_hosts_flags(CLI::App& command, HostsOptions& options) {
  Flags flags(command, "Several hosts, under mpirun or srun");
  options.join = true;
  flags.toggle("!--alone", options.join, "Train by itself, whatever else the launcher has started");
  flags.choice("--collectives", kCollectivesNames, options.collectives,
               "What carries the gradients [NCCL between GPUs, else MPI]");
  flags.add("--bucket-size", "SIZE", "So much travels at once [32M]",
            [&options](const std::string& text) {
              options.bucket_size = read_size("--bucket-size", text);
            });
  flags.number<double>("--host-timeout", options.timeout,
                       "Seconds for which a host may be silent [60]");
}

void add_image_flags(CLI::App& command, JobOptions& job, TrainOptions* training) {
  command.get_option("--model")->description("A folder, a hub id, or a name such as resnet18");
  command.get_option("--data")->description(
      "JSON, CSV, Parquet or text, in a file, folder or glob; or images. May be repeated.");
  Flags flags(command, "Images");
  flags.number<int>("--image-size", job.image_size,
                    "The side that the model sees [its own, or the images' if less]");
  if (training == nullptr) return;
  flags.choice("--augment", kAugmentNames, training->augment,
               "Random changes [crop,flip; none for IDX files]");
}

void settle_image_flags(const CLI::App& command, JobOptions& job) {
  if (!images::is_image_job(job)) return;
  RONDO_CHECK(command.get_option_no_throw("--image-size") != nullptr,
              "`rondo {}` is for language models, and {} is an image model, which only train and "
              "eval take. A run checks its memory first, and reports its speed.",
              command.get_name(), job.model);
  RONDO_CHECK(command.count("--train-on") == 0,
              "--train-on is for language models, and {} is an image model. Leave it out.",
              job.model);
  if (command.count("--batch-size") == 0) job.batch_size = kImageBatchSize;
}

void add_bench_flags(CLI::App& command, BenchOptions& options) {
  Flags flags(command, "The run");
  add_model_flag(flags, options.train.job.model);
  flags.number<std::int64_t>("--max-length", options.train.job.max_length,
                             "Tokens in each row [4096, or the model's limit]");
  flags.number<std::int64_t>("--steps", options.steps, "Steps to measure [10]");
  flags.number<std::int64_t>("--warmup", options.warmup, "Steps to run before them [4]");
  flags.number<std::uint64_t>("--seed", options.train.seed, "For the weights and the tokens [0]");
  add_update_flags(flags, options.train);
  add_plan_flags(flags, options.train);
}

void add_machine_flags(CLI::App& command, PlanOptions& options) {
  Flags flags(command, "The machine");
  flags
      .path("--hardware", "NxCARD", options.hardware,
            fmt::format("Such as 8x4090. Cards: {} [this machine]", fmt::join(card_names(), ", ")))
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  const auto rate = [&](const std::string& flag, std::optional<double>& target, const char* help) {
    flags.add(flag, "GB/S", help, [&target, flag](const std::string& text) {
      target = 1e9 * read_number<double>(flag, text);
    });
  };
  rate("--ram-rate", options.ram_rate, "What host memory sustains [60; 200 in a server]");
  rate("--link-rate", options.link_rate, "Of each card's link, each way [22; 44 on PCIe 5]");
  flags.number<int>("--hosts", options.hosts, "So many such machines [1]");
  rate("--network-rate", options.network_rate, "Of each host's network, each way [10]");
}

void add_doctor_flags(CLI::App& command, CheckupOptions& options) {
  Flags flags(command, "Options");
  flags.path("--devices", "LIST", options.devices,
             "cuda, cuda:0,1 or cpu [every card, and the CPU]");
  add_thread_flag(flags, options.threads);
}

void add_tokenize_flags(CLI::App& command, TokenizeOptions& options) {
  CLI::Option* data = add_data_flags(command, options.job);
  Flags flags(command, "Options");
  CLI::Option* text =
      flags
          .add("--text", "TEXT", "Tokenise this text alone, adding no special tokens",
               [&options](const std::string& given) { options.text = given; })
          ->excludes(data);
  flags.path("--text-file", "FILE", options.text_file, "The same for a file's text")
      ->excludes(data)
      ->excludes(text);
  flags.toggle("--show", options.show, "Print the rows' text, with the labels in colour")
      ->needs(data);
  flags.choice("--loss", kLossNames, options.loss, "With dpo, a pair is printed as two rows");
  flags.path("--add-tokens", "FILE", options.add_tokens, "New tokens, as for training");
  add_thread_flag(flags, options.job.runtime.threads);
}

void add_export_flags(CLI::App& command, ExportOptions& options, GgufOptions& gguf) {
  Flags flags(command, "Options");
  flags.path("run", "DIR", options.run, "A run's folder, or a checkpoint's");
  flags.path("--out", "DIR", options.out, "The model's folder");
  flags.number<std::int64_t>("--step", options.step, "The checkpoint's [the newest]");
  flags.toggle("--best", options.best, "Or the one with the lowest evaluation loss");
  flags.choice("--save-dtype", kDTypeNames, options.save_dtype, "[as the run saves its model]");
  flags.toggle("--overwrite", options.overwrite, "Replace the model that is there");

  Flags serving(command, "For llama.cpp and Ollama, in place of a run and --out");
  CLI::Option* file =
      serving.path("--gguf", "FILE", gguf.file, "Write this, and a Modelfile beside it");
  file->needs(
      serving.path("--model", "DIR|HUB_ID", gguf.model, "A Hugging Face folder, or a hub id")
          ->needs(file));
  serving.choice("--gguf-type", kGgufTypeNames, gguf.type, "Of its matrices [bf16]");
  add_thread_flag(serving, gguf.threads);
  command.get_option("--gguf-type")->needs(file);
  for (const char* flag : {"run", "--out", "--step", "--best", "--save-dtype"})
    file->excludes(command.get_option(flag));
}

void add_merge_flags(CLI::App& command, MergeOptions& options) {
  Flags flags(command, "Options");
  add_model_flag(flags, options.model);
  flags.path("--adapter", "DIR", options.adapter, "A PEFT LoRA adapter for it")->required();
  flags.path("--out", "DIR", options.out, "The merged model's folder")->required();
  flags.choice("--save-dtype", kDTypeNames, options.save_dtype, "[each tensor's own]");
  add_thread_flag(flags, options.threads);
  flags.toggle("--overwrite", options.overwrite, "Replace the model that is in --out");
}

void add_generate_flags(CLI::App& command, GenerateOptions& options) {
  add_data_flags(command, options.job)->description("Prompts or conversations, as for training");
  Flags flags(command, "Generating");
  flags.shared(generation_flags(), options);
  flags.number<std::uint64_t>("--seed", options.seed, "For sampling [0]");
  add_tuning_flags(command, options.job, nullptr);
  add_device_flags(command, options.job);
  add_host_flags(command, options.job);
  options.job.read.document = Document::line;
  command.get_option("--document")->description("What a prompt is in plain text [line]");
  command.get_option("--batch-size")->description("Prompts at a time [16]");
  for (const char* flag : {"--train-on", "--max-length", "--split-turns", "--data-cache", "--trace",
                           "--fp16-accumulation", "--micro-batch-tokens", "--micro-batches"})
    command.remove_option(command.get_option(flag));
}

void add_idle_seed_flag(CLI::App& command, std::uint64_t& seed) {
  Flags(command, "Options")
      .number<std::uint64_t>("--seed", seed, "No effect: nothing here is random");
}

void add_report_flags(CLI::App& command, ReportOptions& options) {
  command.add_option("runs", options.runs, "The --out of each, finished or not")
      ->type_name("DIR")
      ->required();
  Flags(command, "Options")
      .path("--out", "FILE", options.out, "The page [report.html in the first]");
}

}  // namespace rondo::cli
