// Fine-tunes Qwen3 on conversations that the program holds. Ctrl-C ends it early, and what has been
// learnt by then is saved.
//
// usage: example_finetune [MODEL [OUT [DEVICES]]]

#include <csignal>
#include <cstdio>

#include "rondo/tools/train/trainer.h"

namespace {

volatile std::sig_atomic_t interrupted = 0;

rondo::Rows sums_up_to(int most) {
  rondo::Rows rows;
  for (int a = 1; a <= most; ++a) {
    for (int b = 1; b <= most; ++b) {
      rows.add_messages({{"user", "What is " + std::to_string(a) + " + " + std::to_string(b) + "?"},
                         {"assistant", "That makes " + std::to_string(a + b) + "."}});
    }
  }
  return rows;
}

void print(std::string_view message) { std::puts(std::string(message).c_str()); }

}  // namespace

int main(int argc, char** argv) try {
  std::signal(SIGINT, [](int) { interrupted = 1; });
  const rondo::Log log{.info = print, .warning = print};
  rondo::CausalLm model =
      rondo::load_causal_lm(argc > 1 ? argv[1] : "Qwen/Qwen3-0.6B", {.log = log});

  rondo::TrainOptions options;
  options.job.rows = sums_up_to(8);
  options.job.batch_size = 8;
  options.job.runtime.devices = argc > 3 ? argv[3] : "auto";
  options.job.should_stop = [] { return interrupted != 0; };
  options.lr = 5e-5;
  options.on_step = [](const rondo::StepReport& step) {
    std::printf("step %ld of %ld: loss %.4f\n", step.step, step.total_steps, step.loss);
  };

  const double before = rondo::evaluate(model, options.job).loss;
  const rondo::TrainResult result = rondo::train(model, options, log);
  model.save(argc > 2 ? argv[2] : "tuned");
  if (result.cancelled) return 0;

  const double after = rondo::evaluate(model, options.job).loss;
  std::printf("loss %.4f -> %.4f\n", before, after);
  return after < before ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
