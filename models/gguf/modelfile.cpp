#include <fmt/format.h>

#include "rondo/core/check.h"
#include "rondo/models/gguf/gguf.h"
#include "rondo/models/text/chat_template.h"

namespace rondo::gguf {
namespace {

// As text in a Go template between triple quotes.
std::string escaped(std::string_view text) {
  std::string safe;
  for (const char letter : text)
    safe += letter == '"'   ? R"({{ "\x22" }})"
            : letter == '{' ? R"({{ "{" }})"
                            : std::string(1, letter);
  return safe;
}

// Ollama's templates are Go's. This one has what the model's own puts around each message.
class TemplateStudy {
 public:
  TemplateStudy(const TokenizerConfig& config, const Tokenizer& tokenizer)
      : tokenizer_(tokenizer), chat_(config, tokenizer, {.now = std::time(nullptr)}) {}

  std::string in_go() const {
    const std::vector<std::string> plain = texts_around({"user", "assistant", "user"});
    std::string start = plain[0];
    try {
      const std::vector<std::string> told = texts_around({"system", "user"});
      start = "{{ if .System }}" + told[0] + "{{ .System }}" + told[1] + "{{ else }}" + start +
              "{{ end }}";
    } catch (const InputError&) {  // the model takes no system message
    }
    return start + R"({{ range $i, $_ := .Messages }}{{ if eq .Role "user" }}{{ .Content }})" +
           "{{ if eq (len (slice $.Messages $i)) 1 }}" + plain[3] + "{{ else }}" + plain[1] +
           R"({{ end }}{{ else if eq .Role "assistant" }}{{ .Content }})" + plain[2] +
           "{{ end }}{{ end }}";
  }

 private:
  std::vector<std::string> texts_around(const std::vector<std::string>& roles) const {
    constexpr std::string_view kMark = "rondomark";
    Json messages;
    for (const std::string& role : roles) messages.push_back({{"role", role}, {"content", kMark}});
    const std::vector<std::int32_t> ids =
        chat_.encode_prompt(Conversation::parse(messages, {}, "messages"));
    // The runner adds the first token itself.
    const std::vector<std::int32_t> added = tokenizer_.add_special_tokens({});
    const bool has_bos = !added.empty() && added.front() == ids.front();
    const std::string text = tokenizer_.decode(std::span(ids).subspan(has_bos ? 1 : 0));
    std::vector<std::string> texts;
    for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + kMark.size()) {
      end = text.find(kMark, begin);
      texts.push_back(escaped(text.substr(begin, end - begin)));
    }
    RONDO_CHECK(texts.size() == roles.size() + 1, "it does not write each message once, as it is");
    return texts;
  }

  const Tokenizer& tokenizer_;
  ChatTemplate chat_;
};

}  // namespace

std::string modelfile_of(LanguageModel& model, const std::string& name, const Log& log) {
  constexpr const char* kUnquotable = "\"\n\r";
  RONDO_CHECK(
      name.find_first_of(kUnquotable) == std::string::npos,
      "a Modelfile cannot name a file with a quote or a line break. Choose another --gguf.");
  const Tokenizer tokenizer = Tokenizer::load(model.text_folder() / "tokenizer.json");
  const TokenizerConfig config = TokenizerConfig::load(model.text_folder());
  std::string text = fmt::format("FROM \"./{}\"\n", name);
  try {
    if (!config.chat_templates.empty())
      text += fmt::format("TEMPLATE \"\"\"{}\"\"\"\n", TemplateStudy(config, tokenizer).in_go());
  } catch (const InputError& error) {
    if (log.warning)
      log.warning(fmt::format(
          "the Modelfile has no TEMPLATE, as the chat template cannot be put in Go's terms: {}",
          error.what()));
  }
  for (const std::int32_t id : stop_tokens_of(model)) {
    if (const std::string stop = tokenizer.bytes_of(id);
        stop.find_first_of(kUnquotable) == std::string::npos)
      text += fmt::format("PARAMETER stop \"{}\"\n", stop);
  }
  const Json generation = model.files().generation_config();
  for (const auto& [key, parameter] : {std::pair("temperature", "temperature"),
                                       {"top_k", "top_k"},
                                       {"top_p", "top_p"},
                                       {"repetition_penalty", "repeat_penalty"}}) {
    if (generation.value(key, Json()).is_number())
      text += fmt::format("PARAMETER {} {}\n", parameter, generation[key].dump());
  }
  return text;
}

}  // namespace rondo::gguf
