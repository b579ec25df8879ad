#include <csignal>

#include "rondo/core/check.h"
#include "rondo/core/json.h"
#include "rondo/tools/cli/commands.h"
#include "rondo/tools/cli/console.h"
#include "rondo/tools/train/say.h"

namespace rondo::cli {
namespace {

void print_json(const Json& object) {
  print_result(object.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n');
}

}  // namespace

void run_train(TrainOptions options, bool json) {
  std::signal(SIGPIPE, SIG_IGN);  // a run outlives whatever reads its log
  Console console;
  options.on_step = [&](const StepReport& report) { console.show_step(report); };
  const TrainResult result = train(options, console.log());
  if (!json) {
    return print_result(fmt::format("trained {} steps on {} tokens; the model is in {}\n",
                                    with_commas(result.steps), with_commas(result.tokens),
                                    printable(result.model.string())));
  }
  Json object = {{"steps", result.steps},
                 {"skipped_steps", result.skipped_steps},
                 {"tokens", result.tokens},
                 {"loss", result.loss},
                 {"model", result.model.string()}};
  if (result.initial_eval_loss) object["initial_eval_loss"] = *result.initial_eval_loss;
  if (result.eval_loss) object["eval_loss"] = *result.eval_loss;
  print_json(object);
}

void run_eval(const JobOptions& options, bool json) {
  Console console;
  const EvalResult result = evaluate(options, console.log());
  if (json)
    return print_json(
        {{"loss", result.loss}, {"tokens", result.tokens}, {"label_tokens", result.label_tokens}});
  print_result(fmt::format("loss {:.6f}\ntokens {}\nlabel_tokens {}\n", result.loss, result.tokens,
                           result.label_tokens));
}

}  // namespace rondo::cli
