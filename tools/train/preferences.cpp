#include "rondo/tools/train/preferences.h"

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/models/pairs.h"
#include "rondo/runtime/scheduler.h"
#include "rondo/runtime/snapshot_files.h"
#include "rondo/tools/train/checkpoint.h"

namespace rondo {
namespace {

// It has a tensor for each data set, named by its checksum, with NaN for the pairs not scored.
constexpr const char* kReferences = "references.safetensors";

const std::int32_t* key_of(const Row& pair) { return pair.input_ids.data(); }

}  // namespace

Preferences::Preferences(Job& job, std::vector<Workload> workloads, double beta, Log log)
    : job_(job), workloads_(std::move(workloads)), beta_(beta), log_(std::move(log)) {}

Preferences::Queued Preferences::queue(std::span<const Row> pairs, CallKind kind) {
  Queued queued;
  const auto reference_of = [&](const Row& pair) {
    const auto found = references_.find(key_of(pair));
    return found != references_.end() ? found->second : 0.0F;
  };
  std::ranges::transform(pairs, std::back_inserter(queued.references), reference_of);
  const std::vector<Row> own = job_.share().of(pairs);
  std::vector<float> references(own.size());
  std::ranges::transform(own, references.begin(), reference_of);
  const double weight = is_stand_in(own) ? 0 : 1 / static_cast<double>(pairs.size());
  const PairBatch packed = pack_pairs(own, references, job_.split(), {beta_, weight});
  if (const std::vector<std::size_t> places = job_.share().places_in(pairs); !places.empty()) {
    for (const std::size_t index : packed.order) queued.places.push_back(places[index]);
  }
  const Call::Results results = scheduler_of(job_.pipeline())
                                    .start({kind, packed.batch.inputs, packed.batch.labels,
                                            job_.model().decoder().loss(), job_.run_options(kind)})
                                    .results;
  queued.loss = results.loss;
  queued.scores = results.figures;
  return queued;
}

std::vector<double> Preferences::scores_of(const Queued& queued) const {
  queued.loss.get();
  std::vector<double> scores(queued.references.size());
  for (std::size_t i = 0; i < queued.places.size(); ++i)
    scores[queued.places[i]] = queued.scores->at(i);
  return job_.cluster().sum(scores);
}

void Preferences::add_margins(const Queued& queued, Totals& totals) const {
  const std::vector<double> scores = scores_of(queued);
  for (std::size_t i = 0; i < scores.size(); ++i) {
    totals.margins += beta_ * (scores[i] - queued.references[i]);
    totals.wins += scores[i] > queued.references[i] ? 1 : 0;
  }
}

void Preferences::load_references(const std::filesystem::path& checkpoint) {
  try {
    verify_model_files(checkpoint, read_record(checkpoint));
  } catch (const DamagedSnapshot&) {
    return;  // resuming says so
  }
  const SafetensorsReader reader = SafetensorsReader::open_file(checkpoint / kReferences);
  for (const Workload& workload : workloads_) {
    const StoredTensor* stored = reader.find(workload.data->checksum());
    if (stored == nullptr || stored->shape != Shape{workload.data->size()}) continue;
    const Tensor scores = reader.read(*stored);
    for (std::int64_t i = 0; i < scores.numel(); ++i) {
      if (const float score = scores.elements<float>()[i]; !std::isnan(score))
        references_[key_of((*workload.data)[i])] = score;
    }
  }
}

void Preferences::save_references(const std::filesystem::path& checkpoint) const {
  std::vector<TensorSource> sources;
  for (const Workload& workload : workloads_) {
    const Dataset& data = *workload.data;
    if (!sources.empty() && sources.front().name == data.checksum()) continue;
    sources.push_back({data.checksum(),
                       DType::fp32,
                       {data.size()},
                       [&](std::int64_t first, std::int64_t count, void* out) {
                         for (std::int64_t i = 0; i < count; ++i) {
                           const auto found = references_.find(key_of(data[first + i]));
                           static_cast<float*>(out)[i] =
                               found != references_.end() ? found->second : NAN;
                         }
                       }});
  }
  write_safetensors(checkpoint / kReferences, sources);
}

// In the batches of the run itself, so that the first step's margins are 0 to the bit.
void Preferences::score_references(const std::filesystem::path& checkpoint) {
  if (!checkpoint.empty()) load_references(checkpoint);
  const std::int64_t batch_size = job_.options().batch_size;
  const auto is_scored = [&](const Row& pair) { return references_.contains(key_of(pair)); };
  bool has_said = false;
  for (const Workload& workload : workloads_) {
    BatchOrder order = workload.order(batch_size);
    const std::int64_t batches = workload.batches(batch_size);
    const std::int64_t in_epoch = std::min(batches, order.count_batches(1));
    for (std::int64_t done = 0; done < batches; ++done) {
      const std::vector<Row> pairs = order.next();
      if (!job_.cluster().any(!std::ranges::all_of(pairs, is_scored))) continue;
      if (job_.cluster().any(job_.stop().is_wanted())) throw Cancelled("cancelled");
      if (!std::exchange(has_said, true))
        say(log_.info, "scoring the pairs with the first weights, as the reference");
      const std::vector<double> scores = scores_of(queue(pairs, CallKind::inference));
      for (std::size_t i = 0; i < pairs.size(); ++i) {
        if (!std::isfinite(scores[i]))
          fail<Error>(
              "a pair's log-probability is not finite. Check the model's weights, or try --dtype "
              "bf16.");
        references_.emplace(key_of(pairs[i]), scores[i]);
      }
      if (log_.evaluation && done < in_epoch) log_.evaluation(done + 1, in_epoch);
    }
  }
}

Future<double> Preferences::queue_gradients(std::span<const Row> pairs, StepReport& report) {
  for (const Row& pair : pairs) report.tokens += std::ssize(pair.input_ids);
  return steps_.emplace_back(queue(pairs, CallKind::training)).loss;
}

void Preferences::complete(StepReport& report) {
  Totals totals;
  add_margins(steps_.front(), totals);
  const auto pairs = static_cast<double>(steps_.front().references.size());
  steps_.pop_front();
  report.rewards = {totals.margins / pairs, totals.wins / pairs};
}

EvalResult Preferences::evaluate(const Dataset& data) {
  BatchOrder order(data, job_.options().batch_size, std::nullopt);
  const std::int64_t batches = order.count_batches(1);
  Totals totals;
  double losses = 0;
  double pairs = 0;
  for (std::int64_t done = 1; done <= batches; ++done) {
    if (job_.cluster().any(job_.stop().is_wanted())) throw Cancelled("cancelled");
    const Queued queued = queue(order.next(), CallKind::inference);
    add_margins(queued, totals);
    pairs += static_cast<double>(queued.references.size());
    losses += queued.loss.get() * static_cast<double>(queued.references.size());
    if (log_.evaluation) log_.evaluation(done, batches);
  }
  return {.loss = job_.cluster().sum({losses}).front() / pairs,
          .tokens = data.summary().tokens,
          .label_tokens = data.summary().label_tokens,
          .rewards = Rewards{totals.margins / pairs, totals.wins / pairs}};
}

}  // namespace rondo
