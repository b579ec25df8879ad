#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/core/parallel.h"
#include "rondo/models/families.h"
#include "rondo/models/hub/hub.h"
#include "rondo/models/model_files.h"
#include "rondo/models/new_tokens.h"
#include "rondo/models/pairs.h"
#include "rondo/models/text/tokenizer.h"
#include "rondo/tools/cli/commands.h"
#include "rondo/tools/cli/console.h"
#include "rondo/tools/data/read_dataset.h"
#include "rondo/tools/train/job.h"

namespace rondo::cli {
namespace {

namespace fs = std::filesystem;

// Labels are green; under NO_COLOR they are in double brackets.
std::string show_labels(const Row& row, const Tokenizer& tokenizer) {
  const char* no_color = std::getenv("NO_COLOR");
  const bool color = no_color == nullptr || *no_color == '\0';
  const auto is_label = [&](std::size_t i) { return i > 0 && row.labels[i] != kIgnoredLabel; };
  std::string shown;
  for (std::size_t begin = 0, end = 0; begin < row.labels.size(); begin = end) {
    while (end < row.labels.size() && is_label(end) == is_label(begin)) ++end;
    const std::string text = printable(tokenizer.decode(row.input_ids.subspan(begin, end - begin)));
    shown += !is_label(begin) ? text : color ? "\x1b[32m" + text + "\x1b[0m" : "[[" + text + "]]";
  }
  return shown + "\n\n";
}

// Tokenising needs only the tokenizer, so it also serves a model that Rondo cannot train.
DataOptions data_options(const JobOptions& job, const fs::path& folder) {
  const TokenLimits limits = read_token_limits(folder);
  DataOptions options{folder, limits.vocab_size,
                      job.max_length.value_or(default_max_length(limits.max_positions)),
                      job.train_on, job.read};
  if (!job.read.template_time) options.read.template_time = std::time(nullptr);
  return options;
}

// Writes to `out` the files that a run with those tokens would read its data with.
void extend_tokenizer(const fs::path& folder, const NewTokens& tokens, const fs::path& out) {
  ModelFiles files(folder);
  files.extend_vocabulary(tokens, std::max(read_token_limits(folder).vocab_size,
                                           tokens.first_id + std::ssize(tokens.texts)));
  fs::exists(folder / "config.json") ? files.write(out, DType::fp32) : files.write_text_files(out);
  check_ids(tokens, out);
}

void tokenize_text(const TokenizeOptions& options, const fs::path& folder) {
  const std::string text = options.text ? *options.text : read_file(options.text_file);
  const Tokenizer tokenizer = Tokenizer::load(folder / "tokenizer.json");
  try {
    print_result(fmt::format("{{\"input_ids\":[{}]}}\n", fmt::join(tokenizer.encode(text), ",")));
  } catch (const InputError& error) {
    fail("{}: {}", options.text ? "--text" : options.text_file.string(), error.what());
  }
}

}  // namespace

void run_tokenize(const TokenizeOptions& options) {
  RONDO_CHECK(options.text || !options.text_file.empty() || !options.job.data.empty(),
              "give one of --data, --text and --text-file");
  check_job_options(options.job);
  if (options.loss == LossKind::dpo) check_pair_options(options.job);
  Console console;
  ThreadPool threads(options.job.runtime.threads);
  const ThreadPool::Scope scope(threads);
  fs::path folder = resolve_model(options.job.model, HubFiles::text, console.log());
  std::optional<TemporaryFolder> extended;  // gone before rows are printed: `| head` kills there
  if (!options.add_tokens.empty()) {
    extend_tokenizer(folder, read_new_tokens(options.add_tokens, folder, console.log()),
                     extended.emplace().path());
    folder = extended->path();
  }
  if (options.job.data.empty()) return tokenize_text(options, folder);

  DataOptions reading = data_options(options.job, folder);
  reading.has_pairs = options.loss == LossKind::dpo;
  const Dataset data = read_dataset(data_of(options.job), reading, console.log());
  std::optional<Tokenizer> tokenizer;
  if (options.show) tokenizer = Tokenizer::load(folder / "tokenizer.json");
  extended.reset();
  for (std::int64_t i = 0; i < data.size(); ++i) {
    for (const Row& row : halves_of(data[i])) {
      if (row.labels.empty()) continue;
      std::vector labels(row.labels.begin(), row.labels.end());
      if (labels.front() == kSecondSequence) labels.front() = kIgnoredLabel;
      print_result(tokenizer ? show_labels(row, *tokenizer)
                             : fmt::format("{{\"input_ids\":[{}],\"labels\":[{}]}}\n",
                                           fmt::join(row.input_ids, ","), fmt::join(labels, ",")));
    }
  }
}

}  // namespace rondo::cli
