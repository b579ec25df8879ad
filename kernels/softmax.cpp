#include "rondo/kernels/softmax.h"

#include "rondo/kernels/broadcast.h"

// Softmax, and the losses.

namespace rondo {
namespace {

Tensor softmax_along(std::string_view op, const Tensor& x, int dim, bool is_log) {
  check_elements(op, x);
  const Along along(x.shape(), checked_dimension(op, x.shape(), dim));
  if (along.inner > 1)
    return transpose(softmax_along(op, transpose(x, dim, -1), -1, is_log), dim, -1);
  const std::int64_t rows = x.numel() > 0 ? along.outer : 0;
  Tensor y = empty(x.shape(), x.dtype());
  launch(SoftmaxForward{x.dtype(), is_log, address_of(x), address_of(y), rows, along.length});
  record({&x}, {&y}, [y, is_log, rows, width = along.length](Gradients& gradients) {
    Tensor dx = empty(y.shape(), y.dtype());
    launch(SoftmaxBackward{y.dtype(), is_log, address_of(y), address_of(gradients.of_output()),
                           address_of(dx), rows, width});
    gradients.add(0, std::move(dx));
  });
  return y;
}

Tensor in_fp32(std::string_view op, const Tensor& x) {
  check_elements(op, x);
  return to_dtype(x, DType::fp32);
}

void check_same_shape(std::string_view op, const Tensor& input, const Tensor& target) {
  check_present(op, input);
  check_shape(op, "the target", target, input.shape());
}

Tensor weighted(std::string_view op, std::string_view name, const Tensor& x, const Tensor& weight) {
  if (!weight.defined()) return x;
  check_broadcasts_to(op, name, weight.shape(), x.shape());
  return x * in_fp32(op, weight);
}

Tensor reduced(const Tensor& losses, Reduction reduction) {
  return reduction == Reduction::none  ? losses
         : reduction == Reduction::sum ? sum(losses)
                                       : mean(losses);
}

// The classes are x's last dimension.
Tensor loss_of_classes(const Tensor& x, const Tensor& targets, const Tensor& weight,
                       const CrossEntropyLossOptions& options) {
  const std::int64_t rows = targets.numel();
  if (targets.on_host()) {
    for (const std::int32_t target : targets.elements<std::int32_t>()) {
      RONDO_CHECK(target == options.ignore_index || (target >= 0 && target < x.size(-1)),
                  "cross_entropy: the target {} is neither one of the {} classes nor ignore_index",
                  target, x.size(-1));
    }
  }
  const Tensor summaries = empty({rows, sizeof(ClassRows::Summary)}, DType::uint8);
  const ClassRows op{x.dtype(),
                     address_of(x),
                     address_of<std::int32_t>(targets),
                     address_of<float>(weight),
                     address_of<ClassRows::Summary>(summaries),
                     rows,
                     x.size(-1),
                     options.ignore_index,
                     static_cast<float>(options.label_smoothing)};
  Tensor losses = empty(targets.shape(), DType::fp32);
  const Tensor target_weights = empty(targets.shape(), DType::fp32);
  launch(ClassLossForward{op, address_of<float>(losses), address_of<float>(target_weights)});
  // The tensors are held, since `op` points into them.
  record({&x}, {&losses}, [op, x, targets, weight, summaries](Gradients& gradients) {
    Tensor dx = empty(x.shape(), x.dtype());
    launch(ClassLossBackward{op, address_of<float>(gradients.of_output()), address_of(dx)});
    gradients.add(0, std::move(dx));
  });
  if (options.reduction != Reduction::mean) return reduced(losses, options.reduction);
  const Tensor total = sum(losses);
  return total / sum(target_weights);
}

Tensor loss_of_probabilities(const Tensor& x, Tensor targets, const Tensor& weight,
                             const CrossEntropyLossOptions& options) {
  if (const double smoothing = options.label_smoothing; smoothing > 0)
    targets = targets * (1 - smoothing) + smoothing / static_cast<double>(x.size(-1));
  if (weight.defined()) targets = targets * weight;
  return reduced(-sum(log_softmax(to_dtype(x, DType::fp32), -1) * targets, -1), options.reduction);
}

Tensor with_classes_last(const Tensor& x) {
  if (x.rank() <= 2) return x;
  std::vector<int> dims{0};
  for (int i = 2; i < x.rank(); ++i) dims.push_back(i);
  dims.push_back(1);
  return permute(x, std::move(dims));
}

}  // namespace

Tensor softmax(const Tensor& x, int dim) { return softmax_along("softmax", x, dim, false); }
Tensor log_softmax(const Tensor& x, int dim) { return softmax_along("log_softmax", x, dim, true); }

Tensor cross_entropy(const Tensor& logits, const Tensor& targets,
                     const CrossEntropyLossOptions& options) {
  constexpr std::string_view kOp = "cross_entropy";
  check_floats(kOp, logits);
  check_present(kOp, targets);
  RONDO_CHECK(options.label_smoothing >= 0 && options.label_smoothing <= 1,
              "cross_entropy: label_smoothing must be from 0 to 1, not {}",
              options.label_smoothing);
  const int class_dim = logits.rank() > 1 ? 1 : 0;
  RONDO_CHECK(logits.size(class_dim) > 0, "cross_entropy: the logits {} have no classes",
              to_string(logits.shape()));
  const bool has_probabilities = is_compute_dtype(targets.dtype());
  if (!has_probabilities) check_indices(kOp, "targets", targets);
  Shape expected = logits.shape();
  if (!has_probabilities) expected.erase(expected.begin() + class_dim);
  RONDO_CHECK(targets.shape() == expected,
              "cross_entropy: the logits {} need {} targets of the shape {}, not {}",
              to_string(logits.shape()), to_string(targets.dtype()), to_string(expected),
              to_string(targets.shape()));
  Tensor weight;
  if (options.weight.defined()) {
    check_shape(kOp, "weight", options.weight, {logits.size(class_dim)});
    weight = in_fp32(kOp, detach(options.weight));
  }
  const Tensor x = with_classes_last(logits);
  if (!has_probabilities) return loss_of_classes(x, targets, weight, options);
  return loss_of_probabilities(x, with_classes_last(in_fp32(kOp, targets)), weight, options);
}

Tensor mse_loss(const Tensor& input, const Tensor& target, const MseLossOptions& options) {
  constexpr std::string_view kOp = "mse_loss";
  check_same_shape(kOp, input, target);
  const Tensor x = in_fp32(kOp, input);
  return reduced(square(x - in_fp32(kOp, target)), options.reduction);
}

Tensor binary_cross_entropy(const Tensor& input, const Tensor& target,
                            const BceLossOptions& options) {
  constexpr std::string_view kOp = "binary_cross_entropy";
  check_same_shape(kOp, input, target);
  const Tensor x = in_fp32(kOp, input);
  const Tensor losses = binary_cross_entropies(x, in_fp32(kOp, target));
  return reduced(weighted(kOp, "weight", losses, options.weight), options.reduction);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target,
                                        const BceWithLogitsLossOptions& options) {
  constexpr std::string_view kOp = "binary_cross_entropy_with_logits";
  check_same_shape(kOp, logits, target);
  const Tensor x = in_fp32(kOp, logits);
  const Tensor yes = in_fp32(kOp, target);
  const Tensor no = 1 - yes;
  const Tensor of_yes = weighted(kOp, "pos_weight", yes * log_sigmoid(x), options.pos_weight);
  const Tensor losses = no * softplus(x) - of_yes;
  return reduced(weighted(kOp, "weight", losses, options.weight), options.reduction);
}

Tensor kl_div(const Tensor& input, const Tensor& target, const KlDivLossOptions& options) {
  constexpr std::string_view kOp = "kl_div";
  const Tensor x = in_fp32(kOp, input);
  const Tensor given = in_fp32(kOp, target);
  broadcast_shapes(kOp, x.shape(), given.shape());
  const Tensor p = options.log_target ? exp(given) : given;
  const Tensor log_p = options.log_target ? given : log(where(p == 0, 1, p));  // 0 log 0 is 0
  Tensor losses = p * (log_p - x);
  if (options.reduction == KlDivReduction::none) return losses;
  if (options.reduction == KlDivReduction::mean) return mean(losses);
  const bool divides = options.reduction == KlDivReduction::batchmean && x.rank() > 0;
  return divides ? sum(losses) / static_cast<double>(x.size(0)) : sum(losses);
}

}  // namespace rondo
