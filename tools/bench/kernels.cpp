// Every kernel at a real model's shapes, against its roofline. See kUsage.

#include <benchmark/benchmark.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>

#include "rondo/core/check.h"
#include "rondo/core/elementwise.h"
#include "rondo/kernels/arithmetic.h"
#include "rondo/kernels/attention.h"
#include "rondo/kernels/cross_entropy.h"
#include "rondo/kernels/embedding.h"
#include "rondo/kernels/gradient_norm.h"
#include "rondo/kernels/linear.h"
#include "rondo/kernels/matmul.h"
#include "rondo/kernels/partial_sums.h"
#include "rondo/kernels/qk_norm_rope.h"
#include "rondo/kernels/rms_norm.h"
#include "rondo/kernels/slice.h"
#include "rondo/kernels/swiglu.h"
#include "rondo/tools/bench/kernel_cases.h"

namespace rondo::bench {
namespace {

constexpr std::string_view kUsage =
    R"(usage: bench_kernels [OPTION...] [--benchmark_filter=REGEX] [--benchmark_...]
Times every kernel. `roof%` is the least time that its bytes and FLOPs allow, at the rates measured
in this run, over its median time.
  --device cpu|cuda[:N]   default cpu
  --dtype bf16|fp16|fp32  default fp32 on the CPU, bf16 on a GPU
  --model NAME            Qwen3-0.6B (the CPU's default), Qwen3-1.7B (a GPU's), Qwen3-4B, or tiny
  --row N                 tokens in a sequence: 512 on the CPU, 2048 on a GPU
  --rows N                sequences in the micro-batch: 1 on the CPU, 2 on a GPU
  --threads N
  --warm                  reuses one set of operands, and sets it against the cache that holds it.
                          By default so many sets take turns that each comes from memory.
)";

constexpr Model kModels[] = {{"Qwen3-0.6B", 1024, 3072, {16, 8, 128}, 151936},
                             {"Qwen3-1.7B", 2048, 6144, {16, 8, 128}, 151936},
                             {"Qwen3-4B", 2560, 9728, {32, 8, 128}, 151936},
                             {"tiny", 64, 128, {2, 1, 64}, 512}};

// The three products of a linear layer.
void add_products(Cases& cases, const std::string& layer, std::int64_t rows, std::int64_t in,
                  std::int64_t out) {
  cases.push_back({"Matmul/" + layer + "/forward", [=](Operands& o) {
                     o.time(Matmul{o.dtype, rows, out, in, MatrixOperand{o.in(rows * in), in},
                                   MatrixOperand{o.in(out * in), in, true}, o.out(rows * out), out,
                                   o.dtype});
                   }});
  cases.push_back({"Matmul/" + layer + "/dx", [=](Operands& o) {
                     o.time(Matmul{o.dtype, rows, in, out, MatrixOperand{o.in(rows * out), out},
                                   MatrixOperand{o.in(out * in), in}, o.out(rows * in), in,
                                   o.dtype});
                   }});
  cases.push_back({"Matmul/" + layer + "/dweight", [=](Operands& o) {
                     o.time(Matmul{o.dtype, out, in, rows,
                                   MatrixOperand{o.in(rows * out), out, true},
                                   MatrixOperand{o.in(rows * in), in}, o.sums(out * in), in,
                                   DType::fp32, /*accumulate=*/true});
                   }});
}

Attention attention_of(Operands& o, const Shapes& s, bool writes) {
  const std::int64_t sequences = s.tokens / s.row;
  const std::int64_t rows = s.tokens * s.heads.query;
  return {o.dtype,
          s.tokens,
          sequences,
          s.row,
          s.heads,
          1 / std::sqrt(static_cast<float>(s.heads.size)),
          o.in(s.tokens * s.heads.qkv_width()),
          o.indices(sequences + 1, s.row, s.tokens + 1),
          writes ? o.out(rows * s.heads.size) : o.in(rows * s.heads.size),
          writes ? o.floats_out(rows) : o.floats_in(rows)};
}

QkNormRope rope_of(Operands& o, const Shapes& s) {
  QkNormRope op{o.dtype,
                s.tokens,
                s.heads,
                o.indices(s.tokens, 1, s.row),
                o.in(s.heads.size),
                o.in(s.heads.size),
                1e-6F,
                1};
  for (int i = 0; i < s.heads.size / 2; ++i)
    op.inverse_frequencies[i] = std::pow(1e6F, -2.0F * i / s.heads.size);
  return op;
}

// The kernels of a decoder block, but for its products.
void add_block(Cases& cases, const Shapes& s) {
  const auto add = [&](const char* name, auto prepare) { cases.push_back({name, prepare}); };
  const std::int64_t stream = s.tokens * s.hidden;
  const std::int64_t qkv = s.tokens * s.heads.qkv_width();
  const std::int64_t gated = s.tokens * s.intermediate;
  add("AttentionForward", [=](Operands& o) { o.time(AttentionForward{attention_of(o, s, true)}); });
  add("AttentionBackward", [=](Operands& o) {
    const Attention op = attention_of(o, s, false);
    launch(AttentionForward{op});
    o.time(AttentionBackward{op, o.in(s.tokens * s.attended()), o.out(qkv),
                             o.workspace<float>(s.tokens * s.heads.query)});
  });
  add("QkNormRopeForward", [=](Operands& o) {
    o.time(QkNormRopeForward{rope_of(o, s), o.in(qkv), o.out(qkv)});
  });
  add("QkNormRopeBackward", [=](Operands& o) {
    o.time(QkNormRopeBackward{rope_of(o, s), o.in(qkv), o.in(qkv), o.out(qkv), o.sums(s.heads.size),
                              o.sums(s.heads.size),
                              o.workspace<float>(partial_sums(s.tokens) * 2 * s.heads.size)});
    o.work.read -= s.tokens * s.heads.key_value * s.heads.size * size_of(o.dtype);  // the values
  });
  add("RmsNormForward/plain", [=](Operands& o) {
    o.time(RmsNormForward{o.dtype, o.in(stream), nullptr, o.in(s.hidden), nullptr, o.out(stream),
                          o.floats_out(s.tokens), s.tokens, s.hidden, 1e-6F});
  });
  add("RmsNormForward/residual", [=](Operands& o) {
    o.time(RmsNormForward{o.dtype, o.in(stream), o.in(stream), o.in(s.hidden), o.out(stream),
                          o.out(stream), o.floats_out(s.tokens), s.tokens, s.hidden, 1e-6F});
  });
  add("RmsNormBackward", [=](Operands& o) {
    o.time(RmsNormBackward{o.dtype, o.in(stream), o.in(s.hidden), o.floats_in(s.tokens),
                           o.in(stream), o.in(stream), o.out(stream), o.sums(s.hidden),
                           o.workspace<float>(partial_sums(s.tokens) * s.hidden), s.tokens,
                           s.hidden});
  });
  add("SwigluForward", [=](Operands& o) {
    o.time(SwigluForward{o.dtype, o.in(2 * gated), o.out(gated), s.tokens, s.intermediate});
  });
  add("SwigluBackward", [=](Operands& o) {
    o.time(SwigluBackward{o.dtype, o.in(2 * gated), o.in(gated), o.out(2 * gated), s.tokens,
                          s.intermediate});
  });
  const std::int64_t width = s.heads.qkv_width();
  add("BiasForward", [=](Operands& o) {
    o.time(BiasForward{o.dtype, o.in(width), o.out(qkv), s.tokens, width});
  });
  add("BiasBackward", [=](Operands& o) {
    o.time(BiasBackward{o.dtype, o.in(qkv), o.sums(width),
                        o.workspace<float>(partial_sums(s.tokens) * width), s.tokens, width});
  });
  const std::int64_t weights = 2 * s.intermediate * s.hidden;
  add("FinishGradient", [=](Operands& o) {
    float* sum = o.floats_in(weights);
    o.time(FinishGradient{sum, o.dtype, o.dtype == DType::fp32 ? sum : o.out(weights),
                          o.workspace<double>(FinishGradient::partial_count(weights)),
                          o.workspace<double>(1), weights});
  });
}

// The embedding and the loss. A table has only the rows that are used, in a scattered order.
void add_ends(Cases& cases, const Shapes& s) {
  const auto add = [&](const char* name, auto prepare) { cases.push_back({name, prepare}); };
  constexpr std::int64_t kPrime = 7919;
  const std::int64_t stream = s.tokens * s.hidden;
  const auto ids = [=](Operands& o) { return o.indices(s.tokens, kPrime, s.tokens); };
  add("GatherRows", [=](Operands& o) {
    o.time(GatherRows{o.dtype, o.in(stream), ids(o), o.out(stream), s.tokens, s.tokens, s.hidden});
  });
  add("ScatterRows", [=](Operands& o) {
    o.time(ScatterRows{o.dtype, o.in(stream), ids(o), o.out(stream), s.tokens, s.tokens, s.hidden});
  });
  add("EmbeddingBackward", [=](Operands& o) {
    o.time(EmbeddingBackward{o.dtype, o.in(stream), ids(o), o.sums(stream), s.tokens, s.tokens,
                             s.hidden});
  });
  for (const bool gradient : {false, true}) {
    add(gradient ? "CrossEntropyRows/gradient" : "CrossEntropyRows/loss", [=](Operands& o) {
      const std::int64_t rows = s.logit_rows();
      o.time(CrossEntropyRows{o.dtype,
                              gradient ? o.in_out(rows * s.vocabulary) : o.in(rows * s.vocabulary),
                              o.indices(rows, kPrime, s.vocabulary), o.floats_out(rows), rows,
                              s.vocabulary, s.vocabulary, gradient, 1, nullptr});
    });
  }
  add("TotalLoss", [=](Operands& o) {
    o.time(TotalLoss{o.floats_in(s.tokens), o.floats_out(1), s.tokens, 1});
  });
}

// On tensors of the residual stream's size.
void add_elementwise(Cases& cases, const Shapes& s) {
  const auto add = [&](const char* name, auto prepare) { cases.push_back({name, prepare}); };
  const std::int64_t count = s.tokens * s.hidden;
  add("Fill", [=](Operands& o) { o.time(Fill{o.dtype, o.out(count), 1, count}); });
  add("Cast", [=](Operands& o) {
    o.time(Cast{DType::fp32, o.floats_in(count), o.dtype, o.out(count), count});
  });
  add("Sum", [=](Operands& o) {
    o.time(Sum{o.dtype, o.in(count), o.in(count), o.dtype, o.out(count), count});
  });
  add("DropElements", [=](Operands& o) {
    o.time(DropElements{o.dtype, o.in(count), o.out(count), count, RandomKey(), 1U << 31, 2});
  });
  add("SumElements", [=](Operands& o) {
    o.time(SumElements{o.dtype, o.in(count), o.workspace<double>(SumElements::partial_count(count)),
                       o.floats_out(1), count, 1});
  });
  add("SpreadElement", [=](Operands& o) {
    o.time(SpreadElement{o.dtype, o.floats_in(1), o.out(count), count, 1});
  });
  add("CopyRows", [=](Operands& o) {
    const std::int64_t width = s.hidden * static_cast<std::int64_t>(size_of(o.dtype));
    o.time(CopyRows{static_cast<std::byte*>(o.in(count)), width,
                    static_cast<std::byte*>(o.out(count)), width, s.tokens, width});
  });
}

Cases cases_of(const Shapes& s) {
  Cases cases;
  add_products(cases, "qkv", s.tokens, s.hidden, s.heads.qkv_width());
  add_products(cases, "out", s.tokens, s.attended(), s.hidden);
  add_products(cases, "gate_up", s.tokens, s.hidden, 2 * s.intermediate);
  add_products(cases, "down", s.tokens, s.intermediate, s.hidden);
  add_products(cases, "head", s.logit_rows(), s.hidden, s.vocabulary);
  add_block(cases, s);
  add_expert_cases(cases, s);
  add_ends(cases, s);
  add_elementwise(cases, s);
  add_op_cases(cases, s);
  add_layer_cases(cases, s);
  return cases;
}

// Keeps a case's operands while Google Benchmark looks for the number of iterations.
class Runner {
 public:
  Runner(const RigOptions& options, bool is_warm) : rig(options), is_warm_(is_warm) {}

