// A checkup in words. Nothing here looks at the machine.

#include <fmt/format.h>

#include <algorithm>

#include "rondo/core/check.h"
#include "rondo/core/say.h"
#include "rondo/tools/doctor/checkup.h"

namespace rondo {
namespace {

constexpr const char* kSimulated = "The cards are simulated, so the rates mean nothing.";
// Eight lanes of PCIe 3, or four of PCIe 4, carry just under this.
constexpr double kNarrowLinkRate = 8e9;
// Leaving cards out must gain more than measurements vary by.
constexpr double kWorthwhileGain = 1.1;
constexpr std::size_t kLabelWidth = 11;
constexpr std::size_t kLineWidth = 100;

using Cards = std::vector<const DeviceCheckup*>;

double matmul_rate(const DeviceCheckup* card) { return card->matmul_rates.at(DType::bf16); }
const CopyRates& link_of(const DeviceCheckup* card) {
  return card->pinned ? *card->pinned : *card->staged;
}

std::string gigabytes(double rate) { return fmt::format("{:.1f} GB/s", rate / 1e9); }
std::string whole(double count) { return with_commas(std::llround(count)); }

// To two figures, which is all that the measurements bear.
std::string roughly(double count) {
  const double unit = std::pow(10, std::floor(std::log10(std::max(count, 10.0))) - 1);
  return whole(std::max(1.0, std::round(count / unit) * unit));
}

std::string devices_flag(const Cards& cards) {
  std::vector<int> indices;
  for (const DeviceCheckup* card : cards) indices.push_back(card->index);
  std::sort(indices.begin(), indices.end());
  return cards.empty() ? "--devices cpu"
                       : fmt::format("--devices cuda:{}", fmt::join(indices, ","));
}

// "0-3,8".
std::string ranges_of(const std::vector<int>& sorted) {
  std::string text;
  for (std::size_t first = 0, last = 0; first < sorted.size(); first = ++last) {
    while (last + 1 < sorted.size() && sorted[last + 1] == sorted[last] + 1) ++last;
    text += fmt::format("{}{}", text.empty() ? "" : ",", sorted[first]);
    if (last > first) text += fmt::format("-{}", sorted[last]);
  }
  return text;
}

class Adviser {
 public:
  explicit Adviser(const Checkup& checkup) : checkup_(checkup) {
    for (const DeviceCheckup& device : checkup.devices) {
      if (device.kind == DeviceKind::cuda && device.problem.empty()) cards_.push_back(&device);
    }
  }

  std::vector<std::string> run() && {
    if (checkup_.is_simulated) advice_.emplace_back(kSimulated);
    unusable_cards();
    processors();
    for (const DeviceCheckup* card : cards_) link(card);
    if (!cards_.empty() && !checkup_.is_simulated) {
      uneven_cards();
      step_size();
    }
    model_size();
    return std::move(advice_);
  }

 private:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    advice_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }

  void unusable_cards() {
    if (checkup_.has_card && !checkup_.cuda_problem.empty()) {
      add("This machine has an NVIDIA card, but it cannot be used: {}. Mend that, or train with "
          "--devices cpu.",
          checkup_.cuda_problem);
    }
    for (const DeviceCheckup& device : checkup_.devices) {
      if (device.kind == DeviceKind::cuda && !device.problem.empty())
        add("{} cannot be used. Until it can, train with {}.", device.name, devices_flag(cards_));
    }
  }

  void processors() {
    const ProcessLimits& limits = checkup_.limits;
    if (checkup_.threads > limits.threads()) {
      add("{} threads share what only {} can run on at once. Use --threads {}.", checkup_.threads,
          limits.threads(), limits.threads());
    }
    if (limits.threads() < limits.processors) {
      add("A cgroup's quota allows {:g} of the {} processors. Raising it would give the optimizer "
          "more threads.",
          *limits.cpu_quota, limits.processors);
    }
    if (!checkup_.simd.starts_with("AVX")) {
      add("The optimizer and the CPU kernels run without AVX2. In a virtual machine, pass the "
          "host's processor type through.");
    }
  }

