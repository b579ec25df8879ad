#include "rondo/core/safetensors.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <csignal>
#include <cstring>
#include <numeric>

#include "rondo/core/check.h"
#include "rondo/core/parallel.h"
#include "rondo/core/safetensors_format.h"
#include "rondo/core/tensor_parts.h"
#include "rondo/tests/support/paths.h"

namespace rondo::test {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kLfsPointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\n";

std::string file_with(const std::string& header, const std::string& data = {}) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

std::string one_entry(const std::string& fields) {
  return file_with(R"({"w":{)" + fields + "}}", "12345678");
}

/// int32 elements that count up from `start`.
TensorSource counting(std::string name, Shape shape, std::int32_t start = 0) {
  return {std::move(name), DType::int32, std::move(shape),
          [start](std::int64_t first, std::int64_t count, void* out) {
            EXPECT_LE(count * 4, 8 << 20) << "the writer should stream";
            std::iota(static_cast<std::int32_t*>(out), static_cast<std::int32_t*>(out) + count,
                      start + first);
          }};
}

TensorSource source_of(const SafetensorsReader& reader, const StoredTensor& tensor) {
  return {tensor.name, tensor.dtype, tensor.shape,
          [&](std::int64_t first, std::int64_t count, void* out) {
            reader.read(tensor, first, count, out);
          }};
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

class Safetensors : public testing::Test {
 protected:
  void write_three(std::uint64_t shard_bytes, std::int32_t start = 0) {
    write_safetensors_folder(dir_.path(),
                             std::vector{counting("a", {2}, start), counting("b", {2}, start + 2),
                                         counting("c", {300}, start + 4)},
                             shard_bytes);
  }
  std::int32_t first_of(const char* name) {
    const auto reader = SafetensorsReader::open_folder(dir_.path());
    return reader.read(*reader.find(name)).elements<std::int32_t>()[0];
  }
  std::string folder_error() {
    return error_of([&] { SafetensorsReader::open_folder(dir_.path()); });
  }

  TempDir dir_;
  fs::path file_ = dir_ / "model.safetensors";
};

TEST_F(Safetensors, WritesTheBytesThatPythonWrites) {
  const auto letters = [](std::int64_t, std::int64_t, void* out) { std::memcpy(out, "xyz", 3); };
  write_safetensors(file_, std::vector{TensorSource{"q\"\\\n\xC3\xA9", DType::uint8, {3}, letters},
                                       counting("n", {}, 0x64636261)});
  // From safetensors.torch.save, with metadata={"format": "pt"}.
  EXPECT_EQ(read_file(file_),
            file_with(R"({"__metadata__":{"format":"pt"},)"
                      R"("n":{"dtype":"I32","shape":[],"data_offsets":[0,4]},)"
                      R"("q\"\\\né":{"dtype":"U8","shape":[3],"data_offsets":[4,7]}})",
                      "abcdxyz"));
}

TEST_F(Safetensors, CopiesShardsThatPythonWrote) {
  const auto reader = SafetensorsReader::open_folder(fixtures_dir() / "models/llama_bias");
  std::vector<TensorSource> sources;
  for (const StoredTensor& tensor : reader.tensors()) sources.push_back(source_of(reader, tensor));
  write_safetensors(file_, sources);
  const auto copy = SafetensorsReader::open_file(file_);
  std::size_t total_bytes = 0;
  for (const StoredTensor& tensor : reader.tensors()) {
    const Tensor values = copy.read(*copy.find(tensor.name));
    const std::string stored = read_file(reader.file_of(tensor));
    EXPECT_EQ(values.shape(), tensor.shape);
    EXPECT_EQ(std::memcmp(address_of(values), &stored[tensor.offset], values.bytes()), 0);
    total_bytes += values.bytes();
  }
  EXPECT_THAT(read_file(fixtures_dir() / "models/llama_bias" / kIndex),
              HasSubstr("\"total_size\": " + std::to_string(total_bytes) + "\n"));
}

TEST_F(Safetensors, KeepsEveryDTypeAndEmptyTensorsAndAlignsThem) {
  std::vector<TensorSource> sources = {counting("empty", {0, 3}), counting("also empty", {0})};
  for (const auto& known : safetensors::kDTypeNames) {
    sources.push_back({std::string(to_string(known.dtype)),
                       known.dtype,
                       {3},
                       [&](std::int64_t, std::int64_t count, void* out) {
                         std::memset(out, 1, count * size_of(known.dtype));
                       }});
  }
  write_safetensors(file_, sources);
  const auto reader = SafetensorsReader::open_file(file_);
  ASSERT_EQ(reader.tensors().size(), sources.size());
  for (const TensorSource& source : sources) {
    const StoredTensor& stored = *reader.find(source.name);
    EXPECT_EQ(reader.read(stored).dtype(), source.dtype);
    EXPECT_EQ(stored.shape, source.shape);
    EXPECT_EQ(stored.offset % size_of(stored.dtype), 0);
  }
  EXPECT_EQ(reader.find("__metadata__"), nullptr);
}

