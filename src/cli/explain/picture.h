#pragma once

#include <array>
#include <span>

#include "src/cli/explain/text.h"

namespace tessera::cli {

// Which ranks hold what, as a grid of two dimensions. Further sharded dimensions make several
// panels. A large grid shows its first pieces and its last.
struct Picture {
  // A row or a column. A gap stands for the pieces that are left out.
  struct Band {
    std::int64_t piece = 0;
    std::int64_t begin = 0;
    std::int64_t end = 0;
    bool is_gap = false;
  };
  struct Ruler {
    int dim = -1;  // -1 if the tensor has too few dimensions.
    std::string caption = {};
    std::vector<Band> bands = {Band{}};
  };
  struct Cell {
    std::string holders;  // `rank 3`, `ranks 0,2`, `ranks 0+1`.
    std::string extent;   // `256×64`, or `empty`.
    // Red, green and blue; equal for cells whose first holder is the same.
    std::array<int, 3> colour = {};
    bool is_blank = false;  // A gap, or a piece without elements.
  };
  struct Panel {
    std::string caption;
    std::vector<std::vector<Cell>> cells;
  };

  explicit Picture(const TensorSpec& spec);

  std::string title;
  Ruler rows;
  Ruler columns;
  std::vector<Panel> panels;
  std::vector<std::string> notes;
};

std::string draw_text(const Picture& picture, Format format);

// From left to right, with arrows between them and `caption` beneath.
std::string draw_svg(std::span<const Picture> pictures, std::string_view caption);

}  // namespace tessera::cli
