#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/file.h"
#include "rondo/core/parallel.h"
#include "rondo/core/say.h"
#include "rondo/models/gguf/gguf.h"
#include "rondo/tools/train/job.h"

namespace rondo {

namespace fs = std::filesystem;

fs::path export_gguf(const GgufOptions& options, const Log& log) {
  RONDO_CHECK(!options.model.empty(), "--model is missing");
  const fs::path& file = options.file;
  std::error_code error;
  RONDO_CHECK(file.extension() == ".gguf" && !fs::is_directory(file, error),
              "--gguf is '{}': expected a file whose name ends in .gguf", file.string());
  RONDO_CHECK(options.overwrite || !fs::exists(file, error),
              "{} already exists. Choose another --gguf, or add --overwrite.", file.string());
  ThreadPool threads(options.threads);
  const ThreadPool::Scope scope(threads);
  Stop stop({});
  LanguageModel model(fetch_text_files(options.model, stop, log), DType::fp32, {.is_frozen = true},
                      log);

  const gguf::Type type = options.type == GgufType::q8_0 ? gguf::Type::q8_0 : gguf::Type::bf16;
  gguf::Metadata metadata;
  gguf::describe_model(model, type, metadata, log);
  metadata.add_text("general.name", file.stem().string());
  gguf::describe_vocabulary(model, metadata, log);
  const std::string text = gguf::modelfile_of(model, file.filename(), log);
  const StoredWeights weights =
      model.match_weights(fetch_weights(options.model, model.folder(), stop, log), log);
  const std::vector<gguf::Rows> tensors = gguf::list_tensors(model, weights, type);
  say(log.info, "writing {}", count_of(std::ssize(tensors), "tensor"));
  fs::create_directories(fs::absolute(file).parent_path(), error);
  gguf::write(file, metadata, tensors);

  // One that is there may be another model's, or have been edited.
  fs::path modelfile = file.parent_path() / "Modelfile";
  if (fs::exists(modelfile, error) && read_file(modelfile) != text)
    modelfile = fs::path(file).replace_extension(".Modelfile");
  replace_file(modelfile, text);
  return modelfile;
}

}  // namespace rondo
