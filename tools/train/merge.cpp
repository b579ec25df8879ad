#include "rondo/models/merge.h"

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/numeric.h"
#include "rondo/core/parallel.h"
#include "rondo/tools/train/job.h"
#include "rondo/tools/train/model_destination.h"

namespace rondo {

void merge_adapter(const MergeOptions& options, const Log& log) {
  RONDO_CHECK(!options.model.empty(), "--model is missing");
  RONDO_CHECK(!options.adapter.empty(), "--adapter is missing");
  const ModelDestination destination(options.out, options.overwrite, options.save_dtype);
  const Recipe recipe{.model = options.model, .adapter = options.adapter, .is_frozen = true};
  check_recipe(recipe);
  ThreadPool threads(options.threads);
  const ThreadPool::Scope scope(threads);
  Stop stop({});
  LanguageModel model(fetch_text_files(options.model, stop, log), DType::fp32, recipe, log);
  for (const std::filesystem::path& source : {model.folder(), options.adapter}) {
    std::error_code absent;
    RONDO_CHECK(!std::filesystem::equivalent(source, options.out, absent) &&
                    !std::filesystem::equivalent(
                        source, partial_of((options.out / "").parent_path()), absent),
                "{} is being merged, so it will not be overwritten. Choose another --out.",
                source.string());
  }
  const StoredWeights base =
      model.match_weights(fetch_weights(options.model, model.folder(), stop, log), log);
  destination.write([&](const std::filesystem::path& folder) {
    write_merged(model, base, options.save_dtype, folder);
  });
}

}  // namespace rondo
