#include "rondo/tools/cli/parse.h"

#include <algorithm>
#include <map>
#include <set>

#include "rondo/core/check.h"
#include "rondo/tools/cli/config_file.h"

namespace rondo::cli {
namespace {

using Words = std::vector<std::string>;

// Either of a pair on the command line takes the place of both in the file.
constexpr std::pair<const char*, const char*> kAlternatives[] = {
    {"steps", "epochs"},
    {"micro-batches", "micro-batch-tokens"},
    {"eval-data", "eval-fraction"},
    {"devices", "hardware"}};

Words flags_of(const CLI::App& command) {
  Words names;
  for (const CLI::Option* option : command.get_options())
    names.insert(names.end(), option->get_lnames().begin(), option->get_lnames().end());
  return names;
}

// Empty for a word that is no flag.
std::string flag_in(const std::string& word) {
  return word.starts_with("--") ? word.substr(2, word.find('=') - 2) : "";
}

std::string suggestion(std::string name, const Words& known, const char* before,
                       const char* after) {
  std::ranges::replace(name, '_', '-');
  const std::string closest = closest_name(name.substr(0, 100), known);
  return closest.empty() ? "See --help."
                         : fmt::format("Did you mean {}{}{}?", before, closest, after);
}

class Config {
 public:
  Config(const CLI::App& command, const CLI::App& train, const Words& words) : command_(command) {
    std::optional<std::string> file;
    for (std::size_t i = 0; i < words.size(); ++i) {
      given_.insert(flag_in(words[i]));
      if (words[i] == "--config" && i + 1 < words.size()) file = words[i + 1];
      if (words[i].starts_with("--config=")) file = words[i].substr(words[i].find('=') + 1);
    }
    if (!file || !has_flag("config") || given_.contains("help")) return;
    for (const auto& [first, second] : kAlternatives) {
      if (given_.contains(first) || given_.contains(second)) given_.insert({first, second});
    }
    // So that one file serves `train`, `eval`, `plan` and `tokenize`.
    Words known = flags_of(command);
    std::ranges::copy(flags_of(train), std::back_inserter(known));
    std::erase_if(known,
                  [](const std::string& name) { return name == "config" || name == "help"; });
    for (const ConfigEntry& entry : read_config(*file)) {
      RONDO_CHECK(std::ranges::count(known, entry.flag) > 0, "{}: there is no flag `{}`. {}",
                  entry.origin, entry.flag, suggestion(entry.flag, known, "`", "`"));
      if (has_flag(entry.flag)) add(entry);
    }
  }

  const Words& words() const { return words_; }

  /// With the place in the file, if it is about a flag from there.
  std::string located(const std::string& message) const {
    const auto found = origins_.find(flag_in(message.substr(0, message.find_first_of(" :"))));
    return found == origins_.end() ? message : found->second + ": " + message;
  }

 private:
  bool has_flag(const std::string& name) const {
    return command_.get_option_no_throw("--" + name) != nullptr;
  }

  void add(ConfigEntry entry) {
    const CLI::Option& option = *command_.get_option("--" + entry.flag);
    // Of these, a later item replaces only the one of its own name.
    bool is_map = option.get_type_name().find('=') != std::string::npos;
    const bool is_list = option.get_type_name() == "LIST" && entry.flag != "devices";
    RONDO_CHECK(!entry.is_item || is_map || is_list || entry.flag == "data",
                "{}: `{}` takes one value, not a list or a map", entry.origin, entry.flag);
    if (is_list && entry.is_item && !words_.empty() &&
        words_.back().starts_with("--" + entry.flag + '=')) {
      words_.back() += ',' + entry.value;
      return;
    }
    const std::size_t equals = entry.value.find('=');
    if (entry.flag == "optimizer-option" && equals != std::string::npos &&
        has_flag(entry.value.substr(0, equals))) {
      entry = {entry.value.substr(0, equals), entry.value.substr(equals + 1), entry.origin};
      is_map = false;
    }
    if (given_.contains(entry.flag) && !is_map) return;
    if (!given_.contains(entry.flag)) origins_[entry.flag] = entry.origin;
    if (option.get_expected_min() > 0) {
      words_.push_back(fmt::format("--{}={}", entry.flag, entry.value));
    } else if (read_truth(entry)) {
      words_.push_back("--" + entry.flag);
    }
  }

  const CLI::App& command_;
  std::set<std::string> given_;
  Words words_;
  std::map<std::string, std::string> origins_;
};

}  // namespace

std::optional<int> parse(CLI::App& app, int argc, char** argv) {
  Words words(argv + 1, argv + argc);
  const auto named = app.get_subcommands(
      [&](const CLI::App* command) { return !words.empty() && command->get_name() == words[0]; });
  const CLI::App& command = named.empty() ? app : *named[0];
  const Config config(command, *app.get_subcommand("train"), words);
  if (!words.empty()) words.insert(words.begin() + 1, config.words().begin(), config.words().end());
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::ExtrasError&) {  // its own message lists them backwards
    const std::string word = app.remaining(true).at(0);
    fail("'{}' is not expected here. {}", word,
         flag_in(word).empty() ? "See --help."
                               : suggestion(flag_in(word), flags_of(command), "--", ""));
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    fail("{}. See --help.", error.what());
  } catch (const InputError& error) {
    throw InputError(config.located(error.what()));
  }
  return std::nullopt;
}

}  // namespace rondo::cli
