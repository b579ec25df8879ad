#include "rondo/tools/parquet/plugin.h"

#include <arrow/array.h>
#include <arrow/extension_type.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <parquet/arrow/reader.h>

#include <numeric>
#include <stdexcept>

#include "rondo/tools/data/json_text.h"

namespace rondo {
namespace {

constexpr std::int64_t kBatchRows = 512;
constexpr std::int64_t kBufferBytes = 1 << 20;

void check(const arrow::Status& status) {
  if (!status.ok()) throw std::runtime_error(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  check(result.status());
  return std::move(result).ValueUnsafe();
}

template <class Type>
const Type& as(const arrow::Array& array) {
  return static_cast<const Type&>(array);
}

void write_value(const arrow::Array& array, std::int64_t index, std::string& out);

void write_key(std::string_view key, std::string& out) {
  if (out.back() != '{') out += ',';
  append_json_string(out, key);
  out += ':';
}

template <class List>
void write_list(const List& list, std::int64_t index, std::string& out) {
  out += '[';
  for (std::int64_t i = 0; i < list.value_length(index); ++i) {
    if (i > 0) out += ',';
    write_value(*list.values(), list.value_offset(index) + i, out);
  }
  out += ']';
}

// A column's objects all have every key that any has, with null for those that they lacked.
void write_struct(const arrow::StructArray& array, std::int64_t index, std::string& out) {
  out += '{';
  for (int i = 0; i < array.num_fields(); ++i) {
    if (array.field(i)->IsNull(index)) continue;
    write_key(array.type()->field(i)->name(), out);
    write_value(*array.field(i), index, out);
  }
  out += '}';
}

void write_map(const arrow::MapArray& map, std::int64_t index, std::string& out) {
  out += '{';
  for (std::int64_t i = map.value_offset(index); i < map.value_offset(index + 1); ++i) {
    write_key(checked(map.keys()->GetScalar(i))->ToString(), out);
    write_value(*map.items(), i, out);
  }
  out += '}';
}

void write_scalar(const arrow::Array& array, std::int64_t index, std::string& out) {
  const std::string text = checked(array.GetScalar(index))->ToString();
  if (arrow::is_floating(array.type_id())) {
    const bool is_whole = text.find_first_of(".e") == std::string::npos;
    out += text.find('n') != std::string::npos ? "null" : is_whole ? text + ".0" : text;
  } else if (arrow::is_integer(array.type_id()) || array.type_id() == arrow::Type::BOOL) {
    out += text;
  } else {
    append_json_string(out, text);
  }
}

void write_value(const arrow::Array& array, std::int64_t index, std::string& out) {
  if (array.IsNull(index)) {
    out += "null";
    return;
  }
  switch (array.type_id()) {
    case arrow::Type::STRING:
    case arrow::Type::BINARY:
      return append_json_string(out, as<arrow::BinaryArray>(array).GetView(index));
    case arrow::Type::LARGE_STRING:
    case arrow::Type::LARGE_BINARY:
      return append_json_string(out, as<arrow::LargeBinaryArray>(array).GetView(index));
    case arrow::Type::INT32:  // token ids are many, and a scalar for each is slow
      out += std::to_string(as<arrow::Int32Array>(array).Value(index));
      return;
    case arrow::Type::INT64:
      out += std::to_string(as<arrow::Int64Array>(array).Value(index));
      return;
    case arrow::Type::INT8:
      out += std::to_string(as<arrow::Int8Array>(array).Value(index));
      return;
    case arrow::Type::LIST:
      return write_list(as<arrow::ListArray>(array), index, out);
    case arrow::Type::LARGE_LIST:
      return write_list(as<arrow::LargeListArray>(array), index, out);
    case arrow::Type::FIXED_SIZE_LIST:
      return write_list(as<arrow::FixedSizeListArray>(array), index, out);
    case arrow::Type::STRUCT:
      return write_struct(as<arrow::StructArray>(array), index, out);
    case arrow::Type::MAP:
      return write_map(as<arrow::MapArray>(array), index, out);
    case arrow::Type::DICTIONARY: {
      const auto& coded = as<arrow::DictionaryArray>(array);
      return write_value(*coded.dictionary(), coded.GetValueIndex(index), out);
    }
    case arrow::Type::EXTENSION:
      return write_value(*as<arrow::ExtensionArray>(array).storage(), index, out);
    default:
      return write_scalar(array, index, out);
  }
}

class BatchedFile final : public ColumnarFile {
 public:
  BatchedFile(const std::string& path, const IsWanted& is_wanted) {
    const auto file = checked(arrow::io::ReadableFile::Open(path, pool_));
    std::string magic(4, '\0');
    checked(file->Read(4, magic.data()));
    check(file->Seek(0));
    const auto schema = magic == "PAR1" ? open_parquet(file, is_wanted) : open_arrow(file, magic);
    for (const auto& field : schema->fields())
      (is_wanted(field->name()) ? wanted_ : others_).push_back(field->name());
  }

  std::string next() override {
    while (row_ == rows_) {
      const std::shared_ptr<arrow::RecordBatch> batch = next_batch_();
      if (!batch) return {};
      columns_.clear();
      for (const std::string& name : wanted_) {
        const auto& column = columns_.emplace_back(batch->GetColumnByName(name));
        if (!column) throw std::runtime_error("two columns are named " + name);
      }
      check(batch->ValidateFull());  // its offsets come from the file
      rows_ = batch->num_rows();
      row_ = 0;
    }
    std::string json = "{";
    for (std::size_t i = 0; i < wanted_.size(); ++i) {
      write_key(wanted_[i], json);
      write_value(*columns_[i], row_, json);
    }
    for (const std::string& name : others_) {
      write_key(name, json);
      json += "true";
    }
    ++row_;
    return json + '}';
  }

 private:
  using Input = std::shared_ptr<arrow::io::RandomAccessFile>;

  std::shared_ptr<arrow::Schema> open_parquet(const Input& file, const IsWanted& is_wanted) {
    // On this thread, and a page at a time, since one row group can be larger than RAM.
    parquet::ReaderProperties pages(pool_);
    pages.enable_buffered_stream();
    pages.set_buffer_size(kBufferBytes);
    pages.set_page_checksum_verification(true);
    parquet::ArrowReaderProperties batches(/*use_threads=*/false);
    batches.set_pre_buffer(false);
    batches.set_batch_size(kBatchRows);
    parquet::arrow::FileReaderBuilder builder;
    check(builder.Open(file, pages));
    parquet_ = checked(builder.memory_pool(pool_)->properties(batches)->Build());

    const parquet::SchemaDescriptor& leaves = *parquet_->parquet_reader()->metadata()->schema();
    std::vector<int> wanted;
    for (int i = 0; i < leaves.num_columns(); ++i) {
      if (is_wanted(leaves.GetColumnRoot(i)->name())) wanted.push_back(i);
    }
    std::vector<int> groups(parquet_->num_row_groups());
    std::iota(groups.begin(), groups.end(), 0);
    read_from(checked(parquet_->GetRecordBatchReader(groups, wanted)));
    std::shared_ptr<arrow::Schema> schema;
    check(parquet_->GetSchema(&schema));
    return schema;
  }

  std::shared_ptr<arrow::Schema> open_arrow(const Input& file, const std::string& magic) {
    arrow::ipc::IpcReadOptions options;
    options.memory_pool = pool_;
    options.use_threads = false;
    if (magic != "ARRO") {
      const auto stream = checked(arrow::ipc::RecordBatchStreamReader::Open(file, options));
      read_from(stream);
      return stream->schema();
    }
    const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file, options));
    next_batch_ = [reader, index = 0]() mutable {
      return index < reader->num_record_batches() ? checked(reader->ReadRecordBatch(index++))
                                                  : nullptr;
    };
    return reader->schema();
  }

  void read_from(const std::shared_ptr<arrow::RecordBatchReader>& reader) {
    next_batch_ = [reader] { return checked(reader->Next()); };
  }

  // Arrow's default allocator would keep what is freed.
  arrow::MemoryPool* pool_ = arrow::system_memory_pool();
  std::unique_ptr<parquet::arrow::FileReader> parquet_;
  std::function<std::shared_ptr<arrow::RecordBatch>()> next_batch_;
  std::vector<std::string> wanted_;
  std::vector<std::string> others_;
  std::vector<std::shared_ptr<arrow::Array>> columns_;
  std::int64_t rows_ = 0;
  std::int64_t row_ = 0;
};

}  // namespace
}  // namespace rondo

extern "C" __attribute__((visibility("default"))) rondo::ColumnarFile* rondo_open_columnar_1(
    const std::string& path, const rondo::IsWanted& is_wanted) {
  return new rondo::BatchedFile(path, is_wanted);
}
