#pragma once

namespace rondo {

/// Which tokens of a conversation are labels.
enum class TrainOn {
  /// Every assistant turn: what follows its generation prompt, through its end-of-turn token.
  assistant,
  /// The last assistant turn alone.
  last,
  /// Every token.
  all,
};

}  // namespace rondo
