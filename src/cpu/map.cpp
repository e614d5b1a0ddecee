#include "src/cpu/interpreter.h"
#include "src/cpu/runs.h"
#include "src/cpu/threads.h"

namespace tessera::cpu {
namespace {

struct Output {
  Block first;
  bool is_streamed;
  // Whether its values may be made in place, before the tile's other instructions have run.
  bool is_direct;
};

Output plan_output(const Binding& binding, const Block& first, int result, std::int64_t written) {
  const TileProgram& program = binding.program;
  bool is_read = false;
  bool is_read_later = false;
  for (const TileProgram::Source& source : program.sources) {
    if (!source.is_load || binding.feed.arrays[source.slot]->data() != first.data) continue;
    is_read = true;
    is_read_later |= source.last_use > program.results[result].made_at;
  }
  const bool is_streamed = !is_read && deserves_streaming(written);
  return {first, is_streamed, !is_streamed && !is_read_later};
}

void map(const kernels::Map& call) {
  const Shape& shape = call.outputs[0]->shape();
  const std::int64_t count = shape.numel();
  if (count == 0) return;
  Iteration walk(shape);
  for (const Array* output : call.outputs) walk.add(*output);
  const Binding binding(call.program.lowered<TileProgram>(Device::cpu), call.feed, shape, walk);
  walk.simplify();
  const Extent largest = choose_tiles(walk, tile_elements(binding.program, walk));

  SmallVector<Output, 8> outputs;
  const int output_count = static_cast<int>(call.outputs.size());
  std::int64_t written = 0;
  for (const Array* output : call.outputs) written += output->nbytes();
  bool streams = false;
  for (int i = 0; i < output_count; ++i) {
    streams |=
        outputs
            .emplace_back(plan_output(binding, first_tile(walk, i, *call.outputs[i]), i, written))
            .is_streamed;
  }

  const auto map_tiles = [&](std::int64_t begin, std::int64_t end) {
    Interpreter interpreter(binding, walk, largest, 1);
    SmallVector<std::byte*, 8> targets(output_count);
    TileCursor tile(walk, largest);
    tile.seek(begin);
    for (std::int64_t remaining = end - begin; remaining > 0; --remaining, tile.advance()) {
      const Extent extent = tile.extent();
      const bool is_whole = extent.count() % kStepWidth == 0;
      for (int i = 0; i < output_count; ++i) {
        const Block block = tile.block(i, outputs[i].first);
        const bool is_target = outputs[i].is_direct && is_whole && block.is_dense(extent);
        targets[i] = is_target ? block.data : nullptr;
      }
      interpreter.run(tile, extent, targets.data());
      for (int i = 0; i < output_count; ++i) {
        const std::byte* values = interpreter.result(i, extent.count());
        if (values == targets[i]) continue;
        write_block(tile.block(i, outputs[i].first), values, binding.program.results[i].type,
                    extent, interpreter.spare(0), outputs[i].is_streamed);
      }
    }
    if (streams) finish_streaming();
  };
  if (count == largest.count()) return map_tiles(0, 1);
  parallel_for(TileCursor(walk, largest).tile_count(),
               grain_for(largest.count() * (1 + binding.program.cost / 4)), map_tiles);
}

const bool registered = kernels::map.implement(Device::cpu, map);

}  // namespace
}  // namespace tessera::cpu