  void run(const Case& next, benchmark::State& state) {
    if (prepared_ != &next) prepare(next);
    std::vector<double> times;
    while (state.KeepRunningBatch(batch_)) {
      const double seconds = time_batch(batch_);
      state.SetIterationTime(seconds);
      times.push_back(seconds / batch_);
    }
    const double seconds = median(times);
    const Work& work = sets_[0].work;
    state.counters["median_us"] = seconds * 1e6;
    state.counters["GB/s"] = (work.read + work.written) / seconds / 1e9;
    state.counters["GFLOP/s"] = work.flops / seconds / 1e9;
    state.counters["roof%"] = 100 * least_seconds_ / seconds;
  }

  Rig rig;

 private:
  void prepare(const Case& next) {
    constexpr std::size_t kMostSets = 512;
    constexpr double kBatchSeconds = 2e-3;  // long enough to hide the first launch's latency
    sets_.clear();
    std::size_t bytes = 0;
    do {
      next.prepare(sets_.emplace_back(rig));
      bytes += sets_.back().bytes;
    } while (!is_warm_ && bytes < rig.bytes_beyond_caches() && sets_.size() < kMostSets);
    least_seconds_ = rig.least_seconds(sets_[0].work, bytes);
    turn_ = 0;
    double seconds = time_batch(1);  // loads the kernel
    if (seconds < 100 * kBatchSeconds) seconds = time_batch(1);
    batch_ = static_cast<int>(std::clamp(kBatchSeconds / seconds, 1.0, 200.0));
    prepared_ = &next;
  }

