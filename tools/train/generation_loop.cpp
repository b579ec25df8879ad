#include "rondo/tools/train/generation_loop.h"

#include <algorithm>

#include "rondo/core/parallel.h"
#include "rondo/models/text/unicode.h"

namespace rondo {
namespace {

// Prompts are read this many tokens at a time, or one alone if it is longer.
constexpr std::int64_t kTokensAtOnce = 4096;

// One prompt, and what has been generated for it.
class Continuation {
 public:
  Continuation(const Prompt& prompt, std::int64_t first_row, std::int32_t place,
               const GenerationRules& rules)
      : prompt_(prompt),
        rules_(rules),
        first_row_(first_row),
        place_(place),
        ids_(prompt.ids),
        result_{.index = prompt.index,
                .prompt_tokens = std::ssize(prompt.ids),
                .has_text = rules.tokenizer.has_value()} {}

  Decoding::Sequence sequence() const { return {ids_, first_row_, place_}; }
  bool has_ended() const {
    return result_.has_stopped || std::ssize(result_.ids) == rules_.options.max_new_tokens;
  }
  Generation& result() { return result_; }

  // The draws depend on the row and the step alone, so not on the batch.
  std::int32_t choose(std::span<float> logits) const {
    return sample(logits, ids_, rules_.sampling,
                  RandomKey(rules_.options.seed).child(prompt_.index).bits(result_.ids.size()));
  }

  void append(std::int32_t id) {
    ids_.push_back(id);
    result_.ids.push_back(id);
    result_.has_stopped = !rules_.options.ignore_eos &&
                          (rules_.stop_ids.contains(id) || id == prompt_.end_of_turn_id);
    if (!rules_.tokenizer) return;
    if (!result_.has_stopped) unsent_ += rules_.tokenizer->bytes_of(id);
    // Before an answer, it is the space that the tokenizer gives every text. In the middle of a
    // text it is a real one.
    if (result_.ids.size() == 1 && prompt_.is_chat && rules_.tokenizer->strips_first_space() &&
        unsent_.starts_with(' ')) {
      unsent_.erase(0, 1);
    }
    const std::size_t whole =
        unsent_.size() - (has_ended() ? 0 : tokens::unfinished_bytes(unsent_));
    const std::string piece = tokens::repair_utf8(std::string_view(unsent_).substr(0, whole));
    unsent_.erase(0, whole);
    result_.text += piece;
    if (!piece.empty() && rules_.options.on_text) rules_.options.on_text(prompt_.index, piece);
  }

 private:
  const Prompt& prompt_;
  const GenerationRules& rules_;
  std::int64_t first_row_;
  std::int32_t place_;
  std::vector<std::int32_t> ids_;
  Generation result_;
  std::string unsent_;
};

void extend(Decoding& decoding, std::span<Continuation* const> some, bool is_start, Stop& stop) {
  std::vector<Decoding::Sequence> sequences;
  for (const Continuation* one : some) sequences.push_back(one->sequence());
  const Tensor logits = is_start ? decoding.start(sequences) : decoding.advance(sequences);
  std::vector<std::int32_t> ids(some.size());
  parallel_for(std::ssize(some), 1, [&](std::int64_t i, std::int64_t /*end*/) {
    ids[i] = some[i]->choose(logits.elements<float>().subspan(i * logits.size(1), logits.size(1)));
  });
  for (std::size_t i = 0; i < some.size(); ++i) some[i]->append(ids[i]);
  stop.throw_if_wanted();
}

}  // namespace

DecodingBounds bounds_of(std::span<const Prompt> prompts, std::int64_t batch_size,
                         std::int64_t max_new_tokens) {
  DecodingBounds bounds{.sequences = std::min(batch_size, std::ssize(prompts))};
  std::int64_t tokens = 0;
  for (std::int64_t i = 0; i < std::ssize(prompts); ++i) {
    const std::int64_t length = std::ssize(prompts[i].ids);
    tokens = (i % batch_size == 0 ? 0 : tokens) + length;
    bounds.cache_rows = std::max(bounds.cache_rows, tokens + (i % batch_size + 1) * max_new_tokens);
    bounds.tokens = std::max({bounds.tokens, length, std::min(tokens, kTokensAtOnce)});
  }
  return bounds;
}

std::vector<Generation> generate_batch(Decoding& decoding, std::span<const Prompt> prompts,
                                       const GenerationRules& rules, Stop& stop) {
  std::vector<Continuation> all;
  all.reserve(prompts.size());
  std::vector<Continuation*> running;
  std::int64_t row = 0;
  for (const Prompt& prompt : prompts) {
    running.push_back(&all.emplace_back(prompt, row, static_cast<std::int32_t>(all.size()), rules));
    row += std::ssize(prompt.ids) + rules.options.max_new_tokens;
  }
  for (std::size_t begin = 0, end = 0; begin < all.size(); begin = end) {
    std::int64_t tokens = std::ssize(prompts[end++].ids);
    while (end < all.size() && (tokens += std::ssize(prompts[end].ids)) <= kTokensAtOnce) ++end;
    extend(decoding, std::span(running).subspan(begin, end - begin), true, stop);
  }

  std::vector<Generation> results;
  while (true) {
    std::erase_if(running, [](const Continuation* one) { return one->has_ended(); });
    while (results.size() < all.size() && all[results.size()].has_ended()) {
      results.push_back(std::move(all[results.size()].result()));
      if (rules.options.on_result) rules.options.on_result(results.back());
    }
    if (running.empty()) return results;
    extend(decoding, running, false, stop);
  }
}

}  // namespace rondo
