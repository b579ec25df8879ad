#include "rondo/tools/train/model_destination.h"

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/numeric.h"

namespace rondo {

namespace fs = std::filesystem;

ModelDestination::ModelDestination(fs::path out, bool overwrite, std::optional<DType> save_dtype)
    : out_(std::move(out)) {
  RONDO_CHECK(is_compute_dtype(save_dtype.value_or(DType::fp32)),
              "--save-dtype must be bf16, fp16 or fp32");
  RONDO_CHECK(!out_.empty(), "--out is missing");
  const std::string name = out_;
  std::error_code error;
  if (!fs::exists(out_, error)) return;
  RONDO_CHECK(fs::is_directory(out_, error), "{} is a file. Give --out a folder.", name);
  RONDO_CHECK(!fs::exists(out_ / "checkpoint.json", error),
              "{} is a checkpoint, so it will not be overwritten. Choose another --out.", name);
  RONDO_CHECK(overwrite || fs::is_empty(out_, error),
              "{} already exists and is not empty. Choose another --out, or add --overwrite to "
              "replace the model in it.",
              name);
}

void ModelDestination::write(const std::function<void(const fs::path&)>& write_into) const {
  if (std::error_code error; fs::exists(out_, error)) return write_into(out_);
  publish_folder(out_.has_filename() ? out_ : out_.parent_path(), write_into);
}

}  // namespace rondo
