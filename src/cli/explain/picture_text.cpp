#include <fmt/ranges.h>

#include <algorithm>

#include "src/cli/explain/picture.h"

namespace tessera::cli {
namespace {

class TextGrid {
 public:
  TextGrid(const Picture& picture, Format format) : picture_(picture), format_(format) {
    int widest = width_of(std::to_string(picture.columns.bands.back().end));
    for (const Picture::Panel& panel : picture.panels) {
      for (const auto& row : panel.cells) {
        for (const Picture::Cell& cell : row) {
          widest = std::max({widest, width_of(cell.holders), width_of(cell.extent)});
        }
      }
    }
    const int roomy = kNarrowestGrid / static_cast<int>(picture.columns.bands.size());
    cell_width_ = std::max(widest + 2, roomy);
    margin_ =
        2 + (picture.rows.dim < 0 ? 0 : width_of(std::to_string(picture.rows.bands.back().end)));
  }

  std::string draw(const Picture::Panel& panel) const {
    const std::vector<Picture::Band>& rows = picture_.rows.bands;
    std::string text = panel.caption.empty() ? "" : "  " + panel.caption + '\n';
    if (picture_.columns.dim >= 0) text += column_ruler();
    for (std::size_t row = 0; row < rows.size(); ++row) {
      text += row == 0 ? border(0, "┌", "┬", "┐") : border(rows[row].begin, "├", "┼", "┤");
      const bool has_caption = row == 0 && picture_.rows.dim >= 0;
      text += line(panel.cells[row], &Picture::Cell::holders) +
              (has_caption ? "  " + dim("↓ " + picture_.rows.caption) : "") + '\n';
      if (!rows[row].is_gap) text += line(panel.cells[row], &Picture::Cell::extent) + '\n';
    }
    return text + border(rows.back().end, "└", "┴", "┘");
  }

 private:
  static constexpr int kNarrowestGrid = 36;

  std::string dim(std::string_view text) const { return styled(text, kDim, format_); }

  std::string column_ruler() const {
    std::string marks;
    for (const Picture::Band& band : picture_.columns.bands) {
      marks += fmt::format("{:<{}}", band.begin, cell_width_ + 1);
    }
    marks += fmt::format("{}  → {}", picture_.columns.bands.back().end, picture_.columns.caption);
    return repeated(" ", margin_ + 1) + dim(marks) + '\n';
  }

  std::string border(std::int64_t mark, std::string_view left, std::string_view middle,
                     std::string_view right) const {
    const std::vector edges(picture_.columns.bands.size(), repeated("─", cell_width_));
    const std::string label = picture_.rows.dim < 0 ? "" : std::to_string(mark);
    return fmt::format("{} {}{}{}\n", dim(fmt::format("{:>{}}", label, margin_)), left,
                       fmt::join(edges, middle), right);
  }

  std::string line(const std::vector<Picture::Cell>& cells,
                   std::string Picture::Cell::*part) const {
    std::string text = repeated(" ", margin_ + 1) + "│";
    for (const Picture::Cell& cell : cells) {
      const std::string style = cell.is_blank
                                    ? std::string(kDim)
                                    : fmt::format("38;5;16;48;2;{}", fmt::join(cell.colour, ";"));
      text += styled(centred(cell.*part, cell_width_), style, format_) + "│";
    }
    return text;
  }

  const Picture& picture_;
  Format format_;
  int cell_width_ = 0;
  int margin_ = 0;
};

}  // namespace

std::string draw_text(const Picture& picture, Format format) {
  const TextGrid grid(picture, format);
  std::string text = styled(picture.title, kBold, format) + "\n\n";
  for (const Picture::Panel& panel : picture.panels) text += grid.draw(panel) + '\n';
  return text + wrapped(fmt::format("{}", fmt::join(picture.notes, " ")), 2);
}

}  // namespace tessera::cli