  double time_batch(int launches) {
    return rig.seconds_of([&] {
      for (int i = 0; i < launches; ++i) sets_[turn_++ % sets_.size()].queue();
    });
  }

  bool is_warm_;
  const Case* prepared_ = nullptr;
  std::vector<Operands> sets_;
  double least_seconds_ = 0;
  std::size_t turn_ = 0;
  int batch_ = 1;
};

struct Options {
  RigOptions rig;
  Shapes shapes;
  bool is_warm;
};

Options parse(std::span<char*> arguments) {
  std::map<std::string_view, std::string_view> given;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view flag = arguments[i];
    RONDO_CHECK(flag == "--warm" || i + 1 < arguments.size(),
                "{} is unknown, or lacks its value. Try --help.", flag);
    given[flag] = flag == "--warm" ? "yes" : arguments[++i];
  }
  const auto take = [&](std::string_view flag, std::string_view otherwise) {
    const auto entry = given.extract(flag);
    return entry ? entry.mapped() : otherwise;
  };
  const auto number = [&](std::string_view flag, int otherwise) {
    if (!given.contains(flag)) return otherwise;
    const std::string_view text = take(flag, "");
    int value = 0;
    RONDO_CHECK(std::from_chars(text.begin(), text.end(), value).ptr == text.end() && value > 0,
                "{} takes a positive number, not {}", flag, text);
    return value;
  };

