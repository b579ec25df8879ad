#include "rondo/tools/train/optimizer_choice.h"

#include <cctype>

#include "rondo/core/check.h"
#include "rondo/core/numeric.h"
#include "rondo/optim/rules.h"
#include "rondo/tools/train/job.h"

namespace rondo {
namespace {

// LoRA does best at about ten times the rate of a full fine-tune.
constexpr double kLoraFactor = 10;

// DPO only nudges a model that already answers well.
constexpr double kPreferenceDivisor = 40;

struct Rates {
  double fine_tuning;
  double from_scratch;
};

// For language models, with the gradient's norm clipped to 1. PyTorch's own defaults would ruin a
// trained one.
Rates default_rates(std::string_view name) {
  if (name == "sgd" || name == "asgd" || name == "adadelta") return {1e-2, 0.3};
  if (name == "adafactor") return {3e-4, 2e-2};  // relative to the size of the weights
  if (name == "adagrad") return {1e-4, 5e-3};
  if (name == "rmsprop") return {1e-5, 3e-4};  // its first steps are ten times the rate
  return {2e-5, 6e-4};
}

AnyOptions optimizer_named(const std::string& name) {
  std::string lower = name;
  for (char& letter : lower)
    letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  std::string known;
  for (const AnyOptions& optimizer : all_optimizers()) {
    if (lower_name_of(optimizer) == lower) return optimizer;
    known += fmt::format("{}{}", known.empty() ? "" : "|", lower_name_of(optimizer));
  }
  fail("--optimizer is '{}': expected {}", name, known);
}

bool decouples_decay(AnyOptions optimizer) {
  for (const Field& field : fields_of(optimizer)) {
    if (field.name == "decoupled_weight_decay") return *std::get<bool*>(field.value);
  }
  return std::holds_alternative<AdamWOptions>(optimizer) ||
         std::holds_alternative<AdafactorOptions>(optimizer);
}

}  // namespace

AnyOptions choose_optimizer(const TrainOptions& options) {
  AnyOptions optimizer = optimizer_named(options.optimizer);
  const Rates rates = default_rates(lower_name_of(optimizer));
  const double usual = has_adapter(options)   ? kLoraFactor * rates.fine_tuning
                       : options.from_scratch ? rates.from_scratch
                                              : rates.fine_tuning;
  const double lr =
      options.lr.value_or(options.loss == LossKind::dpo ? usual / kPreferenceDivisor : usual);
  *find_number(optimizer, "lr") = lr;
  if (auto* rprop = std::get_if<RpropOptions>(&optimizer)) {
    RONDO_CHECK(options.warmup_steps.value_or(0) == 0,
                "--warmup-steps does not go with --optimizer rprop, which sets its own step sizes");
    RONDO_CHECK(options.schedule == Decay::constant || options.schedule == TrainOptions().schedule,
                "--schedule does not go with --optimizer rprop, which sets its own step sizes");
    // Steps of up to 50, as in PyTorch, suit only whole batches.
    rprop->step_size_min = lr / 100;
    rprop->step_size_max = lr;
  }
  for (const auto& [name, text] : options.optimizer_options) {
    RONDO_CHECK(name != "lr", "--optimizer-option cannot set lr. Use --lr.");
    const bool asks_for_nothing = name == "weight_decay" && text == "0";
    if (!asks_for_nothing || find_number(optimizer, name) != nullptr)
      set_option(optimizer, name, text);
  }
  // Added to a clipped gradient, as much as the default would outweigh it.
  const bool is_given = options.weight_decay != TrainOptions().weight_decay;
  if ((is_given || decouples_decay(optimizer)) &&
      !options.optimizer_options.contains("weight_decay")) {
    double* decay = find_number(optimizer, "weight_decay");
    RONDO_CHECK(decay != nullptr || options.weight_decay == 0, "{} has no weight_decay",
                name_of(optimizer));
    if (decay != nullptr) *decay = options.weight_decay;
  }
  check(optimizer);
  return optimizer;
}

double weight_decay_of(AnyOptions optimizer) {
  const double* decay = find_number(optimizer, "weight_decay");
  return decay != nullptr ? *decay : 0;
}

std::vector<Field> other_options_of(AnyOptions& optimizer) {
  std::vector<Field> others = fields_of(optimizer);
  std::erase_if(others, [](const Field& field) {
    return field.name == "lr" || field.name == "weight_decay";
  });
  return others;
}

std::uint64_t checkpoint_bytes(const Shape& shape, DType dtype, const AnyOptions& optimizer,
                               UpdateMode update) {
  const std::size_t previous = update == UpdateMode::async ? size_of(dtype) : 0;
  return numel(shape) * (sizeof(float) + previous) + state_bytes(optimizer, shape);
}

}  // namespace rondo
