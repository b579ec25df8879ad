#include "rondo/models/text/text_encoder.h"

#include <algorithm>
#include <utility>

#include "rondo/core/check.h"
#include "rondo/core/json.h"

namespace rondo {
namespace {

std::int32_t find_eos_id(const TokenizerConfig& config, const Tokenizer& tokenizer) {
  if (const auto eos = config.special_tokens.find("eos_token");
      eos != config.special_tokens.end()) {
    const auto id = tokenizer.token_id(eos->second);
    RONDO_CHECK(id, "{}: the `eos_token` '{}' is not in tokenizer.json. Name one that is.",
                config.folder.string(), eos->second);
    return *id;
  }
  // GPT-2's folder, for one, leaves the token to a default in transformers' code.
  const std::filesystem::path path = config.folder / "config.json";
  Json id = exists(path) ? read_json_object(path).value("eos_token_id", Json()) : Json();
  if (id.is_array() && !id.empty()) id = Json(id.front());
  RONDO_CHECK(id.is_number_unsigned() && id.get<double>() < tokenizer.size(),
              "{}: no token to end a text with. Set `eos_token` in tokenizer_config.json.",
              config.folder.string());
  return id.get<std::int32_t>();
}

}  // namespace

TextEncoder::TextEncoder(const TokenizerConfig& config, Tokenizer tokenizer)
    : tokenizer_(std::move(tokenizer)) {
  constexpr std::int32_t kPlaceholder = -1;
  const std::vector<std::int32_t> wrapped = tokenizer_.add_special_tokens({&kPlaceholder, 1});
  before_.assign(wrapped.begin(), std::find(wrapped.begin(), wrapped.end(), kPlaceholder));
  after_.assign(std::find(wrapped.rbegin(), wrapped.rend(), kPlaceholder).base(), wrapped.end());
  const std::int32_t eos_id = find_eos_id(config, tokenizer_);
  if (after_.empty() || after_.back() != eos_id) after_.push_back(eos_id);
}

bool TextEncoder::has_start(const std::vector<std::int32_t>& ids) const {
  return ids.size() >= before_.size() && std::equal(before_.begin(), before_.end(), ids.begin());
}

std::vector<std::int32_t> TextEncoder::encode_start(std::string_view text) const {
  std::vector<std::int32_t> ids = tokenizer_.encode(text);
  if (!has_start(ids)) ids.insert(ids.begin(), before_.begin(), before_.end());
  return ids;
}

TextEncoder::Encoded TextEncoder::encode(std::string_view prompt, std::string_view text) const {
  Encoded encoded;
  std::vector<std::int32_t>& ids = encoded.ids;
  if (prompt.empty()) {
    ids = tokenizer_.encode(text);
  } else {
    Encoding whole = tokenizer_.encode_with_offsets(std::string(prompt).append(text));
    ids = std::move(whole.ids);
    encoded.prompt_tokens = std::ranges::count_if(
        whole.offsets, [&](ByteRange token) { return token.end <= prompt.size(); });
  }
  const bool has_start = this->has_start(ids);
  const bool has_end =
      ids.size() >= after_.size() && std::equal(after_.rbegin(), after_.rend(), ids.rbegin());
  if (!has_start) ids.insert(ids.begin(), before_.begin(), before_.end());
  if (!has_end) ids.insert(ids.end(), after_.begin(), after_.end());
  if (!has_start && !prompt.empty()) encoded.prompt_tokens += before_.size();
  return encoded;
}

}  // namespace rondo
