#include "rondo/tools/report/charts.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "rondo/tools/report/html.h"

namespace rondo::report {
namespace {

// From values to pixels.
class Axis {
 public:
  Axis(double first_pixel, double last_pixel)
      : first_pixel_(first_pixel), last_pixel_(last_pixel) {}

  void include(double value) {
    low_ = std::min(low_, value);
    high_ = std::max(high_, value);
  }

  // Widens a range that is next to nothing, and returns round values within it.
  std::vector<double> settle(double least_gap = 0) {
    if (high_ - low_ <= 1e-4 * std::abs(high_) + 1e-30) {
      const double margin = std::max(least_gap, std::abs(high_) > 1e-30 ? std::abs(high_) / 10 : 1);
      low_ -= margin;
      high_ += margin;
    }
    const double rough = std::max((high_ - low_) / 6, least_gap);
    const double power = std::pow(10, std::floor(std::log10(rough)));
    const double gap = power * (rough > 5 * power   ? 10
                                : rough > 2 * power ? 5
                                : rough > power     ? 2
                                                    : 1);
    std::vector<double> ticks;
    for (auto i = std::llround(std::ceil(low_ / gap)); static_cast<double>(i) * gap <= high_; ++i)
      ticks.push_back(static_cast<double>(i) * gap);
    return ticks;
  }

  double operator()(double value) const {
    return first_pixel_ + (value - low_) / (high_ - low_) * (last_pixel_ - first_pixel_);
  }

 private:
  double first_pixel_, last_pixel_;
  double low_ = HUGE_VAL, high_ = -HUGE_VAL;
};

std::string label(double x, double y, const char* anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     escaped(text));
}

std::string grid_line(double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<path class="grid" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)", x1, y1, x2, y2);
}

std::string svg(int width, int height, std::string_view title, const std::string& body) {
  return fmt::format(R"(<svg viewBox="0 0 {} {}" role="img" aria-label="{}">{}</svg>)", width,
                     height, escaped(title), body);
}

std::string draw(const Line& line, const Axis& x, const Axis& y, double unit) {
  constexpr std::size_t kMostPoints = 240, kMostDots = 40;
  const std::size_t each = (line.points.size() + kMostPoints - 1) / kMostPoints;
  std::string mean, upper, lower, dots;
  for (std::size_t first = 0; first < line.points.size(); first += each) {
    const auto group = line.points.subspan(first, std::min(each, line.points.size() - first));
    const auto [least, most] = std::ranges::minmax(group, {}, &Point::value);
    double sum = 0;
    for (const Point& point : group) sum += point.value;
    const double value = sum / static_cast<double>(group.size()) / unit;
    const double at = x((group.front().step + group.back().step) / 2);
    mean += fmt::format("{:.1f},{:.1f} ", at, y(value));
    upper += fmt::format("{:.1f},{:.1f} ", at, y(most.value / unit));
    lower.insert(0, fmt::format("{:.1f},{:.1f} ", at, y(least.value / unit)));
    if (line.points.size() > kMostDots) continue;
    dots += fmt::format(
        R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.5"><title>step {}: {:.6g}</title></circle>)", at,
        y(value), group.front().step, value);
  }
  const std::string band = each > 1 ? fmt::format(R"(<polygon points="{}{}"/>)", upper, lower) : "";
  return fmt::format(R"(<g class="c{}{}"><title>{}</title>{}<polyline points="{}"/>{}</g>)",
                     line.color % kColors, line.color >= kColors ? " dashed" : "",
                     escaped(line.name), band, mean, dots);
}

struct Kind {
  std::size_t color;
  const char* name;
  auto operator<=>(const Kind& other) const { return color <=> other.color; }
};

Kind kind_of(const std::string& activity) {
  if (activity == "forward") return {0, "forward"};
  if (activity == "backward") return {1, "backward"};
  if (activity == "recompute") return {2, "recompute"};
  if (activity.ends_with(" up")) return {3, "copy up"};
  if (activity.ends_with(" down")) return {4, "copy down"};
  if (activity.ends_with(" across")) return {6, "network"};
  return activity == "data" ? Kind{7, "making a batch"} : Kind{5, "update"};
}

// Neighbours of one kind that no pixel would part become one.
std::vector<Span> joined(const std::vector<Span>& spans, double pixel) {
  std::vector<Span> fewer;
  for (const Span& span : spans) {
    if (!fewer.empty() && fewer.back().activity == span.activity &&
        span.begin - fewer.back().end < pixel / 4) {
      fewer.back().end = std::max(fewer.back().end, span.end);
    } else {
      fewer.push_back(span);
    }
  }
  return fewer;
}

}  // namespace

std::string line_chart(const std::string& title, std::span<const Line> lines, double unit,
                       bool is_from_zero) {
  constexpr int kWidth = 400, kHeight = 210, kLeft = 58, kRight = kWidth - 16, kTop = 10,
                kBottom = kHeight - 24;
  Axis x(kLeft, kRight);
  Axis y(kBottom, kTop);
  if (is_from_zero) y.include(0);
  for (const Line& line : lines) {
    for (const Point& point : line.points) {
      x.include(point.step);
      y.include(point.value / unit);
    }
  }
  std::string body = grid_line(kLeft, kBottom + 4, kRight, kBottom + 4);
  for (const double tick : y.settle())
    body += grid_line(kLeft, y(tick), kRight, y(tick)) +
            label(kLeft - 6, y(tick) + 4, "end", fmt::format("{:.6g}", tick));
  for (const double tick : x.settle(1))
    if (tick >= 0) body += label(x(tick), kHeight - 5, "middle", fmt::format("{:.0f}", tick));
  for (const Line& line : lines) body += draw(line, x, y, unit);
  return fmt::format("<figure><figcaption>{}</figcaption>{}</figure>\n", escaped(title),
                     svg(kWidth, kHeight, title + " by step", body));
}

std::string timeline_chart(const StepTimeline& timeline) {
  constexpr int kWidth = 1100, kLeft = 150, kRight = kWidth - 24, kRow = 20;
  const int bottom = kRow * static_cast<int>(timeline.tracks.size());
  Axis x(kLeft, kRight);
  x.include(0);
  x.include(timeline.seconds);
  std::string body;
  for (const double tick : x.settle())
    body += grid_line(x(tick), 0, x(tick), bottom) +
            label(x(tick), bottom + 16, "middle", fmt::format("{:.6g} s", tick));
  std::set<Kind> kinds;
  int top = 0;
  for (const auto& [track, spans] : timeline.tracks) {
    body += label(kLeft - 8, top + 14, "end", track);
    for (const Span& span : joined(spans, timeline.seconds / (kRight - kLeft))) {
      const Kind kind = *kinds.insert(kind_of(span.activity)).first;
      body += fmt::format(
          R"(<rect class="c{}" x="{:.2f}" y="{}" width="{:.2f}" height="{}"><title>{}, {:.3g} ms</title></rect>)",
          kind.color, x(span.begin), top + 2, std::max(x(span.end) - x(span.begin), 0.2), kRow - 4,
          escaped(span.activity), 1e3 * (span.end - span.begin));
    }
    top += kRow;
  }
  std::string legend;
  for (const Kind& kind : kinds)
    legend += fmt::format(R"(<span><i class="c{}"></i>{}</span> )", kind.color, kind.name);
  const std::string title = fmt::format("The timeline of step {}", timeline.step);
  return fmt::format(
      "<figure class=\"wide\"><figcaption>{}</figcaption>{}<p class=\"legend\">{}</p></figure>\n",
      title, svg(kWidth, bottom + 22, title, body), legend);
}

}  // namespace rondo::report
