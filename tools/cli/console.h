#pragma once

#include <chrono>
#include <string>
#include <string_view>

#include "rondo/tools/train/trainer.h"

namespace rondo::cli {

constexpr int kFailure = 1;
constexpr int kBadInput = 2;

/// Prints the error, and returns the exit status for it.
int report(const std::exception& error);

/// Messages and progress on standard error. A terminal gets one line that is redrawn; anything else
/// gets a plain line now and then.
class Console {
 public:
  Console();
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console() { keep_progress(); }

  /// Valid while the console lives.
  Log log();
  void show_step(const StepReport& report);

 private:
  void print(std::string_view prefix, std::string_view message);
  void show_progress(std::uint64_t done, std::uint64_t total, const std::string& text);
  void keep_progress();

  bool is_terminal_;
  bool has_progress_ = false;
  bool has_shown_step_ = false;
  std::chrono::steady_clock::time_point last_shown_ = std::chrono::steady_clock::now();
};

/// `text` with control characters other than line breaks and tabs spelt out, so that what a file
/// holds cannot command the terminal.
std::string printable(std::string_view text);

/// Writes to standard output. Throws if that fails.
void print_result(std::string_view text);
/// The same for a model's text, which is made `printable` for a terminal.
void print_text(std::string_view text);

}  // namespace rondo::cli
