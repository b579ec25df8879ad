#include "rondo/tools/report/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "rondo/core/check.h"
#include "rondo/core/disk.h"
#include "rondo/core/say.h"
#include "rondo/tools/report/bottleneck.h"
#include "rondo/tools/report/charts.h"
#include "rondo/tools/report/html.h"
#include "rondo/tools/report/style.h"

namespace rondo {
namespace report {
namespace {

using Runs = std::vector<StoredRun>;

struct Metric {
  const char* key;
  const char* title;
  bool is_from_zero = true;
  double unit = 1;
};

constexpr Metric kCharted[] = {{"loss", "Loss", false},
                               {"eval_loss", "Evaluation loss", false},
                               {"eval_accuracy", "Evaluation accuracy", false},
                               {"reward_margin", "Reward margin"},
                               {"reward_accuracy", "Reward accuracy"},
                               {"eval_reward_margin", "Evaluation reward margin"},
                               {"eval_reward_accuracy", "Evaluation reward accuracy"},
                               {"aux_loss", "Balancing loss", false},
                               {"lr", "Learning rate"},
                               {"grad_norm", "Gradient norm"},
                               {"loss_scale", "Loss scale"},
                               {"tokens_per_second", "Tokens/s"},
                               {"images_per_second", "Images/s"},
                               {"host_bytes", "Host memory, GiB", true, 0x1p30},
                               {"device_bytes", "Device memory, peak GiB", true, 0x1p30}};

std::span<const Point> points_of(const StoredRun& run, const std::string& key) {
  const auto found = run.series.find(key);
  // A run on images has their number under both names.
  const bool is_stand_in = key.starts_with("tokens") && run.series.contains("images");
  return found == run.series.end() || is_stand_in ? std::span<const Point>() : found->second;
}

std::string heading_of(const Runs& runs, std::size_t index) {
  return fmt::format(R"(<i class="c{}"></i>{})", index % kColors, escaped(runs[index].name));
}

class Table {
 public:
  explicit Table(const Runs& runs) : runs_(runs) {
    if (runs.size() == 1) return;
    for (std::size_t i = 0; i < runs.size(); ++i)
      rows_ += "<td><b>" + heading_of(runs, i) + "</b></td>";
    rows_ = "<tr><td></td>" + rows_ + "</tr>\n";
  }

  // One that is empty for every run is left out.
  void add(std::string_view name, const std::function<std::string(const StoredRun&)>& text_of,
           bool marks_differences = false) {
    std::vector<std::string> cells;
    for (const StoredRun& run : runs_) cells.push_back(escaped(text_of(run)));
    const bool are_same = std::ranges::count(cells, cells.front()) == std::ssize(cells);
    if (are_same && cells.front().empty()) return;
    rows_ += fmt::format("<tr{}><th scope=\"row\">{}</th><td>{}</td></tr>\n",
                         marks_differences && !are_same ? " class=\"differs\"" : "", escaped(name),
                         fmt::join(cells, "</td><td>"));
  }

  std::string html() const { return "<div class=\"table\"><table>\n" + rows_ + "</table></div>\n"; }

