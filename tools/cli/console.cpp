#include "rondo/tools/cli/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "rondo/core/check.h"
#include "rondo/core/say.h"

namespace rondo::cli {
namespace {

constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
constexpr auto kPlainInterval = std::chrono::seconds(5);
constexpr int kBarWidth = 20;

// A log that cannot be written must not end a run.
void write_error(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

bool is_terminal() {
  const char* kind = std::getenv("TERM");
  return ::isatty(STDERR_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

std::size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_duration(double seconds) {
  const long long whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{}s", whole);
  if (whole < 3600) return fmt::format("{}m {:02}s", whole / 60, whole % 60);
  return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
}

}  // namespace

int report(const std::exception& error) {
  write_error(fmt::format("error: {}\n", printable(error.what())));
  return dynamic_cast<const InputError*>(&error) != nullptr ? kBadInput : kFailure;
}

Console::Console() : is_terminal_(is_terminal()) {}

Log Console::log() {
  return {[this](std::string_view message) { print("", message); },
          [this](std::string_view message) { print("warning: ", message); },
          [this](std::string_view file, std::uint64_t done, std::uint64_t total) {
            show_progress(done, total,
                          fmt::format("downloading {}  {} of {}", printable(file),
                                      format_bytes(done), format_bytes(total)));
          },
          [this](std::int64_t done, std::int64_t total) {
            show_progress(done, total, fmt::format("evaluating  batch {}/{}", done, total));
          }};
}

void Console::show_step(const StepReport& report) {
  if (!std::exchange(has_shown_step_, true))
    last_shown_ = {};  // the first loss is worth seeing at once
  show_progress(
      report.step, report.total_steps,
      fmt::format("step {}/{}  loss {:.4f}  {} {}/s  {} left", report.step, report.total_steps,
                  report.loss, format_rate(report.tokens_per_second),
                  report.images > 0 ? "images" : "tokens", format_duration(report.seconds_left)));
}

void Console::print(std::string_view prefix, std::string_view message) {
  keep_progress();
  write_error(fmt::format("{}{}\n", prefix, printable(message)));
}

void Console::show_progress(std::uint64_t done, std::uint64_t total, const std::string& text) {
  const bool is_last = done == total;
  const auto now = std::chrono::steady_clock::now();
  if (!is_last && now - last_shown_ < (is_terminal_ ? kRedrawInterval : kPlainInterval)) return;
  last_shown_ = now;
  if (!is_terminal_) return write_error(text + '\n');

  // A line that wrapped could not be redrawn, so the bar gives way first.
  const std::size_t width = terminal_width() - 1;
  const std::uint64_t filled = total > 0 ? std::min(done, total) * kBarWidth / total : 0;
  const std::string bar = fmt::format("[{:<{}}] ", std::string(filled, '#'), kBarWidth);
  write_error(fmt::format("\r{}\x1b[K",
                          bar.size() + text.size() <= width ? bar + text : text.substr(0, width)));
  has_progress_ = true;
  if (is_last) keep_progress();
}

void Console::keep_progress() {
  if (std::exchange(has_progress_, false)) write_error("\n");
}

std::string printable(std::string_view text) {
  std::string safe;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // the C1 controls, in UTF-8
      safe += fmt::format("\\u{:04x}", next);
      ++i;
    } else if ((byte < 0x20 && byte != '\n' && byte != '\t') || byte == 0x7F) {
      safe += fmt::format("\\x{:02x}", byte);
    } else {
      safe += text[i];
    }
  }
  return safe;
}

void print_result(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) != text.size() || std::fflush(stdout) != 0) {
    fail<Error>("cannot write to standard output: {}", std::generic_category().message(errno));
  }
}

void print_text(std::string_view text) {
  print_result(::isatty(STDOUT_FILENO) != 0 ? printable(text) : std::string(text));
}

}  // namespace rondo::cli
