#include <cmath>

#include "rondo/kernels/attention.h"
#include "rondo/kernels/decoder_ops.h"
#include "rondo/kernels/delta_rule.h"
#include "rondo/kernels/expert_gate.h"
#include "rondo/kernels/expert_linear.h"
#include "rondo/kernels/partial_sums.h"
#include "rondo/kernels/routing.h"
#include "rondo/kernels/short_conv.h"
#include "rondo/tools/bench/kernel_cases.h"

// The model's MLP as 32 experts of an eighth of its width, of which a token uses 8.

namespace rondo::bench {
namespace {

constexpr std::int32_t kExperts = 32;
constexpr std::int32_t kPerToken = 8;

Groups even_groups(Operands& o, std::int64_t copies) {
  return {o.indices(kExperts + 1, copies / kExperts, copies + 1), kExperts, copies,
          static_cast<double>(copies)};
}

ExpertGate gate_of(Operands& o, std::int64_t tokens, std::int64_t width, bool is_clamped) {
  const std::int64_t copies = tokens * kPerToken;
  return {o.dtype,
          is_clamped,
          copies,
          width,
          kExperts,
          o.in(2 * copies * width),
          o.indices(copies, 1, tokens),
          o.indices(copies, 1, kExperts - 1),
          o.floats_in(tokens * kExperts)};
}

}  // namespace

void add_expert_cases(Cases& cases, const Shapes& s) {
  const auto add = [&](const std::string& name, std::function<void(Operands&)> prepare) {
    cases.push_back({name, std::move(prepare)});
  };
  const std::int64_t copies = s.tokens * kPerToken;
  const std::int64_t width = s.intermediate / kPerToken;
  const std::int64_t weights = kExperts * s.hidden * 2 * width;
  const auto ints = [](Operands& o, std::int64_t count) {
    return reinterpret_cast<std::int32_t*>(o.floats_out(count));
  };

  add("ChooseExperts", [=](Operands& o) {
    o.time(ChooseExperts{o.floats_in(s.tokens * kExperts), ints(o, copies), s.tokens, kExperts,
                         kPerToken});
  });
  add("GroupTokens", [=](Operands& o) {
    o.time(GroupTokens{o.indices(copies, 3, kExperts), s.tokens, kExperts, kPerToken,
                       ints(o, kExperts + 1), ints(o, copies), ints(o, copies), ints(o, copies),
                       o.workspace<std::uint8_t>(s.tokens * kExperts)});
  });
  add("SumCopies", [=](Operands& o) {
    o.time(SumCopies{o.dtype, o.in(copies * s.hidden), o.indices(copies, 7919, copies),
                     o.in(s.tokens * s.hidden), o.out(s.tokens * s.hidden), s.tokens, kPerToken,
                     s.hidden});
  });
  add("GroupedMatmul/forward", [=](Operands& o) {
    o.time(GroupedMatmul{o.dtype, even_groups(o, copies), 2 * width, s.hidden,
                         o.in(copies * s.hidden), o.in(weights), true, o.out(copies * 2 * width)});
  });
  add("GroupedMatmul/dx", [=](Operands& o) {
    o.time(GroupedMatmul{o.dtype, even_groups(o, copies), s.hidden, 2 * width,
                         o.in(copies * 2 * width), o.in(weights), false, o.out(copies * s.hidden)});
  });
  add("GroupedGradient", [=](Operands& o) {
    o.time(GroupedGradient{o.dtype, even_groups(o, copies), 2 * width, s.hidden,
                           o.in(copies * 2 * width), o.in(copies * s.hidden), o.sums(weights)});
  });
  add("GroupedRowSums", [=](Operands& o) {
    o.time(GroupedRowSums{o.dtype, even_groups(o, copies), 2 * width, o.in(copies * 2 * width),
                          o.sums(2 * width * kExperts)});
  });
  for (const bool is_clamped : {false, true}) {
    const std::string kind = is_clamped ? "/clamped" : "/plain";
    add("ExpertGateForward" + kind, [=](Operands& o) {
      o.time(ExpertGateForward{gate_of(o, s.tokens, width, is_clamped), o.out(copies * width)});
    });
    add("ExpertGateBackward" + kind, [=](Operands& o) {
      o.time(ExpertGateBackward{gate_of(o, s.tokens, width, is_clamped), o.in(copies * width),
                                o.out(2 * copies * width), o.floats_out(s.tokens * kExperts)});
    });
  }
  for (const WeightFormat format : {WeightFormat::nf4, WeightFormat::mxfp4}) {
    add(format == WeightFormat::nf4 ? "Expand/nf4" : "Expand/mxfp4", [=](Operands& o) {
      const FourBitTensor tensor{format, weights};
      const float* data = o.floats_in(tensor.bytes() / 4);
      o.time(Expand{tensor, reinterpret_cast<const std::uint8_t*>(data), 0, weights, o.dtype,
                    o.out(weights)});
    });
  }

  const auto conv_of = [=](Operands& o, void* y) {
    constexpr std::int64_t kTaps = 4;
    return ShortConv{o.dtype,
                     s.tokens,
                     s.heads.qkv_width(),
                     kTaps,
                     o.indices(s.tokens, 1, s.row),
                     o.in(s.tokens * s.heads.qkv_width()),
                     o.in(kTaps * s.heads.qkv_width()),
                     y};
  };
  add("ShortConv", [=](Operands& o) { o.time(conv_of(o, o.out(s.tokens * s.heads.qkv_width()))); });
  add("ShortConvGradient", [=](Operands& o) {
    const ShortConv op = conv_of(o, o.in(s.tokens * s.heads.qkv_width()));
    o.time(ShortConvGradient{op, o.sums(op.taps * op.width),
                             o.workspace<float>(partial_sums(s.tokens) * op.taps * op.width)});
  });
  // Random gates would make the state grow without bound.
  const auto delta_of = [=](Operands& o) {
    const DeltaHeads heads{s.heads.key_value, s.heads.query, s.heads.size, s.heads.size};
    const std::int64_t gates = s.tokens * heads.value;
    DeltaRule op{o.dtype,
                 s.tokens,
                 s.tokens / s.row,
                 heads,
                 o.in(s.tokens * heads.qkv_width()),
                 o.constants(gates, -0.1F),
                 o.constants(gates, 0.5F),
                 o.indices(s.tokens / s.row + 1, s.row, s.tokens + 1)};
    op.chunk_states = o.floats_in(op.chunk_slots() * heads.state_size());
    op.workspace = o.workspace<float>(op.teams() * op.team_floats());
    return op;
  };
  add("DeltaRuleForward", [=](Operands& o) {
    o.time(DeltaRuleForward{delta_of(o), o.out(s.tokens * s.attended())});
  });
  add("DeltaRuleBackward", [=](Operands& o) {
    const std::int64_t values = s.tokens * s.attended();
    o.time(DeltaRuleBackward{delta_of(o), o.in(values), o.out(2 * values), o.out(values),
                             o.floats_out(s.tokens * s.heads.query),
                             o.floats_out(s.tokens * s.heads.query)});
  });

  add("SinksBackward", [=](Operands& o) {
    const std::int64_t rows = s.tokens * s.heads.query;
    const Attention op{.dtype = o.dtype,
                       .tokens = s.tokens,
                       .heads = s.heads,
                       .log_sum_exp = o.floats_in(rows),
                       .sinks = o.in(s.heads.query)};
    o.time(SinksBackward{{op, nullptr, nullptr, o.floats_in(rows)}, o.sums(s.heads.query)});
  });
  add("CachedAttention", [=](Operands& o) {
    const std::int32_t* last = o.indices(2, s.row - 1, s.row) + 1;
    o.time(CachedAttention{o.dtype, 1, s.heads, 1 / std::sqrt(static_cast<float>(s.heads.size)),
                           INT32_MAX, nullptr, o.in(s.heads.qkv_width()),
                           o.in(s.row * 2 * s.heads.key_value * s.heads.size), last, last,
                           o.out(s.attended())});
  });
}

}  // namespace rondo::bench
