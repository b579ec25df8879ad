#include "rondo/tools/train/saver.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/say.h"
#include "rondo/tools/train/names.h"

namespace rondo {
namespace {

namespace fs = std::filesystem;

// So that there is one to fall back on.
constexpr std::int64_t kKeptByDefault = 2;

constexpr Name<Saver::Reason> kReasonNames[] = {{"step", Saver::Reason::step},
                                                {"time", Saver::Reason::time},
                                                {"best", Saver::Reason::best},
                                                {"stop", Saver::Reason::stop},
                                                {"divergence", Saver::Reason::divergence}};

bool was_asked_for_by_step(const fs::path& folder) {
  try {
    return read_record(folder).at("reason") == "step";
  } catch (const DamagedSnapshot&) {
    return true;  // perhaps, so it stays
  }
}

}  // namespace

void check_disk(const DiskNeeds& needs, const TrainOptions& options, std::int64_t step,
                std::int64_t total_steps, const Log& log) {
  const std::optional<std::uint64_t> free = free_disk_bytes(options.out);
  if (!free) return;
  std::uint64_t room = *free;
  // They are replaced as the run goes on, or at its start.
  if (options.keep || step == 0) {
    for (const auto& [number, folder] : list_checkpoints(options.out)) room += bytes_under(folder);
  }
  RONDO_CHECK(room >= needs.model,
              "{} has {} free, and the model will take {}. Make room, or choose another --out.",
              options.out.string(), format_bytes(room), format_bytes(needs.model));
  const auto fitting = static_cast<std::int64_t>((room - needs.model) / needs.checkpoint);
  const std::string shortage =
      fmt::format("{} has {} free. Beside the model's {}, that holds {} of {}",
                  options.out.string(), format_bytes(room), format_bytes(needs.model),
                  count_of(fitting, "checkpoint"), format_bytes(needs.checkpoint));

  // One more is being written before the oldest goes.
  const std::int64_t spare = options.keep_best ? 2 : 1;
  const std::int64_t every = options.save_every;
  std::int64_t needed = every > 0 ? (total_steps - 1) / every + 1 - step / every : 0;
  if (options.keep_best) needed += every > 0 ? 1 : options.keep.value_or(kKeptByDefault) + spare;
  if (options.keep) needed = std::min(needed, *options.keep + spare);
  RONDO_CHECK(needed <= fitting,
              "{}, and the run needs {} at once. Make room, choose another --out, or {}.", shortage,
              needed,
              fitting > spare ? fmt::format("add --keep {}", fitting - spare)
                              : "leave out --save-every and --keep-best");
  if (options.save_minutes > 0 && fitting <= options.keep.value_or(kKeptByDefault) && needed == 0) {
    say(log.warning, "{}, so timed saves will fail{}", shortage,
        fitting > 1 ? fmt::format(". Add --keep {}.", fitting - 1)
                    : ". Make room, or choose another --out.");
  }
}

Saver::Saver(const Run& run, const TrainingState& state, const DiskNeeds& needs, RunFolder& folder,
             const TrainOptions& options, const Log& log, std::int64_t first_step)
    : run_(run),
      state_(state),
      needs_(needs),
      folder_(folder),
      options_(options),
      log_(log),
      saved_step_(first_step) {}

// It depends on the clock, so the lead decides.
std::optional<Saver::Reason> Saver::reason_for(std::int64_t step, std::optional<double> eval_loss) {
  Cluster& cluster = run_.trainee.cluster;
  const std::optional<Reason> own =
      cluster.is_lead() ? own_reason_for(step, eval_loss) : std::nullopt;
  const Json reason = cluster.from_lead(own ? Json(*own) : Json());
  return reason.is_null() ? std::nullopt : std::optional(reason.get<Reason>());
}

std::optional<Saver::Reason> Saver::own_reason_for(std::int64_t step,
                                                   std::optional<double> eval_loss) {
  const bool is_last = step == run_.schedule.total_steps;
  if (options_.save_every > 0 && (step % options_.save_every == 0 || is_last)) return Reason::step;
  if (options_.keep_best && eval_loss) {
    collect(/*waits=*/true);
    const auto best = find_best(options_.out, run_.identity.value("eval_data", Json()));
    if (*eval_loss < (best ? best->second : INFINITY)) return Reason::best;
  }
  // Or resuming a run that has ended would take its last steps again.
  if (is_last)
    return saved_step_ > 0 || saving_.valid() ? std::optional(Reason::time) : std::nullopt;
  const std::chrono::duration<double, std::ratio<60>> minutes = Clock::now() - last_save_;
  if (options_.save_minutes > 0 && minutes.count() >= options_.save_minutes && !saving_.valid())
    return Reason::time;
  return std::nullopt;
}

void Saver::begin(std::int64_t step, Reason reason) {
  collect(/*waits=*/true);
  saving_step_ = step;
  auto snapshot = std::make_unique<Snapshot>(state_);
  saving_ = std::async(std::launch::async, &Saver::write, this, std::move(snapshot), step, reason,
                       progress_.emplace().get_future());
}

void Saver::complete(const Progress& progress) {
  progress_->set_value(json_of(progress));
  progress_.reset();
}

void Saver::save(const Progress& progress, Reason reason) {
  collect(/*waits=*/true);
  if (saved_step_ == progress.result.steps) return;
  begin(progress.result.steps, reason);
  complete(progress);
}

void Saver::collect(bool waits) {
  if (!saving_.valid() || has_begun()) return;
  if (!waits && saving_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return;
  try {
    const std::string problem = saving_.get();
    saved_step_ = saving_step_;
    say(log_.info, "saved {}", checkpoint_folder(options_.out, saving_step_).string());
    if (!problem.empty()) say(log_.warning, "{}", problem);
  } catch (const std::exception& error) {
    say(log_.warning, "step {} was not saved: {}. {}", saving_step_, error.what(),
        saved_step_ > 0 ? fmt::format("The checkpoint of step {} stays.", saved_step_)
                        : "The run has no checkpoint yet.");
  }
  last_save_ = Clock::now();
}

// A disk that was filled would fail the run's other files too.
void Saver::check_room(std::int64_t step, Reason reason) const {
  const std::uint64_t reserve = reason == Reason::step || reason == Reason::time ? needs_.model : 0;
  const std::uint64_t needed = needs_.checkpoint + (step < run_.schedule.total_steps ? reserve : 0);
  if (const auto free = free_disk_bytes(checkpoint_folder(options_.out, step));
      free && *free < needed) {
    fail<Error>("{} has {} free, and the checkpoint{} would take {}", options_.out.string(),
                format_bytes(*free), needed > needs_.checkpoint ? " and the model" : "",
                format_bytes(needed));
  }
}

Json Saver::record_of(Reason reason, const Json& progress, const Json& snapshot) const {
  Json record = {{"reason", name_in(kReasonNames, reason)},
                 {"progress", progress},
                 {"settings", run_.settings},
                 {"identity", run_.identity},
                 {"snapshot", snapshot}};
  const std::vector<DType> dtypes = run_.saved_dtypes();
  for (std::size_t i = 0; i < dtypes.size(); ++i)
    record["saved_dtypes"][state_.parameters[i].name] = to_string(dtypes[i]);
  return record;
}

std::string Saver::write(std::unique_ptr<Snapshot> snapshot, std::int64_t step, Reason reason,
                         std::future<Json> progress) const {
  constexpr Channel kChannel = Channel::saving;
  Cluster& cluster = run_.trainee.cluster;
  const fs::path folder = checkpoint_folder(options_.out, step);
  const fs::path partial = partial_of(folder);
  std::error_code ignored;
  try {
    cluster.on_lead(
        [&] {
          check_room(step, reason);
          fs::remove_all(partial, ignored);
        },
        kChannel);
    Json state;
    cluster.together(
        [&] {
          const std::unique_ptr<Snapshot> held = std::move(snapshot);
          fs::create_directories(partial);
          state = held->write(partial);
        },
        kChannel);
    for (const Json& checksums : cluster.gather(state["checksums"], kChannel))
      state["checksums"].update(checksums);
    cluster.on_lead(
        [&] {
          run_.write_model_files(partial);
          write_record(partial, record_of(reason, progress.get(), state));
          folder_.sync();
          publish(partial, folder);
        },
        kChannel);
  } catch (...) {
    if (cluster.is_lead()) fs::remove_all(partial, ignored);
    throw;
  }
  try {
    if (cluster.is_lead() && reason != Reason::divergence) prune();
  } catch (const std::exception& error) {
    return error.what();
  }
  return {};
}

void Saver::prune() const {
  auto older = list_checkpoints(options_.out);
  for (std::int64_t kept = 0; kept < options_.keep.value_or(kKeptByDefault) && !older.empty();
       ++kept)
    older.erase(std::prev(older.end()));
  if (const auto best = options_.keep_best ? find_best(options_.out) : std::nullopt)
    older.erase(best->first);
  for (const auto& [step, folder] : older) {
    if (options_.keep || !was_asked_for_by_step(folder)) remove_whole(folder);
  }
}

}  // namespace rondo