  void link(const DeviceCheckup* card) {
    const std::vector<Topology::Node>& nodes = checkup_.numa_nodes;
    const auto is_its_own = [&](const Topology::Node& node) {
      return node.index == card->numa_node;
    };
    if (card->numa_node && !nodes.empty() && std::none_of(nodes.begin(), nodes.end(), is_its_own)) {
      add("{} is on NUMA node {}, which this process may not use, so its copies cross nodes. Widen "
          "the process's affinity, or choose other --devices.",
          card->name, *card->numa_node);
    }
    if (!card->pinned) {
      add("The system refuses to pin memory for {}, so weights and gradients are staged. "
          "--host-memory staged does that with no warning.",
          card->name);
    } else if (const double rate = std::min(card->pinned->upload, card->pinned->download);
               rate < kNarrowLinkRate && !checkup_.is_simulated) {
      add("{} copies at only {}. Check that its slot and any riser have 16 PCIe lanes.", card->name,
          gigabytes(rate));
    }
  }

  // Cards take stages in turn, so the slowest sets the pace. Leaves those that are worth using.
  void uneven_cards() {
    std::stable_sort(cards_.begin(), cards_.end(),
                     [](auto* a, auto* b) { return matmul_rate(a) > matmul_rate(b); });
    std::size_t best = cards_.size();
    for (std::size_t count = best - 1; count > 0; --count) {
      if (pace_of(count) > kWorthwhileGain * pace_of(best)) best = count;
    }
    if (best == cards_.size()) return;
    const double gain = pace_of(best) / pace_of(cards_.size());
    cards_.resize(best);
    add("Cards take stages in turn, so the slowest sets the pace. {} should be {:.1f} times as "
        "fast "
        "as all of them.",
        devices_flag(cards_), gain);
  }

  double pace_of(std::size_t fastest_cards) const {
    return static_cast<double>(fastest_cards) * matmul_rate(cards_[fastest_cards - 1]);
  }

  // Both sizes hold for any model, since the work on either side grows with its parameters.
  void step_size() {
    double links = 0;
    double slowest_link = link_of(cards_.front()).both;
    for (const DeviceCheckup* card : cards_) {
      links += 2 * link_of(card).both;
      slowest_link = std::min(slowest_link, link_of(card).both);
    }
    const double share = checkup_.host_memory_rate / links;
    if (share < 1) {
      add("The links can carry {} in all, but host memory sustains {} on {} threads. More memory "
          "channels or --threads would help small steps.",
          gigabytes(links), gigabytes(checkup_.host_memory_rate), checkup_.threads);
    }
    // Forward, a 16-bit weight is 2 bytes to upload, and 2 FLOPs for each token.
    add("A step needs about {} tokens for its arithmetic to hide the weights' uploads. Below that, "
        "raise --batch-size.",
        roughly(matmul_rate(cards_.back()) / (slowest_link * std::min(share, 1.0))));
    // In all, it is 6 FLOPs for each token, and one update.
    const double tokens = pace_of(cards_.size()) / 6 / checkup_.optimizer_rate;
    add("An update takes as long as the arithmetic of {} tokens. With steps of under {} tokens it "
        "is "
        "over a tenth of the time: --update async runs it beside the next step.",
        roughly(tokens), roughly(9 * tokens));
  }

  void model_size() {
    const bool has_cards = !cards_.empty();
    const double bytes_each = has_cards ? 14 : 16;
    add("The available RAM holds the state of at most {} million parameters in {}, before "
        "activations, with AdamW and fp32 moments. `rondo plan --model M` says whether a run fits.",
        roughly(static_cast<double>(checkup_.available_memory) / bytes_each / 1e6),
        has_cards ? "bf16" : "fp32");
  }

