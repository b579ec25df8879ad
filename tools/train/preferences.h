#pragma once

#include <deque>
#include <unordered_map>

#include "rondo/tools/train/job.h"

namespace rondo {

/// What `--loss dpo` adds to a job: the reference model's scores, and the steps and evaluations
/// that compare with them. Every host makes the same calls.
class Preferences {
 public:
  /// The workloads' data must outlive it.
  Preferences(Job& job, std::vector<Workload> workloads, double beta, Log log);

  /// While the job has its first weights: scores the pairs that the run will see, but for those
  /// that `checkpoint` has, if that is given and whole.
  void score_references(const std::filesystem::path& checkpoint);
  /// For any thread.
  void save_references(const std::filesystem::path& checkpoint) const;

  Future<double> queue_gradients(std::span<const Row> pairs, StepReport& report);
  /// For each of those steps in turn, once it has ended.
  void complete(StepReport& report);
  EvalResult evaluate(const Dataset& data);

 private:
  struct Queued {
    Future<double> loss;
    std::shared_ptr<const std::vector<float>> scores;
    /// For each score, its pair's place in the batch.
    std::vector<std::size_t> places;
    std::vector<float> references;
  };
  struct Totals {
    double margins = 0;
    double wins = 0;
  };

  Queued queue(std::span<const Row> pairs, CallKind kind);
  /// Of all the batch's pairs, from all hosts.
  std::vector<double> scores_of(const Queued& queued) const;
  void add_margins(const Queued& queued, Totals& totals) const;
  void load_references(const std::filesystem::path& checkpoint);

  Job& job_;
  std::vector<Workload> workloads_;
  double beta_;
  Log log_;
  /// By where a pair's tokens lie.
  std::unordered_map<const std::int32_t*, float> references_;
  std::deque<Queued> steps_;
};

}  // namespace rondo
