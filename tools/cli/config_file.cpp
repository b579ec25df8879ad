#include "rondo/tools/cli/config_file.h"

#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <numeric>
#include <set>

#include "rondo/core/check.h"
#include "rondo/tools/data/text_input.h"

namespace rondo::cli {
namespace {

constexpr std::size_t kMaxConfigBytes = 1 << 20;

// Keys as run.json has them.
constexpr std::pair<std::string_view, std::string_view> kPlurals[] = {
    {"optimizer-options", "optimizer-option"},
    {"columns", "column"},
    {"template-args", "template-arg"}};
// As other trainers have them. These are only suggested.
constexpr std::pair<std::string_view, std::string_view> kOthersNames[] = {
    {"learning-rate", "lr"},
    {"output-dir", "out"},
    {"max-steps", "steps"},
    {"num-train-epochs", "epochs"},
    {"num-epochs", "epochs"},
    {"save-steps", "save-every"},
    {"eval-steps", "eval-every"},
    {"save-total-limit", "keep"},
    {"max-grad-norm", "clip-norm"},
    {"max-seq-length", "max-length"},
    {"base-model", "model"},
    {"model-name-or-path", "model"},
    {"lr-scheduler-type", "schedule"},
    {"dataset", "data"}};

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({replaced, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

// What run.json holds in another form than its flag takes.
YAML::Node as_flags(YAML::Node settings) {
  const YAML::Node& known = settings;
  YAML::Node data(YAML::NodeType::Sequence);
  if (const auto first = known["data"].as<std::string>(""); !first.empty())
    data.push_back(known["data_weight"] ? first + ':' + known["data_weight"].Scalar() : first);
  for (const auto& more : known["more_data"]) data.push_back(more.Scalar());
  settings["data"] = data;
  if (const YAML::Node size = known["image_size"]; size && size.size() == 2) {
    const std::string side = size[0].Scalar();
    const bool is_square = side == size[1].Scalar();
    settings.remove("image_size");
    if (is_square) settings["image_size"] = side;
  }
  if (known["optimizer"].as<std::string>("") == "rprop") settings.remove("weight_decay");
  settings.remove("data_weight");
  settings.remove("more_data");
  return settings;
}

void add_entries(const ConfigEntry& key, const YAML::Node& value,
                 std::vector<ConfigEntry>& entries) {
  const auto add = [&](const std::string& prefix, const YAML::Node& item) {
    RONDO_CHECK(item.IsScalar() && !(prefix + item.Scalar()).empty(),
                "{}: `{}` needs a value as the flag would have it, or a list or a map of them",
                key.origin, key.flag);
    entries.push_back({key.flag, prefix + item.Scalar(), key.origin, !value.IsScalar()});
  };
  if (value.IsScalar()) add("", value);
  for (const auto& item : value) {
    value.IsMap() ? add(item.first.Scalar() + '=', item.second) : add("", item);
  }
}

}  // namespace

std::vector<ConfigEntry> read_config(const std::filesystem::path& file) {
  TextInput input(file, "");
  const std::string text(input.peek(kMaxConfigBytes + 1));
  RONDO_CHECK(text.size() <= kMaxConfigBytes, "{} is over {}, so it is no file of flags",
              input.name(), format_bytes(kMaxConfigBytes));
  std::vector<ConfigEntry> entries;
  try {
    const YAML::Node whole = YAML::Load(text);
    RONDO_CHECK(whole.IsMap() || whole.IsNull(),
                "{}: expected a flag and its value on each line, such as `lr: 1e-5`", input.name());
    const bool is_run = whole.IsMap() && whole["format_version"] && whole["settings"];
    std::set<std::string> seen;
    for (const auto& item : is_run ? as_flags(whole["settings"]) : whole) {
      ConfigEntry key{item.first.Scalar(), "", input.name()};
      if (const int line = item.first.Mark().line; line >= 0)
        key.origin += fmt::format(", line {}", line + 1);
      key.flag.erase(0, key.flag.find_first_not_of('-'));
      std::ranges::replace(key.flag, '_', '-');
      for (const auto& [plural, flag] : kPlurals) {
        if (key.flag == plural) key.flag = flag;
      }
      RONDO_CHECK(seen.insert(key.flag).second, "{}: `{}` is given twice. Keep one.", key.origin,
                  key.flag);
      add_entries(key, item.second, entries);
    }
  } catch (const YAML::Exception& error) {
    fail("{}, line {}: not valid YAML: {}", input.name(), error.mark.line + 1, error.msg);
  }
  for (ConfigEntry& entry : entries) {
    if (entry.flag != "shuffle") continue;
    entry.value = read_truth(entry) ? "false" : "true";
    entry.flag = "no-shuffle";
  }
  return entries;
}

bool read_truth(const ConfigEntry& entry) {
  bool truth = false;
  RONDO_CHECK(YAML::convert<bool>::decode(YAML::Node(entry.value), truth),
              "{}: `{}` is '{}': expected true or false", entry.origin, entry.flag, entry.value);
  return truth;
}

std::string closest_name(const std::string& name, const std::vector<std::string>& known) {
  for (const auto& [theirs, ours] : kOthersNames) {
    if (name == theirs && std::ranges::count(known, ours) > 0) return std::string(ours);
  }
  const auto distance = [&](const std::string& other) { return edit_distance(name, other); };
  const auto closest = std::ranges::min_element(known, {}, distance);
  const std::size_t most = std::max<std::size_t>(2, name.size() / 3);
  return closest != known.end() && distance(*closest) <= most ? *closest : "";
}

}  // namespace rondo::cli
