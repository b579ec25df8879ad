#include "rondo/models/text/tokenizer_json.h"

#include <string>
#include <utility>
#include <vector>

#include "rondo/core/check.h"

namespace rondo::tokens {
namespace {

constexpr std::size_t kMaxDepth = 64;
// Tables are indexed by id, so a wild one must not decide their size.
constexpr std::uint64_t kMaxId = 1 << 22;

/// Receives nlohmann's SAX events.
class Reader {
 public:
  Reader(Json& root, BpeTables& tables) : root_(root), tables_(tables) {}

  bool null() { return scalar(nullptr); }
  bool boolean(bool value) { return scalar(value); }
  bool number_integer(std::int64_t value) { return scalar(value); }
  bool number_float(double value, const std::string& /*text*/) { return scalar(value); }
  bool binary(Json::binary_t& /*value*/) { return false; }

  bool number_unsigned(std::uint64_t value) {
    if (place_ != Place::vocabulary || value > kMaxId) return scalar(value);
    tables_.vocabulary.emplace_back(key_, static_cast<std::int32_t>(value));
    return true;
  }

  bool string(const std::string& value) {
    if (place_ == Place::merge_pair) {
      halves_.push_back(value);
    } else if (place_ == Place::merges) {
      if (value.starts_with("#version")) return true;
      const std::size_t space = value.find(' ');
      if (space == value.npos || space != value.rfind(' ')) refuse();
      tables_.merges.emplace_back(value.substr(0, space), value.substr(space + 1));
    } else {
      scalar(value);
    }
    return true;
  }

  bool key(const std::string& name) {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(std::size_t /*size*/) {
    return open(Json::object(), "vocab", Place::vocabulary);
  }

  bool start_array(std::size_t /*size*/) {
    if (place_ != Place::merges) return open(Json::array(), "merges", Place::merges);
    place_ = Place::merge_pair;
    halves_.clear();
    return true;
  }

  bool end_object() {
    place_ = Place::elsewhere;
    open_.pop_back();
    return true;
  }

  bool end_array() {
    if (place_ != Place::merge_pair) return end_object();
    if (halves_.size() != 2) refuse();
    tables_.merges.emplace_back(std::move(halves_[0]), std::move(halves_[1]));
    place_ = Place::merges;
    return true;
  }

  bool parse_error(std::size_t byte, const std::string& /*token*/, const Json::exception&) {
    fail(
        "not valid JSON at byte {}; if the file is cut short or a Git LFS pointer, download it "
        "again",
        byte);
  }

 private:
  enum class Place { elsewhere, vocabulary, merges, merge_pair };

  [[noreturn]] void refuse() const {
    if (place_ == Place::vocabulary) {
      fail("model.vocab: the id of '{}' must be an integer from 0 to {}", key_, kMaxId);
    }
    fail(R"(model.merges[{}] must be "left right" or ["left", "right"])", tables_.merges.size());
  }

  Json& add(Json value) {
    if (place_ != Place::elsewhere) refuse();
    if (open_.empty()) return root_ = std::move(value);
    Json& parent = *open_.back();
    if (parent.is_array()) return parent.emplace_back(std::move(value));
    return parent[key_] = std::move(value);
  }

  bool scalar(Json value) {
    add(std::move(value));
    return true;
  }

  bool open(Json container, std::string_view table_name, Place table) {
    RONDO_CHECK(open_.size() < kMaxDepth, "JSON is nested over {} deep", kMaxDepth);
    open_.push_back(&add(std::move(container)));
    if (in_model_ && open_.size() == 3 && key_ == table_name) place_ = table;
    return true;
  }

  Json& root_;
  BpeTables& tables_;
  std::vector<Json*> open_;
  std::string key_;
  std::vector<std::string> halves_;
  Place place_ = Place::elsewhere;
  bool in_model_ = false;
};

}  // namespace

Json parse_tokenizer_json(std::string_view text, BpeTables& tables) {
  Json root;
  Reader reader(root, tables);
  Json::sax_parse(text, &reader);
  RONDO_CHECK(root.is_object(), "expected a JSON object, found {}", root.type_name());
  return root;
}

}  // namespace rondo::tokens
