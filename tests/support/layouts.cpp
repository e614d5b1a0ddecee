#include "tests/support/layouts.h"

#include "src/dispatch/plan.h"

namespace tessera::test {

void check_layout_is_invisible(Arbitrary& any, const TensorList& inputs,
                               const std::function<TensorList(const TensorList&)>& function,
                               double tolerance) {
  const Mesh mesh = any.mesh();
  TensorList plain;
  TensorList placed;
  std::string layouts;
  for (const Tensor& input : inputs) {
    const bool is_float = is_floating(input.dtype());
    const Layout layout = any.layout(mesh, input.shape(), is_float);
    plain.push_back(input.detach().requires_grad_(is_float));
    placed.push_back(place(input, layout).detach().requires_grad_(is_float));
    layouts += fmt::format("{}{}:{} ", input.dtype(), input.shape(), layout);
  }
  CAPTURE(mesh, layouts);
  const TensorList wanted = function(plain);
  // Small tensors would rarely be split or merged, so the cost model is overruled at times.
  const TensorList got = [&] {
    if (any.one_in(2)) return function(placed);
    const PlanChooser chooser([&](Rule& rule) {
      const std::vector<Candidate> all = rank_candidates(rule);
      return all[any.integer(0, static_cast<int>(all.size()) - 1)];
    });
    return function(placed);
  }();
  for (std::size_t i = 0; i < wanted.size(); ++i) CHECK_SAME(got[i], wanted[i], tolerance);
  if (!wanted[0].requires_grad()) return;

  const Tensor seed = any.small_integers(wanted[0].shape(), wanted[0].dtype());
  wanted[0].backward(seed);
  got[0].backward(distribute(seed, any.layout(mesh, seed.shape(), false)));
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (plain[i].requires_grad()) CHECK_SAME(placed[i].grad(), plain[i].grad(), tolerance);
  }
}

std::int64_t extra_memory_of(const std::function<void()>& work) {
  const Device device = line_mesh().device();
  const std::int64_t before = memory_stats(device).in_use;
  reset_peak_memory(device);
  work();
  return memory_stats(device).peak - before;
}

}  // namespace tessera::test
