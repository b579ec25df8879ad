#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rondo/core/log.h"
#include "rondo/core/master_weights.h"
#include "rondo/core/parameter.h"
#include "rondo/core/safetensors.h"
#include "rondo/models/decoder_config.h"

namespace rondo {

/// A model folder's weights, matched with a model's parameters. Matching reads only headers.
class StoredWeights {
 public:
  /// Throws, naming the tensor, if one is missing, unused, or of the wrong shape. Of a tied matrix,
  /// a folder may hold either name, or equal copies. Qwen's experts may be stored one by one, or
  /// stacked.
  StoredWeights(const std::filesystem::path& folder, std::vector<NamedParameter> parameters,
                const DecoderConfig& config);

  const SafetensorsReader& reader() const { return *reader_; }
  /// Where that parameter lies, unless it is in MXFP4.
  const StoredTensor& tensor_of(const std::string& name) const;
  /// See composite.h.
  std::vector<TensorSource> carried() const;
  /// Whether the folder has a model.safetensors that its index does not name.
  bool has_stray_file() const { return has_stray_file_; }

  /// Streams them into the parameters on several threads, a tensor at a time. Returns each one's
  /// stored dtype.
  std::vector<DType> load(const Log& log) const;

 private:
  class Matcher;
  struct Source {
    /// Perhaps part of one in the file.
    StoredTensor tensor;
    /// With these, `tensor` holds MXFP4's codes.
    std::optional<StoredTensor> scales = {};
  };

  void start_new_rows(const StoredTensor& table, const Parameter& parameter) const;
  void load_mxfp4(const Source& source, const Parameter& parameter) const;

  std::shared_ptr<const SafetensorsReader> reader_;
  std::vector<NamedParameter> parameters_;
  std::vector<Source> sources_;  // for each parameter
  std::vector<std::pair<StoredTensor, StoredTensor>> copies_;
  bool has_stray_file_;
  /// Of the embedding and the head.
  Range new_rows_;
  std::unordered_map<std::string, std::size_t> by_name_;
};

/// What follows a stack's name in those of its two parts in MXFP4.
constexpr std::string_view kMxfp4Codes = "_blocks";
constexpr std::string_view kMxfp4Scales = "_scales";

/// One expert's matrix of such a stack, as [in, out].
std::vector<float> read_mxfp4_expert(const SafetensorsReader& reader, const StoredTensor& codes,
                                     const StoredTensor& scales, std::int64_t expert);

/// Where one of Qwen's matrices, "MODULE.experts.N.up_proj.weight" say, lies once they are stacked.
struct StackedPlace {
  std::string module;
  bool is_down;
  /// Counting matrices of its own size.
  std::int64_t index;
};
std::optional<StackedPlace> stacked_place_of(const std::string& name);

/// In dtype, shape and bits.
bool are_equal(const SafetensorsReader& reader, const StoredTensor& a, const StoredTensor& b);
/// Of a compute dtype, and as many elements.
void load_tensor(const SafetensorsReader& reader, const StoredTensor& tensor,
                 const Parameter& parameter);

constexpr std::uint64_t kShardBytes = 5'000'000'000;

/// The parameters' master weights, each in its own dtype.
std::vector<TensorSource> sources_of(const std::vector<NamedParameter>& parameters,
                                     const std::vector<DType>& dtypes,
                                     const WeightReader& read = read_weights);

}  // namespace rondo
