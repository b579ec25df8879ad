#include <chrono>

#include "rondo/core/json.h"
#include "rondo/core/say.h"
#include "rondo/tools/cli/commands.h"
#include "rondo/tools/cli/console.h"

namespace rondo::cli {

void run_generate(GenerateOptions options, bool json) {
  using Clock = std::chrono::steady_clock;
  Console console;
  Log log = console.log();
  Clock::time_point start;
  // The last message comes just before the first prompt is read.
  log.info = [&, show = log.info](std::string_view message) {
    show(message);
    start = Clock::now();
  };
  const bool has_rows = !options.job.data.empty();
  const bool streams = !json && !has_rows;
  if (streams) {
    options.on_text = [](std::int64_t /*index*/, std::string_view piece) { print_text(piece); };
  }
  options.on_result = [&](const Generation& result) {
    if (streams && result.has_text) return print_result("\n");
    Json object = {{"ids", result.ids},
                   {"text", result.text},
                   {"prompt_tokens", result.prompt_tokens},
                   {"finish_reason", result.has_stopped ? "stop" : "length"}};
    if (has_rows) object["index"] = result.index;
    print_result(object.dump() + '\n');
  };

  std::int64_t tokens = 0;
  for (const Generation& result : generate(options, log)) tokens += std::ssize(result.ids);
  const std::chrono::duration<double> seconds = Clock::now() - start;
  say(log.info, "generated {} at {:.1f} tokens/s", count_of(tokens, "token"),
      static_cast<double>(tokens) / seconds.count());
}

}  // namespace rondo::cli