  Options options{.rig = {.device = std::string(take("--device", "cpu"))}};
  const bool is_card = options.rig.device.starts_with("cuda");
  RONDO_CHECK(is_card || options.rig.device == "cpu", "--device takes cpu, cuda or cuda:N, not {}",
              options.rig.device);
  const std::string_view dtype = take("--dtype", is_card ? "bf16" : "fp32");
  RONDO_CHECK(dtype == "bf16" || dtype == "fp16" || dtype == "fp32",
              "--dtype takes bf16, fp16 or fp32, not {}", dtype);
  options.rig.dtype = dtype == "bf16" ? DType::bf16 : dtype == "fp16" ? DType::fp16 : DType::fp32;
  options.rig.threads = number("--threads", 0);

  const char* simulated = std::getenv("CUDASIM");
  const std::string_view usual = is_card ? "Qwen3-1.7B" : "Qwen3-0.6B";
  const std::string_view name = take("--model", simulated && *simulated == '1' ? "tiny" : usual);
  const Model* model = std::find_if(std::begin(kModels), std::end(kModels),
                                    [&](const Model& known) { return known.name == name; });
  RONDO_CHECK(model != std::end(kModels), "there is no --model {}. Try --help.", name);
  options.rig.is_tiny = name == "tiny";
  const std::int64_t row = number("--row", options.rig.is_tiny ? 16 : is_card ? 2048 : 512);
  options.shapes = {*model, row, row * number("--rows", is_card ? 2 : 1)};
  options.is_warm = !take("--warm", "").empty();
  RONDO_CHECK(given.empty(), "{} is unknown. Try --help.", given.begin()->first);
  return options;
}

