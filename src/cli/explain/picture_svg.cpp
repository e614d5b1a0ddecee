#include <fmt/ranges.h>

#include <algorithm>

#include "src/cli/explain/picture.h"

namespace tessera::cli {
namespace {

// In pixels.
constexpr int kCharacter = 8;
constexpr int kLine = 20;
constexpr int kBorder = 20;
constexpr int kArrow = 56;
constexpr int kGridWidth = 340;
constexpr int kGridHeight = 200;
constexpr int kShortestRow = 44;

constexpr std::string_view kTitle = R"(font-size="14" font-weight="bold" fill="#1f2328")";
constexpr std::string_view kLabel = R"(font-size="13" text-anchor="middle" fill="#1f2328")";
constexpr std::string_view kDetail = R"(font-size="11" text-anchor="middle" fill="#57606a")";
constexpr std::string_view kRowMark = R"(font-size="11" text-anchor="end" fill="#57606a")";
constexpr std::string_view kNote = R"(font-size="12" fill="#57606a")";

// Where each band starts, and the last ends: in proportion, but with room for the labels.
std::vector<int> edges_of(const Picture::Ruler& ruler, int start, int length, int least) {
  double shown = 0;
  for (const Picture::Band& band : ruler.bands) shown += band.is_gap ? 0 : band.end - band.begin;
  std::vector<int> edges = {start};
  for (const Picture::Band& band : ruler.bands) {
    const double share = band.is_gap || shown == 0 ? 0 : (band.end - band.begin) / shown;
    edges.push_back(edges.back() + std::max(least, static_cast<int>(length * share)));
  }
  return edges;
}

// Names are letters, digits and the notation's signs, so no text needs escaping.
class Canvas {
 public:
  // Draws a picture right of all that is there.
  void add(const Picture& picture) {
    const int left = right_ + kBorder;
    int y = kBorder + kLine / 2;
    write(left, y, picture.title, kTitle);
    right_ = left + (kCharacter + 1) * width_of(picture.title);
    for (const Picture::Panel& panel : picture.panels) y = add(picture, panel, left, y + kLine / 2);
    y += kLine / 4;
    for (const std::string& note : picture.notes) add_note(left, y += kLine, note);
  }

  void add_arrow() {
    const int x = right_ + kBorder;
    body_ += fmt::format(
        R"(<path d="M{} {}h{}m-10 -8l10 8l-10 8" fill="none" stroke="#57606a" stroke-width="2"/>)"
        "\n",
        x, middle_, kArrow - kBorder);
    right_ += kArrow;
  }

  std::string finish(std::string_view caption) {
    if (!caption.empty()) add_note(kBorder, bottom_ + 3 * kLine / 2, caption);
    return fmt::format(
        R"(<svg xmlns="http://www.w3.org/2000/svg" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
        R"(font-family="DejaVu Sans Mono, Menlo, Consolas, monospace">)"
        "\n"
        R"(<rect width="{0}" height="{1}" rx="8" fill="white"/>)"
        "\n{2}</svg>\n",
        right_ + kBorder, bottom_ + kBorder, body_);
  }

 private:
  void write(int x, int y, std::string_view text, std::string_view style) {
    if (text.empty()) return;
    body_ += fmt::format("<text x=\"{}\" y=\"{}\" {}>{}</text>\n", x, y, style, text);
    bottom_ = std::max(bottom_, y);
  }

  void add_note(int x, int y, std::string_view text) {
    write(x, y, text, kNote);
    right_ = std::max(right_, x + (2 * kCharacter - 1) * width_of(text) / 2);
  }

  void add(const Picture::Cell& cell, int x, int y, int width, int height) {
    const std::string fill =
        cell.is_blank ? "#f6f8fa" : fmt::format("#{:02x}", fmt::join(cell.colour, ""));
    body_ +=
        fmt::format("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"{}\" rx=\"5\" fill=\"{}\"/>\n",
                    x + 1, y + 1, width - 2, height - 2, fill);
    write(x + width / 2, y + height / 2 + (cell.extent.empty() ? 4 : -2), cell.holders, kLabel);
    write(x + width / 2, y + height / 2 + 13, cell.extent, kDetail);
  }

  // Returns where it ends.
  int add(const Picture& picture, const Picture::Panel& panel, int left, int y) {
    const Picture::Ruler& rows = picture.rows;
    const Picture::Ruler& columns = picture.columns;
    int widest = 0;
    for (const auto& row : panel.cells) {
      for (const Picture::Cell& cell : row) {
        widest = std::max({widest, width_of(cell.holders), width_of(cell.extent)});
      }
    }
    if (!panel.caption.empty()) add_note(left, y += kLine, panel.caption);
    const int margin =
        rows.dim < 0 ? 0
                     : kLine + kCharacter * (1 + width_of(std::to_string(rows.bands.back().end)));
    const std::vector<int> xs =
        edges_of(columns, left + margin, kGridWidth, kCharacter * (widest + 2));
    y += columns.dim < 0 ? kLine / 2 : 2 * kLine;
    const std::vector<int> ys = edges_of(rows, y, kGridHeight, kShortestRow);

    if (columns.dim >= 0) {
      write((xs.front() + xs.back()) / 2, y - kLine - 3, columns.caption, kDetail);
      for (std::size_t i = 0; i < xs.size(); ++i) write(xs[i], y - 5, mark(columns, i), kDetail);
    }
    const int middle = (ys.front() + ys.back()) / 2;
    if (rows.dim >= 0) {
      write(left + 10, middle, rows.caption,
            fmt::format("{} transform=\"rotate(-90 {} {})\"", kDetail, left + 10, middle));
      for (std::size_t i = 0; i < ys.size(); ++i)
        write(xs[0] - 5, ys[i] + 4, mark(rows, i), kRowMark);
    }
    for (std::size_t i = 0; i + 1 < ys.size(); ++i) {
      for (std::size_t j = 0; j + 1 < xs.size(); ++j) {
        add(panel.cells[i][j], xs[j], ys[i], xs[j + 1] - xs[j], ys[i + 1] - ys[i]);
      }
    }
    if (middle_ == 0) middle_ = middle;
    right_ = std::max(right_, xs.back() + kCharacter * width_of(mark(columns, xs.size() - 1)) / 2);
    return ys.back();
  }

  static std::string mark(const Picture::Ruler& ruler, std::size_t edge) {
    return std::to_string(edge == 0 ? 0 : ruler.bands[edge - 1].end);
  }

  std::string body_;
  int right_ = 0;
  int bottom_ = 0;
  int middle_ = 0;  // Of the first grid.
};

}  // namespace

std::string draw_svg(std::span<const Picture> pictures, std::string_view caption) {
  Canvas canvas;
  for (const Picture& picture : pictures) {
    if (&picture != pictures.data()) canvas.add_arrow();
    canvas.add(picture);
  }
  return canvas.finish(caption);
}

}  // namespace tessera::cli