 private:
  const Runs& runs_;
  std::string rows_;
};

std::string text_of(const Json& value) {
  return value.is_null() ? "" : value.is_string() ? value.get<std::string>() : value.dump();
}

std::string progress_of(const StoredRun& run) {
  const Json total = run.settings.value("steps", Json());
  const std::string skipped =
      run.skipped_steps > 0 ? fmt::format(", {} skipped", run.skipped_steps) : "";
  if (total == run.steps) return fmt::format("All {}{}", with_commas(run.steps), skipped);
  return fmt::format("{} of {}{}", with_commas(run.steps),
                     total.is_number_unsigned() ? with_commas(total) : text_of(total), skipped);
}

std::string summary_of(const Runs& runs) {
  using Points = std::span<const Point>;
  Table table(runs);
  const auto add = [&](const char* name, const char* key,
                       const std::function<std::string(Points)>& describe) {
    table.add(name, [&](const StoredRun& run) {
      return points_of(run, key).empty() ? "" : describe(points_of(run, key));
    });
  };
  const auto change = [](Points all) {
    return fmt::format("{:.4f} → {:.4f}", all.front().value, all.back().value);
  };
  const auto median = [](Points all) {
    std::vector<Point> sorted(all.begin(), all.end());
    std::ranges::sort(sorted, {}, &Point::value);
    return fmt::format("{:.1f}", sorted[sorted.size() / 2].value);
  };
  const auto peak = [](Points all) {
    return format_bytes(static_cast<std::uint64_t>(
        std::clamp(std::ranges::max(all, {}, &Point::value).value, 0.0, 0x1p62)));
  };
  table.add("Model",
            [](const StoredRun& run) { return text_of(run.settings.value("model", Json())); });
  table.add("Steps", progress_of);
  add("Loss", "loss", change);
  add("Evaluation loss", "eval_loss", [&](Points all) {
    const Point best = std::ranges::min(all, {}, &Point::value);
    return change(all) + (best.step == all.back().step
                              ? ""
                              : fmt::format("; lowest {:.4f}, at step {}", best.value, best.step));
  });
  add("Evaluation accuracy", "eval_accuracy", change);
  add("Median tokens/s", "tokens_per_second", median);
  add("Median images/s", "images_per_second", median);
  add("Host memory", "host_bytes", peak);
  add("Device memory", "device_bytes", peak);
  return table.html();
}

std::string charts_of(const Runs& runs) {
  std::string charts;
  for (const Metric& metric : kCharted) {
    std::vector<Line> lines;
    for (std::size_t i = 0; i < runs.size(); ++i) {
      if (const auto points = points_of(runs[i], metric.key); !points.empty())
        lines.push_back({runs[i].name, i, points});
    }
    if (!lines.empty()) charts += line_chart(metric.title, lines, metric.unit, metric.is_from_zero);
  }
  return charts.empty() ? "<p>No step has ended yet.</p>\n"
                        : "<div class=\"charts\">\n" + charts + "</div>\n";
}

std::string with_code(const std::string& advice) {
  std::string html;
  bool is_code = false;
  for (const char letter : escaped(advice)) {
    is_code ^= letter == '`';
    html += letter != '`' ? std::string(1, letter) : is_code ? "<code>" : "</code>";
  }
  return html;
}

std::string speed_of(const StepTimeline& timeline, const Bottleneck& found) {
  std::string html = "<p>" + escaped(found.finding) + "</p>\n<ul>";
  for (const std::string& advice : found.advice) html += "<li>" + with_code(advice) + "</li>";
  html += "</ul>\n<p class=\"legend\">";
  for (int limit = 0; limit < kLimits; ++limit) {
    if (found.shares[limit] >= 0.005)
      html += fmt::format("<span>{} {:.0f}%</span> ", escaped(name_of(static_cast<Limit>(limit))),
                          100 * found.shares[limit]);
  }
  return html + "</p>\n" + timeline_chart(timeline);
}

std::string settings_of(const Runs& runs) {
  Json keys = Json::object();
  for (const StoredRun& run : runs) keys.update(run.settings);
  Table table(runs);
  for (const auto& entry : keys.items())
    table.add(
        entry.key(),
        [&](const StoredRun& run) { return text_of(run.settings.value(entry.key(), Json())); },
        /*marks_differences=*/true);
  return table.html();
}

std::string page_of(const Runs& runs, std::vector<std::string>& findings) {
  std::string speeds;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const StoredRun& run = runs[i];
    if (runs.size() > 1) speeds += "<h3>" + heading_of(runs, i) + "</h3>\n";
    if (!run.timeline) {
      speeds += "<p>No step has been timed yet.</p>\n";
      continue;
    }
    const Bottleneck found = find_bottleneck(*run.timeline, run.settings);
    speeds += speed_of(*run.timeline, found);
    findings.push_back(
        fmt::format("{}: {} {}", run.name, found.finding, fmt::join(found.advice, " ")));
  }
  const std::string title =
      runs.size() == 1 ? escaped(runs.front().name) : fmt::format("{} runs", runs.size());
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Rondo: {0}</title>
<style>{1}</style>
<h1>{0}</h1>
{2}<h2>Step by step</h2>
{3}<h2>What limits the speed</h2>
{4}<h2>Settings</h2>
{5}</html>
)",
                     title, kStyle, summary_of(runs), charts_of(runs), speeds, settings_of(runs));
}

}  // namespace
}  // namespace report

ReportResult write_report(const ReportOptions& options, const Log& log) {
  RONDO_CHECK(!options.runs.empty(), "give a run's folder");
  RONDO_CHECK(options.out.empty() || options.out.extension() == ".html",
              "--out is '{}': expected a file whose name ends in .html", options.out.string());
  report::Runs runs;
  for (const std::filesystem::path& folder : options.runs)
    runs.push_back(report::read_run(folder, log));
  ReportResult result{options.out.empty() ? options.runs.front() / "report.html" : options.out};
  const std::string page = report::page_of(runs, result.findings);
  try {
    replace_file(result.page, page);
  } catch (const Error& error) {
    fail("{}. Choose another file with --out.", error.what());
  }
  return result;
}

}  // namespace rondo