void run(const Options& options) {
  Runner runner(options.rig, options.is_warm);
  Rig& rig = runner.rig;
  const Rig::Bandwidth memory = rig.bandwidth(rig.bytes_beyond_caches());
  const auto note = [](const char* key, const auto& value) {
    benchmark::AddCustomContext(key, fmt::format("{}", value));
  };
  note("device", rig.device().name());
  note("dtype", to_string(rig.dtype()));
  const Shapes& s = options.shapes;
  note("model", s.name);
  note("sizes", fmt::format("{} {} {} {} {} {}", s.hidden, s.intermediate, s.heads.query,
                            s.heads.key_value, s.heads.size, s.vocabulary));
  note("row", s.row);
  note("tokens", s.tokens);
  note("operands", options.is_warm ? "warm" : "cold");
  note("roof_read_GB/s", fmt::format("{:.4g}", memory.read / 1e9));
  note("roof_GB/s", fmt::format("{:.4g}", memory.total / 1e9));
  note("roof_GFLOP/s", fmt::format("{:.6g}", rig.peak_flops() / 1e9));
  const Cases cases = cases_of(s);
  for (const Case& one : cases) {
    benchmark::RegisterBenchmark(one.name.c_str(),
                                 [&](benchmark::State& state) { runner.run(one, state); })
        ->UseManualTime()
        ->Unit(benchmark::kMicrosecond);
  }
  RONDO_CHECK(benchmark::RunSpecifiedBenchmarks() > 0, "--benchmark_filter matches no kernel");
}

}  // namespace
}  // namespace rondo::bench

int main(int argc, char** argv) {
  // A default, which a later flag overrides.
  std::string tabular = "--benchmark_counters_tabular=true";
  std::vector<char*> arguments(argv, argv + argc);
  arguments.insert(arguments.begin() + 1, tabular.data());
  int count = argc + 1;
  benchmark::Initialize(&count, arguments.data(), [] {
    fmt::print("{}\n", rondo::bench::kUsage);
    benchmark::PrintDefaultHelp();
  });
  try {
    rondo::bench::run(rondo::bench::parse(std::span(arguments).subspan(1, count - 1)));
  } catch (const std::exception& error) {
    fmt::print(stderr, "bench_kernels: {}\n", error.what());
    return dynamic_cast<const rondo::InputError*>(&error) != nullptr ? 2 : 1;
  }
}
