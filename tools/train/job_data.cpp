#include "rondo/tools/train/job_data.h"

#include "rondo/core/check.h"
#include "rondo/core/parallel.h"
#include "rondo/core/say.h"
#include "rondo/tools/data/read_dataset.h"
#include "rondo/tools/train/forecast.h"

namespace rondo {
namespace {

std::int64_t max_length_of(const DataContext& context) {
  return context.job.max_length.value_or(default_max_length(context.config.max_positions));
}

Dataset read_source(const DataSource& source, const DataContext& context) {
  const JobOptions& job = context.job;
  ThreadPool threads(job.runtime.threads);
  const ThreadPool::Scope scope(threads);
  return read_dataset(
      source,
      {context.model_folder, context.config.vocab_size, max_length_of(context), job.train_on,
       job.read, [&] { context.stop.throw_if_wanted(); }, context.config.tuning.compares_pairs},
      context.log);
}

std::string to_string(const DataSummary& summary) {
  return fmt::format("{} rows, {} tokens, of which {} are labels; {} cut, {} with no labels",
                     with_commas(summary.rows), with_commas(summary.tokens),
                     with_commas(summary.label_tokens), count_of(summary.rows_cut, "row"),
                     with_commas(summary.rows_without_labels));
}

void check_and_describe(const Dataset& data, const DataContext& context) {
  const std::string& name = data.parts().front().name;
  const DataSummary& summary = data.summary();
  RONDO_CHECK(summary.label_tokens > 0 || summary.rows_cut == 0,
              "{}: no label tokens are left after rows are cut to --max-length {}. Raise it.", name,
              max_length_of(context));
  RONDO_CHECK(summary.label_tokens > 0,
              "{}: there are no label tokens. Conversations need an assistant turn, and token rows "
              "a label other than -100 after the first.",
              name);
  for (const Dataset::Part& part : data.parts()) {
    say(context.log.info, "data: {}, {}{}", part.name, to_string(part.summary),
        part.weight == 1 ? ""
                         : fmt::format("; {} an epoch", count_of(part.rows_in_epoch(), "row")));
  }
  if (data.parts().size() > 1) say(context.log.info, "data: in all, {}", to_string(summary));
  if (!context.config.tuning.compares_pairs && summary.longest > context.config.max_positions) {
    say(context.log.warning, "{} has a row of {} tokens, and the model was made for {}",
        data.parts().size() > 1 ? "the data" : name, summary.longest, context.config.max_positions);
  }
}

void warn_if_trained_on(const TrainingData& data, const Log& log) {
  const Dataset::Part& evaluated = data.eval->parts().front();
  for (const Dataset::Part& part : data.train.parts()) {
    if (part.store->checksum() != evaluated.store->checksum()) continue;
    say(log.warning,
        "--eval-data {} has the same rows as --data, so its loss is not a held-out one. "
        "--eval-fraction holds some out.",
        evaluated.name);
  }
}

}  // namespace

DataSource data_of(const JobOptions& job) {
  return {"--data", job.data, job.rows, job.data_weight, job.more_data};
}

DataSource test_data_of(const JobOptions& job) {
  DataSource source{"--data", job.data, job.rows, 1, job.more_data, WantedSplit::test};
  for (WeightedData& more : source.more) more.weight = 1;
  return source;
}

DataSource eval_data_of(const TrainOptions& options) {
  return {"--eval-data", options.eval_data, options.eval_rows, 1, {}, WantedSplit::validation};
}

bool has_eval_data(const TrainOptions& options) {
  return !eval_data_of(options).empty() || options.eval_fraction > 0;
}

Dataset read_job_data(const DataSource& source, const DataContext& context) {
  Dataset data = read_source(source, context);
  check_and_describe(data, context);
  return data;
}

TrainingData read_training_data(const TrainOptions& options, const DataContext& context) {
  TrainingData data;
  if (const DataSource source = data_of(options.job); !source.empty()) {
    data.train = read_source(source, context);
    if (options.eval_fraction > 0) data.eval = data.train.hold_out(options.eval_fraction);
    check_and_describe(data.train, context);
  }
  if (const DataSource source = eval_data_of(options); !source.empty()) {
    data.eval = read_source(source, context);
    warn_if_trained_on(data, context.log);
  }
  if (data.eval) check_and_describe(*data.eval, context);
  return data;
}

}  // namespace rondo
