#include "rondo/tools/train/hosts.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <random>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/core/say.h"
#include "rondo/core/system.h"
#include "rondo/runtime/device_list.h"
#include "rondo/runtime/hosts/launcher.h"
#include "rondo/tools/train/differences.h"
#include "rondo/tools/train/names.h"
#include "rondo/tools/train/run_settings.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

constexpr double kTimeoutsToJoin = 10;
constexpr std::size_t kSmallestBucket = 1 << 10;
constexpr std::size_t kLargestBucket = 1 << 30;

// Inputs are compared by their contents, once they have been read.
constexpr const char* kOwnSettings[] = {
    "devices",     "device_memory", "threads",    "ram",          "pinned_limit", "host_memory",
    "plan",        "model",         "adapter",    "data",         "more_data",    "eval_data",
    "map_weights", "data_cache",    "add_tokens", "chat_template"};

// The file is looked for a while, since a network file system may be slow to show it.
void check_shared_folder(Cluster& cluster, const fs::path& out) {
  const fs::path folder = fs::absolute(out).lexically_normal();
  const std::string probe = cluster.from_lead(
      (nearest_existing(folder) / fmt::format(".rondo-{:08x}", std::random_device()())).string());
  cluster.on_lead([&] {
    try {
      write_file(probe, "");
    } catch (const Error& error) {
      fail("{}. Choose another --out.", error.what());
    }
  });
  bool is_seen = false;
  std::error_code error;
  for (int tries = 0; tries < 100 && !is_seen; ++tries) {
    if (tries > 0) std::this_thread::sleep_for(std::chrono::milliseconds(100));
    const fs::directory_iterator refreshes(fs::path(probe).parent_path(), error);
    is_seen = fs::exists(probe, error);
  }
  cluster.any(is_seen);  // all have looked
  if (cluster.is_lead()) fs::remove(probe, error);
  cluster.together([&] {
    RONDO_CHECK(is_seen,
                "{} is not the folder that it is on host 0. Every host writes its part of a "
                "checkpoint, so give --out a folder on a file system that they share.",
                folder.string());
  });
}

int processors_of(pid_t process) {
  cpu_set_t set;
  return ::sched_getaffinity(process, sizeof set, &set) == 0 ? CPU_COUNT(&set) : 0;
}

void share_machine(const Cluster& cluster, RuntimeOptions& runtime, const Log& log) {
  int count = 0;
  int place = 0;
  for (int rank = 0; rank < cluster.size(); ++rank) {
    if (cluster.machine_of(rank) != cluster.machine_of(cluster.rank())) continue;
    ++count;
    place += rank < cluster.rank() ? 1 : 0;
  }
  const int offered = processors_of(::getppid());
  if (const int own = processors_of(0); own * count <= offered / 2) {
    say(log.warning,
        "the launcher has bound this process to {} of {} processors. Give mpirun --bind-to none, "
        "or srun --cpus-per-task.",
        own, offered);
  } else if (runtime.threads == 0 && own >= offered) {
    runtime.threads = std::max(1, available_processors() / count);
  }
  if (count == 1) return;
  if (runtime.ram == 0) runtime.ram = resident_bytes() + available_host_memory() / count;
  if (runtime.devices != "auto" && runtime.devices != "cuda") return;
  const DeviceList list = resolve_devices(runtime.devices);
  const auto cards = static_cast<int>(list.indices.size());
  if (list.kind != DeviceKind::cuda || cards < count) return;
  runtime.devices =
      fmt::format("cuda:{}", fmt::join(list.indices.begin() + cards * place / count,
                                       list.indices.begin() + cards * (place + 1) / count, ","));
}

bool chooses_nccl(Cluster& cluster, Collectives wanted, const DeviceList& devices, const Log& log) {
  if (wanted == Collectives::mpi) return false;
  const bool has_cards = devices.kind == DeviceKind::cuda;
  if (!cluster.any(has_cards) && wanted == Collectives::automatic) return false;
  const std::vector<Json> problems = cluster.gather(has_cards ? nccl_problem() : "it has no GPU");
  const auto first = std::ranges::find_if_not(problems, is_blank);
  if (first == problems.end()) return true;
  const std::string cause = fmt::format("NCCL cannot be used on {}: {}",
                                        cluster.name_of(static_cast<int>(first - problems.begin())),
                                        first->get<std::string>());
  RONDO_CHECK(wanted == Collectives::automatic, "{}. Mend that, or give --collectives mpi.", cause);
  if (cluster.is_lead()) say(log.warning, "{}. MPI carries the gradients instead.", cause);
  return false;
}

}  // namespace