TEST_F(Safetensors, StreamsALargeTensorAndReadsPartsOfItOnManyThreads) {
  constexpr std::int64_t kCount = 2'500'001;
  write_safetensors(file_, std::vector{counting("small", {3}), counting("large", {kCount})});
  const auto reader = SafetensorsReader::open_file(file_);
  const StoredTensor& large = *reader.find("large");
  std::vector<std::int32_t> values(kCount), expected(kCount);
  parallel_for(kCount, 99'991, [&](std::int64_t begin, std::int64_t end) {
    reader.read(large, begin, end - begin, &values[begin]);
  });
  std::iota(expected.begin(), expected.end(), 0);
  EXPECT_TRUE(values == expected);
  EXPECT_THROW(reader.read(*reader.find("small"), 2, 2, values.data()), InputError);

  fs::resize_file(file_, 4096);
  EXPECT_THAT(error_of([&] { reader.read(large); }), HasSubstr("ends early"));
}

TEST_F(Safetensors, NamesWhatIsWrongWithAFile) {
  const std::string good = one_entry(R"("dtype":"F32","shape":[2],"data_offsets":[0,8])");
  const std::string first = R"({"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]},)";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {kLfsPointer, "git lfs pull"},
      {"abc", "truncated"},
      {good.substr(0, 20), "truncated"},
      {good.substr(0, good.size() - 1), "truncated"},
      {good + "!!", "2 bytes follow"},
      {std::string(8, '\xFF') + good.substr(8), "18446744073709551615"},
      {"<!DOCTYPE html><html>", "is not safetensors"},
      {"GGUF and so on", "GGUF"},
      {"PK\x03\x04 and so on", "torch.save"},
      {file_with("{\"w\":"), "not a JSON object"},
      {file_with(std::string(100000, '[') + std::string(100000, ']')), "not a JSON object"},
      {file_with(R"({"w":7})"), "'w' lacks"},
      {one_entry(R"("dtype":"F8_E4M3","shape":[8],"data_offsets":[0,8])"), "F8_E4M3"},
      {one_entry(R"("dtype":"F32","shape":[-2],"data_offsets":[0,8])"), "'w' lacks"},
      {one_entry(R"("dtype":"F32","shape":[2],"data_offsets":[8])"), "'w' lacks"},
      {one_entry(R"("dtype":"F32","shape":[3],"data_offsets":[0,8])"), "takes 12 bytes"},
      {one_entry(R"("dtype":"F32","shape":[2],"data_offsets":[8,0])"), "takes 8 bytes"},
      {one_entry(R"("dtype":"F32","shape":[4611686018427387906],"data_offsets":[0,8])"),
       "not a possible shape"},
      {one_entry(R"("dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776])"),
       "truncated"},
      {file_with(first + R"("b":{"dtype":"U8","shape":[4],"data_offsets":[3,7]}})", "1234567"),
       "'a' and 'b' overlap"},
      {file_with(first + R"("b":{"dtype":"U8","shape":[2],"data_offsets":[5,7]}})", "1234567"),
       "gap before tensor 'b'"}};
  write_file(file_, good);
  EXPECT_EQ(SafetensorsReader::open_file(file_).tensors().size(), 1);
  for (const auto& [contents, cause] : cases) {
    write_file(file_, contents);
    EXPECT_THAT(folder_error(), AllOf(HasSubstr(file_.string()), HasSubstr(cause)));
  }
}

TEST_F(Safetensors, ReadsOnlyIndexedShards) {
  write_three(16);
  EXPECT_THAT(read_file(dir_ / kIndex), HasSubstr("\"total_size\": 1216"));
  write_file(dir_ / "consolidated.safetensors", "stray");
  const auto reader = SafetensorsReader::open_folder(dir_.path());
  EXPECT_EQ(reader.tensors().size(), 3);
  EXPECT_EQ(reader.file_of(*reader.find("b")), dir_ / "model-00001-of-00002.safetensors");
  EXPECT_EQ(first_of("c"), 4);

  write_safetensors(file_, std::vector{counting("c", {1}, 99)});
  EXPECT_EQ(first_of("c"), 4);
}

TEST_F(Safetensors, FollowsLinksAsInTheHubCache) {
  const TempDir blobs;
  write_three(16);
  for (const std::string& name : names_in(dir_.path())) {
    fs::rename(dir_ / name, blobs / name);
    fs::create_symlink(blobs / name, dir_ / name);
  }
  EXPECT_EQ(first_of("c"), 4);
  write_three(16, 100);
  const auto original = SafetensorsReader::open_folder(blobs.path());
  EXPECT_EQ(original.read(*original.find("c")).elements<std::int32_t>()[0], 4);
}

