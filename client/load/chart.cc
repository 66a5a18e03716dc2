#include "client/load/chart.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "client/load/report.h"

namespace blockscale::load {
namespace {

constexpr int kWidth = 480;
constexpr int kHeight = 300;
constexpr double kLeft = 72;
constexpr double kRight = kWidth - 8;
constexpr double kTop = 12;
constexpr double kBottom = kHeight - 50;
constexpr std::array kColours{"#2f7ed8", "#1a9e77", "#e69500", "#d6453d",
                              "#8e6bc9", "#22a7c4", "#c95fa5", "#8a8f3a"};

struct Axis {
  std::vector<Chart::Tick> ticks;  // In rising order.
  bool logarithmic;
  double from;  // Where the first tick is drawn.
  double to;

  double PlaceOf(double value) const {
    const auto scaled = [&](double v) { return logarithmic ? std::log(v) : v; };
    const double first = scaled(ticks.front().value);
    const double span = scaled(ticks.back().value) - first;
    return std::lerp(from, to, span == 0 ? 0.5 : (scaled(value) - first) / span);
  }
};

// The series ..., 0.5, 1, 2, 5, 10, ..., where 0 gives 1.
double RoundNumber(int index) {
  const int decade = static_cast<int>(std::floor(index / 3.0));
  return std::array{1, 2, 5}[index - 3 * decade] * std::pow(10.0, decade);
}

int RoundNumberAbove(double value) {
  int index = -30;
  while (RoundNumber(index) <= value) ++index;
  return index;
}

std::vector<Chart::Tick> TimeTicks(double least, double most) {
  int first = RoundNumberAbove(least) - 1;
  const int last = RoundNumberAbove(most);
  const int step = last - first > 8 ? 3 : 1;
  if (step == 3) first -= (first % 3 + 3) % 3;
  std::vector<Chart::Tick> ticks;
  for (int i = first; i < last + step; i += step) {
    ticks.push_back({RoundNumber(i), absl::StrReplaceAll(ToString(Seconds(RoundNumber(i))),
                                                         {{".00 ", " "}, {".0 ", " "}})});
  }
  return ticks;
}

std::vector<Chart::Tick> LinearTicks(double most) {
  const double step = RoundNumber(RoundNumberAbove(most > 0 ? most / 6 : 0.5));
  std::vector<Chart::Tick> ticks;
  for (int i = 0; i < 2 || (i - 1) * step < most; ++i) {
    ticks.push_back({i * step, absl::StrCat(i * step)});
  }
  return ticks;
}

std::string Label(double x, double y, const char* anchor, const std::string& text) {
  return absl::StrFormat("<text x='%.1f' y='%.1f' text-anchor='%s'>%s</text>", x, y, anchor,
                         EscapeHtml(text));
}

std::string GridOf(const Axis& x, const Axis& y) {
  std::string svg;
  for (const Chart::Tick& tick : y.ticks) {
    const double place = y.PlaceOf(tick.value);
    absl::StrAppendFormat(&svg, "<path class='grid' d='M%.1f %.1fH%.1f'/>%s\n", kLeft, place,
                          kRight, Label(kLeft - 8, place + 4, "end", tick.label));
  }
  double taken = 0;  // A label that would overlap the last is left out.
  for (const Chart::Tick& tick : x.ticks) {
    const double place = x.PlaceOf(tick.value);
    const double half_width = 5.0 * static_cast<double>(tick.label.size()) + 2;
    if (place - half_width < taken) continue;
    taken = place + half_width;
    svg += Label(place, kBottom + 22, "middle", tick.label);
  }
  return svg;
}

}  // namespace

std::string EscapeHtml(const std::string& text) {
  return absl::StrReplaceAll(
      text, {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string FigureOf(Chart chart) {
  std::vector<double> values;
  for (Chart::Series& series : chart.series) {
    std::ranges::sort(series.points, {}, &Chart::Point::x);
    for (const Chart::Point& point : series.points) values.push_back(point.y);
  }
  if (values.empty()) return "";
  const auto [least, most] = std::ranges::minmax(values);
  std::ranges::sort(chart.x_ticks, {}, &Chart::Tick::value);
  const Axis x{chart.x_ticks, true, kLeft + 24, kRight - 24};
  const Axis y{chart.y_is_time ? TimeTicks(least, most) : LinearTicks(most), chart.y_is_time,
               kBottom, kTop};

  std::string svg =
      GridOf(x, y) + Label((kLeft + kRight) / 2, kHeight - 6, "middle", chart.x_title);
  std::string legend;
  for (size_t i = 0; i < chart.series.size(); ++i) {
    const char* const colour = kColours[i % kColours.size()];
    const std::string name = EscapeHtml(chart.series[i].name);
    std::string line;
    for (const Chart::Point& point : chart.series[i].points) {
      absl::StrAppendFormat(&line, "%.1f,%.1f ", x.PlaceOf(point.x), y.PlaceOf(point.y));
      absl::StrAppendFormat(
          &svg, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'><title>%s: %s</title></circle>\n",
          x.PlaceOf(point.x), y.PlaceOf(point.y), colour, name,
          chart.y_is_time ? ToString(Seconds(point.y)) : Rounded(point.y));
    }
    absl::StrAppendFormat(&svg, "<polyline points='%s' stroke='%s'/>\n", line, colour);
    absl::StrAppendFormat(&legend, "<span><i style='background:%s'></i>%s</span> ", colour, name);
  }
  return absl::StrFormat(
      "<figure><h2>%s</h2><svg viewBox='0 0 %d %d' role='img' aria-label='%s'>\n%s</svg>"
      "<figcaption>%s</figcaption></figure>\n",
      EscapeHtml(chart.title), kWidth, kHeight, EscapeHtml(chart.title), svg, legend);
}

}  // namespace blockscale::load
