#include "rondo/models/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <utility>

#include "rondo/models/text/unicode.h"

namespace rondo::tokens {
namespace {

// No character below this changes under NFC, or changes the one before it.
constexpr char32_t kFirstMark = 0x300;

/// `tokenizers` normalises by Unicode 9, so it leaves alone these marks from Unicode 10 to 15.
bool is_newer_mark(char32_t code) {
  static constexpr std::array<std::pair<char32_t, char32_t>, 37> kRanges = {
      {{0x007FD, 0x007FD}, {0x00898, 0x0089F}, {0x008CA, 0x008D3}, {0x009FE, 0x009FE},
       {0x00C3C, 0x00C3C}, {0x00D3B, 0x00D3C}, {0x00EBA, 0x00EBA}, {0x01715, 0x01715},
       {0x01ABF, 0x01ACE}, {0x01DF6, 0x01DFA}, {0x0A82C, 0x0A82C}, {0x10D24, 0x10D27},
       {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50}, {0x10F82, 0x10F85},
       {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
       {0x11930, 0x11930}, {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0},
       {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42},
       {0x11D44, 0x11D45}, {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1},
       {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136}, {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF},
       {0x1E4EC, 0x1E4EF}}};
  return std::any_of(kRanges.begin(), kRanges.end(), [code](const auto& range) {
    return code >= range.first && code <= range.second;
  });
}

/// Whether NFC may merge or swap this character with what precedes it.
bool joins_previous(char32_t code) {
  const bool hangul_vowel = code >= 0x1161 && code <= 0x1175;
  const bool hangul_final = code >= 0x11A8 && code <= 0x11C2;
  return code >= kFirstMark &&
         (hangul_vowel || hangul_final || (is_mark(code) && !is_newer_mark(code)));
}

/// Composes one cluster at a time: a character, and those that join it.
class Composer {
 public:
  std::string_view compose(std::string_view cluster) {
    decompose(cluster);
    order_marks();
    codes_.resize(utf8proc_normalize_utf32(codes_.data(), std::ssize(codes_),
                                           utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
    text_.clear();
    for (const utf8proc_int32_t code : codes_) append_utf8(code, text_);
    return text_;
  }

 private:
  static int combining_class(utf8proc_int32_t code) {
    const int value = utf8proc_get_property(code)->combining_class;
    return value != 0 && is_newer_mark(code) ? 0 : value;
  }

  void decompose(std::string_view cluster) {
    codes_.clear();
    for (std::size_t at = 0; at < cluster.size();) {
      const Character character = character_at(cluster, at);
      std::array<utf8proc_int32_t, 4> parts{};  // The longest canonical decomposition.
      const auto count = utf8proc_decompose_char(character.code, parts.data(), parts.size(),
                                                 UTF8PROC_DECOMPOSE, nullptr);
      codes_.insert(codes_.end(), parts.begin(), parts.begin() + count);
      at += character.size;
    }
  }

  /// utf8proc would do this in quadratic time.
  void order_marks() {
    const auto is_starter = [](auto code) { return combining_class(code) == 0; };
    const auto by_class = [](auto a, auto b) { return combining_class(a) < combining_class(b); };
    for (auto end = codes_.begin(); end != codes_.end();) {
      const auto begin = std::find_if_not(end, codes_.end(), is_starter);
      end = std::find_if(begin, codes_.end(), is_starter);
      if (!std::is_sorted(begin, end, by_class)) std::stable_sort(begin, end, by_class);
    }
  }

  std::vector<utf8proc_int32_t> codes_;
  std::string text_;
};

}  // namespace

NormalizedText::NormalizedText(std::string_view original, NormalForm form) : original_(original) {
  if (form.is_nfc) compose();
  if (form.prepends_metaspace || form.replaces_spaces) add_metaspaces(form);
  if (!edits_.empty()) edited_ += original.substr(last_edit_end());
}

// One that is added belongs to the first character.
void NormalizedText::add_metaspaces(NormalForm form) {
  for (std::size_t at = 0; at < original_.size(); ++at) {
    const bool is_replaced = form.replaces_spaces && original_[at] == ' ';
    if (at == 0 && form.prepends_metaspace) {
      const std::string_view first = original_.substr(0, character_at(original_, 0).size);
      replace({0, first.size()}, std::string(kMetaspace).append(is_replaced ? kMetaspace : first));
    } else if (is_replaced) {
      replace({at, at + 1}, kMetaspace);
    }
  }
}

void NormalizedText::compose() {
  const std::string_view original = original_;
  Composer composer;
  for (std::size_t begin = 0, end = 0; begin < original.size(); begin = end) {
    bool may_change = false;
    while (end < original.size()) {
      const Character character = character_at(original, end);
      if (end > begin && !joins_previous(character.code)) break;
      may_change |= character.code >= kFirstMark;
      end += character.size;
    }
    if (!may_change) continue;
    const std::string_view cluster = original.substr(begin, end - begin);
    const std::string_view composed = composer.compose(cluster);
    if (composed != cluster) replace({begin, end}, composed);
  }
}

void NormalizedText::replace(ByteRange range, std::string_view replacement) {
  edited_ += original_.substr(last_edit_end(), range.begin - last_edit_end());
  edits_.push_back({range, {edited_.size(), edited_.size() + replacement.size()}});
  edited_ += replacement;
}

ByteRange NormalizedText::source_of_byte(std::size_t at) const {
  const auto next = std::partition_point(
      edits_.begin(), edits_.end(), [at](const Edit& edit) { return edit.edited.begin <= at; });
  if (next != edits_.begin()) {
    const Edit& edit = *std::prev(next);
    if (at < edit.edited.end) return edit.original;
    at = edit.original.end + (at - edit.edited.end);
  }
  while (is_continuation(original_[at])) --at;
  return {at, at + character_at(original_, at).size};
}

ByteRange NormalizedText::source_of(ByteRange range) const {
  return {source_of_byte(range.begin).begin, source_of_byte(range.end - 1).end};
}

}  // namespace rondo::tokens
