#include "rondo/runtime/plan.h"

#include <algorithm>
#include <limits>

#include "rondo/core/arena.h"
#include "rondo/core/check.h"

namespace rondo {
namespace {

// Layers are measured alone and at their largest. Among other layers' tensors, or with fewer
// tokens, first fit can leave other gaps. Room for those is added as one part in so many.
constexpr std::size_t kKeptGapShare = 8;
constexpr std::size_t kScratchGapShare = 4;

// Only a visit's first micro-batch can follow the update layer by layer; the others wait until the
// whole stage is updated. With one device, no other stage runs meanwhile, so stages are kept short.
constexpr int kMostLayersBehindUpdate = 3;

// A layer without products still reads and writes its tensors.
constexpr double kFlopsPerByte = 16;

int layer_count(const PlanRequest& request) { return static_cast<int>(request.layers.size()); }

bool trains(const PlanRequest& request) { return request.first_trained < layer_count(request); }

double flops_of(const PlanRequest& request, StageKind kind, int begin, int end) {
  double flops = 0;
  for (const LayerCost& layer : request.layers.subspan(begin, end - begin)) {
    flops += kFlopsPerByte * static_cast<double>(layer.input_bytes + layer.output_bytes);
    flops += kind == StageKind::forward ? layer.forward_flops
             : kind == StageKind::fused ? layer.fused_flops
                                        : layer.backward_flops;
  }
  return flops;
}

// The longest stage that starts (going forward) or ends (otherwise) at `edge`, stays short of
// `bound`, and keeps to both limits. It has one layer at least.
Stage grow_stage(const PlanRequest& request, StageKind kind, int edge, int bound, double max_flops,
                 std::size_t max_bytes) {
  const auto stage_of = [&](int layers) {
    return kind == StageKind::forward ? make_stage(request, kind, edge, edge + layers)
                                      : make_stage(request, kind, edge - layers, edge);
  };
  Stage stage = stage_of(1);
  for (int layers = 2; layers <= std::abs(bound - edge); ++layers) {
    const Stage longer = stage_of(layers);
    if (longer.device_bytes > max_bytes ||
        flops_of(request, kind, longer.begin, longer.end) > max_flops) {
      break;
    }
    stage = longer;
  }
  return stage;
}

// Stages of at most `max_flops`. Most keep to half of the memory, so that one visit's uploads and
// downloads never wait for its neighbour's memory. The fused stage takes more, since every layer in
// it saves a recomputation: all but room to prefetch one layer.
Plan cut(const PlanRequest& request, double max_flops) {
  const std::size_t memory = request.device_memory;
  const int first = request.host_layers;
  const StageKind last_kind = trains(request) ? StageKind::fused : StageKind::forward;
  const Stage whole = make_stage(request, last_kind, first, layer_count(request));
  if (whole.device_bytes <= memory &&
      flops_of(request, last_kind, whole.begin, whole.end) <= max_flops) {
    return {whole};
  }

  Plan tail;
  int forward_end = layer_count(request);
  if (trains(request)) {
    std::size_t prefetch = 0;
    for (const LayerCost& layer : request.layers.first(forward_end - 1).subspan(first)) {
      prefetch = std::max(prefetch, layer.weight_bytes);
    }
    tail.push_back(grow_stage(request, StageKind::fused, forward_end, first, max_flops,
                              memory - std::min(memory, prefetch)));
    forward_end = tail.back().begin;
    const int lowest = std::max(first, request.first_trained);
    for (int end = forward_end; end > lowest; end = tail.back().begin) {
      tail.push_back(grow_stage(request, StageKind::backward, end, lowest, max_flops, memory / 2));
    }
  }
  const bool follows_update = trains(request) && request.devices == 1 && request.micro_batches > 1;
  Plan plan;
  for (int begin = first; begin < forward_end; begin = plan.back().end) {
    const int bound =
        follows_update ? std::min(forward_end, begin + kMostLayersBehindUpdate) : forward_end;
    plan.push_back(grow_stage(request, StageKind::forward, begin, bound, max_flops, memory / 2));
  }
  plan.insert(plan.end(), tail.begin(), tail.end());
  return plan;
}

// A plan with one layer a stage needs the least memory.
void check_fit(const PlanRequest& request) {
  const Plan finest = cut(request, 0);
  const Stage& largest = *std::max_element(
      finest.begin(), finest.end(),
      [](const Stage& a, const Stage& b) { return a.device_bytes < b.device_bytes; });
  if (largest.device_bytes <= request.device_memory) return;
  const LayerCost& layer = request.layers[largest.begin];
  const bool with_gradients = largest.kind != StageKind::forward;
  const std::size_t state = layer.weight_bytes + (with_gradients ? layer.gradient_bytes : 0);
  throw LayerTooLarge(
      fmt::format("layer {}{} is too large for the device: it needs {} ({} for its weights{}, {} "
                  "for a micro-batch), and the device has {}",
                  largest.begin, largest.end == layer_count(request) ? ", the last," : "",
                  format_bytes(largest.device_bytes), format_bytes(state),
                  with_gradients ? " and gradients" : "",
                  format_bytes(largest.device_bytes - state), format_bytes(request.device_memory)),
      largest.device_bytes);
}

}  // namespace

void LayerCost::cover(const LayerCost& other) {
  for (const auto bytes :
       {&LayerCost::input_bytes, &LayerCost::label_bytes, &LayerCost::output_bytes,
        &LayerCost::forward_bytes, &LayerCost::kept_bytes, &LayerCost::backward_bytes,
        &LayerCost::largest_block, &LayerCost::weight_bytes, &LayerCost::gradient_bytes}) {
    this->*bytes = std::max(this->*bytes, other.*bytes);
  }
  for (const auto flops :
       {&LayerCost::forward_flops, &LayerCost::backward_flops, &LayerCost::fused_flops}) {
    this->*flops = std::max(this->*flops, other.*flops);
  }
}

Stage make_stage(const PlanRequest& request, StageKind kind, int begin, int end) {
  const std::span<const LayerCost> layers = request.layers.subspan(begin, end - begin);
  std::size_t state = 0;
  std::size_t kept = 0;
  std::size_t scratch = 0;
  std::size_t largest_block = 0;
  std::size_t widest = 0;
  std::size_t inputs = 0;
  for (const LayerCost& layer : layers) {
    const bool backward = kind != StageKind::forward;
    state += layer.weight_bytes + (backward ? layer.gradient_bytes : 0);
    scratch = std::max(scratch, backward ? layer.backward_bytes : layer.forward_bytes);
    if (kind == StageKind::fused && &layer != &layers.back()) kept += layer.kept_bytes;
    largest_block = std::max(largest_block, layer.largest_block);
    widest = std::max({widest, layer.input_bytes, layer.output_bytes});
    inputs += layer.input_bytes;
  }
  const std::size_t inbox = kind == StageKind::backward
                                ? inputs + layers.back().output_bytes
                                : layers.front().input_bytes + layers.back().label_bytes;
  // Beside a layer's own tensors: one from its neighbour, and one on its way to the host.
  scratch += 2 * widest;
  // One tensor in the wrong place can leave a gap just too small for the largest.
  const std::size_t gaps =
      kept / kKeptGapShare + std::max(scratch / kScratchGapShare, largest_block);
  // The next micro-batch is uploaded while this one runs.
  return {kind,  begin, end,
          false, inbox, state + 2 * aligned_size(inbox + 1) + aligned_size(kept + scratch + gaps)};
}

Plan with_host_stages(const PlanRequest& request, Plan stages) {
  if (request.host_layers > 0) {
    stages.insert(stages.begin(), {StageKind::forward, 0, request.host_layers, true});
  }
  if (request.first_trained < request.host_layers) {
    stages.push_back({StageKind::backward, request.first_trained, request.host_layers, true});
  }
  return stages;
}

double simulate(const PlanRequest& request, const Plan& plan) {
  std::vector<double> device_free(request.devices, 0);
  std::vector<double> micro_batch_ready(request.micro_batches, 0);
  std::size_t turn = 0;
  for (const Stage& stage : plan) {
    if (stage.on_host) continue;
    const double duration = flops_of(request, stage.kind, stage.begin, stage.end);
    double& now = device_free[turn++ % device_free.size()];
    for (double& ready : micro_batch_ready) ready = now = std::max(now, ready) + duration;
  }
  return micro_batch_ready.back();
}

Plan make_plan(const PlanRequest& request) {
  if (request.host_layers == layer_count(request)) return with_host_stages(request, {});
  check_fit(request);

  // From few stages to many. More stages mean more traffic, so they must gain something.
  constexpr double kStep = 0.93;
  constexpr double kWorthwhile = 0.995;
  const double total =
      flops_of(request, StageKind::fused, request.host_layers, layer_count(request));
  Plan best = cut(request, std::numeric_limits<double>::infinity());
  double best_time = simulate(request, best);
  const double smallest = total / (8 * layer_count(request));
  for (double limit = total; request.devices > 1 && limit > smallest; limit *= kStep) {
    Plan plan = cut(request, limit);
    if (const double time = simulate(request, plan); time < kWorthwhile * best_time) {
      best = std::move(plan);
      best_time = time;
    }
  }
  return with_host_stages(request, std::move(best));
}

std::string to_string(const Plan& plan) {
  constexpr const char* kLetters[] = {"F", "FB", "B"};
  std::string text;
  for (const Stage& stage : plan) {
    if (stage.on_host) continue;
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", kLetters[static_cast<int>(stage.kind)],
                        stage.begin);
    if (stage.end - stage.begin > 1) text += fmt::format("-{}", stage.end - 1);
  }
  return text;
}

}  // namespace rondo