  const Checkup& checkup_;
  Cards cards_;
  std::vector<std::string> advice_;
};

// Breaks long text at spaces.
void add_line(std::string& out, std::string_view label, std::string_view text) {
  constexpr std::size_t kRoom = kLineWidth - kLabelWidth;
  while (!text.empty()) {
    const std::size_t end =
        text.size() > kRoom ? std::min(text.rfind(' ', kRoom), text.size()) : text.size();
    out += fmt::format("{:{}}{}\n", std::exchange(label, ""), kLabelWidth, text.substr(0, end));
    text.remove_prefix(std::min(end + 1, text.size()));
  }
}

void add_host(std::string& out, const Checkup& checkup) {
  const ProcessLimits& limits = checkup.limits;
  add_line(out, "processor", fmt::format("{}, using {}", checkup.processor, checkup.simd));
  add_line(out, "threads",
           fmt::format("{}, with {} processors in the affinity and {}", checkup.threads,
                       limits.processors,
                       limits.cpu_quota ? fmt::format("a cgroup quota of {:g}", *limits.cpu_quota)
                                        : "no cgroup quota"));
  add_line(
      out, "memory",
      fmt::format(
          "{} available, with {}; {} read and written", format_bytes(checkup.available_memory),
          limits.memory ? "a cgroup limit of " + format_bytes(*limits.memory) : "no cgroup limit",
          gigabytes(checkup.host_memory_rate)));
  std::string_view label = "NUMA";
  for (const Topology::Node& node : checkup.numa_nodes) {
    add_line(out, std::exchange(label, ""),
             fmt::format("node {}: processors {}", node.index, ranges_of(node.processors)));
  }
  add_line(
      out, "pinning",
      "ulimit -l is " + (limits.locked_memory ? format_bytes(*limits.locked_memory) : "unlimited"));
  add_line(
      out, "optimizer",
      fmt::format("{} million parameters/s (AdamW, bf16)", whole(checkup.optimizer_rate / 1e6)));
  if (!checkup.cuda_problem.empty()) add_line(out, "CUDA", checkup.cuda_problem);
}

void add_device(std::string& out, const DeviceCheckup& device) {
  out += '\n' + device.name;
  if (device.memory > 0) out += fmt::format(", {} usable", format_bytes(device.memory));
  if (device.numa_node) out += fmt::format(", on NUMA node {}", *device.numa_node);
  out += '\n';
  if (!device.problem.empty()) return add_line(out, "  unusable", device.problem);
  std::vector<std::string> rates;
  rates.reserve(device.matmul_rates.size());
  for (const auto& [dtype, rate] : device.matmul_rates)
    rates.push_back(fmt::format("{} {:.4g}", to_string(dtype), rate / 1e12));
  add_line(out, "  matmul", fmt::format("{} TFLOP/s", fmt::join(rates, ", ")));
  if (device.fp16_accumulation_rate) {
    add_line(out, "",
             fmt::format("{:.4g} TFLOP/s with --fp16-accumulation",
                         *device.fp16_accumulation_rate / 1e12));
  }
  const auto copies = [&](const char* label, const std::optional<CopyRates>& found) {
    if (!found) return;
    add_line(out, label,
             fmt::format("up {}, down {}; both at once, {} each", gigabytes(found->upload),
                         gigabytes(found->download), gigabytes(found->both)));
  };
  if (device.staged && !device.pinned) add_line(out, "  pinned", "refused by the system");
  copies("  pinned", device.pinned);
  copies("  staged", device.staged);
  copies("  copies", device.plain);
}

}  // namespace

std::vector<std::string> advise(const Checkup& checkup) { return Adviser(checkup).run(); }

std::string to_string(const Checkup& checkup) {
  std::string out;
  add_host(out, checkup);
  for (const DeviceCheckup& device : checkup.devices) add_device(out, device);
  out += '\n';
  std::string_view label = "advice   -";
  for (const std::string& advice : advise(checkup))
    add_line(out, std::exchange(label, "         -"), advice);
  return out;
}

}  // namespace rondo