void check_hosts_options(const HostsOptions& options) {
  RONDO_CHECK(options.bucket_size >= kSmallestBucket && options.bucket_size <= kLargestBucket,
              "--bucket-size must be from 1K to 1G");
  RONDO_CHECK(options.timeout >= 1 && options.timeout <= 1e6,
              "--host-timeout is in seconds, and must be from 1 to a million");
}

bool has_hosts(const TrainOptions& options) {
  return options.hosts.join && launched_processes() > 1;
}

std::unique_ptr<Cluster> join_hosts(const TrainOptions& options) {
  check_hosts_options(options.hosts);
  const HostsOptions& hosts = options.hosts;
  // MPI's start cannot be interrupted, so all that can be done is to tell the program.
  std::future<void> timer;
  std::promise<void> joining;  // its end releases the timer
  timer = std::async(std::launch::async, [&hosts, joined = joining.get_future()] {
    const std::chrono::duration<double> limit(kTimeoutsToJoin * hosts.timeout);
    if (joined.wait_for(limit) == std::future_status::ready || !hosts.on_failure) return;
    hosts.on_failure(
        Error(fmt::format("not all {} hosts have joined within {:g} s. Check that each runs `rondo "
                          "train`, or raise --host-timeout.",
                          launched_processes(), limit.count())));
  });
  return std::make_unique<Cluster>(open_mpi(), Cluster::Options{hosts.timeout, hosts.on_failure});
}

void check_same_on_all(Cluster& cluster, const Json& description) {
  if (cluster.size() == 1) return;
  const Json first = cluster.from_lead(description);
  cluster.together([&] {
    const Differences found = differences(first, description, "{} is {} there, and {} here");
    RONDO_CHECK(found.empty(),
                "it was not started as host 0 was: {}. Give every host the same model, data and "
                "flags.",
                listed(found));
  });
}

Json shared_part_of(const Json& settings) {
  Json flags = Json::object();
  for (const auto& [key, value] : settings.items()) {
    if (std::ranges::count(kOwnSettings, key) == 0) flags[flag_of(key)] = value;
  }
  return flags;
}

void check_same_options(Cluster& cluster, const TrainOptions& options) {
  if (cluster.size() == 1) return;
  Json settings = settings_of(options, options.job.dtype.value_or(DType::fp32),
                              make_schedule(options, options.steps.value_or(1)));
  add_tuning_settings(options, nullptr, settings);
  add_reading_settings(options.job, settings);
  settings["dtype"] = options.job.dtype ? Json(to_string(*options.job.dtype)) : Json();
  settings.update({{"rondo_version", RONDO_VERSION},
                   {"out", fs::absolute(options.out / "").lexically_normal().string()},
                   {"epochs", options.epochs.value_or(1)},
                   {"resume", options.resume},
                   {"overwrite", options.overwrite},
                   {"allow_changes", options.allow_changes},
                   {"timings", options.timings},
                   {"collectives", name_in(kCollectivesNames, options.hosts.collectives)},
                   {"bucket_size", options.hosts.bucket_size},
                   {"host_timeout", options.hosts.timeout}});
  check_same_on_all(cluster, shared_part_of(settings));
  check_shared_folder(cluster, options.out);
}

Membership take_place(Cluster& cluster, const HostsOptions& options, JobOptions& job,
                      const Log& log) {
  Membership member{.cluster = cluster, .own_log = log};
  if (cluster.size() == 1) return member;
  member.own_log = {
      .warning = [log, name = cluster.name_of(cluster.rank())](std::string_view text) {
        say(log.warning, "{}: {}", name, text);
      }};
  share_machine(cluster, job.runtime, member.own_log);
  if (!cluster.is_lead()) job.runtime.trace.clear();
  job.read.template_time =
      cluster.from_lead(job.read.template_time.value_or(std::time(nullptr))).get<std::time_t>();

  const DeviceList devices = resolve_devices(job.runtime.devices);
  member.share = {cluster.rank(), {}};
  for (const Json& count : cluster.gather(devices.indices.size()))
    member.share.devices.push_back(count);
  const bool uses_nccl = chooses_nccl(cluster, options.collectives, devices, log);
  member.link = uses_nccl ? make_nccl_link(cluster, options.bucket_size, devices.indices.front())
                          : make_mpi_link(cluster, options.bucket_size);
  member.bucket_bytes = uses_nccl ? 0 : options.bucket_size;
  if (cluster.is_lead()) {
    say(log.info, "hosts: {}, with {} devices, over {}", cluster.size(),
        fmt::join(member.share.devices, " + "), uses_nccl ? "NCCL" : "MPI");
  }
  return member;
}

}  // namespace rondo