TEST_F(Safetensors, NamesWhatIsWrongWithShardsOrTheirIndex) {
  write_three(16);
  const fs::path last = dir_ / "model-00002-of-00002.safetensors";
  write_safetensors(last, std::vector{counting("other", {1})});
  EXPECT_THAT(folder_error(), HasSubstr(last.string() + ": tensor 'c' is not in this shard"));
  write_safetensors(last, std::vector{counting("c", {1}), counting("a", {1})});
  EXPECT_THAT(folder_error(), HasSubstr("'a' is in"));
  fs::resize_file(last, fs::file_size(last) - 1);
  EXPECT_THAT(folder_error(), HasSubstr(last.string() + ": the file is truncated"));
  fs::remove(last);
  EXPECT_THAT(folder_error(), HasSubstr(last.string() + ": this shard is missing"));

  const std::vector<std::pair<std::string, std::string>> cases = {
      {kLfsPointer, "git lfs pull"},
      {"{", "not a JSON object"},
      {R"({"weight_map":{}})", "weight_map"},
      {R"({"weight_map":{"a":1}})", "'a' has no file name"},
      {R"({"weight_map":{"a":"x/../../y.safetensors"}})", "not inside"},
      {R"({"weight_map":{"a":")" + last.string() + "\"}}", "not inside"}};
  for (const auto& [index, cause] : cases) {
    write_file(dir_ / kIndex, index);
    EXPECT_THAT(folder_error(), AllOf(HasSubstr(kIndex), HasSubstr(cause)));
  }
}

TEST_F(Safetensors, SaysWhatAFolderWithoutWeightsHasInstead) {
  EXPECT_THAT(error_of([&] { SafetensorsReader::open_folder(dir_ / "absent"); }),
              HasSubstr("absent: cannot open"));
  write_file(dir_ / "training_args.bin", "");
  EXPECT_THAT(folder_error(), HasSubstr("Give the folder that holds"));
  write_file(dir_ / "q4.gguf", "");
  EXPECT_THAT(folder_error(), HasSubstr("only q4.gguf"));
  write_file(dir_ / "pytorch_model.bin", "");
  EXPECT_THAT(folder_error(), AllOf(HasSubstr("pytorch_model.bin"), HasSubstr("save_pretrained")));
  write_file(dir_ / "model-00001-of-00002.safetensors", "");
  EXPECT_THAT(folder_error(), HasSubstr("Add the index"));
}

TEST_F(Safetensors, LeavesNothingOfAnOlderExportButOtherFiles) {
  write_file(dir_ / "model-mine.safetensors", "");
  write_file(dir_ / "model-00009-of-00009.safetensors.partial", "");
  write_three(1);
  EXPECT_EQ(names_in(dir_.path()).size(), 5);
  write_three(1216, 10);
  EXPECT_THAT(names_in(dir_.path()), ElementsAre("model-mine.safetensors", "model.safetensors"));
  write_three(1215, 20);
  EXPECT_THAT(names_in(dir_.path()),
              ElementsAre("model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors",
                          "model-mine.safetensors", kIndex));
  EXPECT_EQ(first_of("a"), 20);
}

TEST_F(Safetensors, KeepsTheOlderExportWhenASaveHitsAFileSizeLimit) {
  write_three(16);
  const std::vector<std::string> before = names_in(dir_.path());
  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight{1024, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &tight);
  const std::string error = error_of<Error>([&] { write_three(16, 50); });
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_THAT(error, AllOf(HasSubstr("model-00002-of-00002.safetensors"), HasSubstr("too large")));
  EXPECT_EQ(names_in(dir_.path()), before);
  EXPECT_EQ(first_of("a"), 0);
}

TEST_F(Safetensors, SaysBeforehandThatTheDiskIsTooSmall) {
  const fs::path folder = dir_ / "not/yet";
  std::vector<TensorSource> sources = {{"small", DType::fp32, {1000}}};
  EXPECT_NO_THROW(check_room_for(folder, sources));
  sources.push_back({"a", DType::fp32, {1 << 24, 1 << 24}});
  sources.push_back({"b", DType::bf16, {1 << 24, 1 << 24}});
  EXPECT_THAT(error_of([&] { check_room_for(folder, sources); }),
              AllOf(HasSubstr(dir_.path().string() + " has "),
                    HasSubstr(format_bytes(std::uint64_t{6} << 48))));
  EXPECT_TRUE(fs::is_empty(dir_.path()));
}

TEST_F(Safetensors, RefusesToWriteANameTwice) {
  for (const char* name : {"a", "__metadata__"}) {
    const std::vector sources = {counting("a", {1}), counting(name, {1})};
    EXPECT_THAT(error_of([&] { write_safetensors_folder(dir_.path(), sources, 4); }),
                HasSubstr("is taken"));
  }
  EXPECT_TRUE(fs::is_empty(dir_.path()));
}

}  // namespace
}  // namespace rondo::test
