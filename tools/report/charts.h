#pragma once

#include <span>

#include "rondo/tools/report/stored_run.h"

// Inline SVG, whose colours come from the page's classes.

namespace rondo::report {

/// The page has the classes c0 to c7.
constexpr std::size_t kColors = 8;

struct Line {
  std::string name;
  std::size_t color;
  std::span<const Point> points;
};

/// Where steps outnumber the pixels, a line is their mean, within a band of their range. Values are
/// shown divided by `unit`.
std::string line_chart(const std::string& title, std::span<const Line> lines, double unit,
                       bool is_from_zero);
/// A row for each track, and a legend.
std::string timeline_chart(const StepTimeline& timeline);

}  // namespace rondo::report
