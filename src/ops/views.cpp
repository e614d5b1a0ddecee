#include "strategies/views.h"

#include <tessera/extend/backward.h>
#include <tessera/extend/local_call.h>
#include <tessera/factories.h>
#include <tessera/ops/views.h>

#include "src/array/elementwise.h"

namespace tessera {
namespace {

const Op& implement_reshape(std::string_view name, bool has_in_place_form = false) {
  return implement(
      name,
      {.kernel =
           [](const Arguments& /*args*/, LocalCall& call) {
             const Array& input = call.input("input");
             copy(*call.output().view(input.shape()), input);
           },
       .view = [](const Arguments& /*args*/,
                  const ViewCall& call) { return call.input.view(call.output_box.shape); },
       .gradient = [](const Arguments& /*args*/,
                      Backward& node) { node.set(0, reshape(node.grad(), node.spec(0)->shape)); },
       .gradient_passes_pending = true,
       .has_in_place_form = has_in_place_form});
}

const Op& implement_permute(std::string_view name, bool has_in_place_form = false) {
  return implement(
      name, {.view = [](const Arguments& args, const ViewCall& call) -> std::optional<Array> {
               return call.input.permute(permutation_of(args, call.input.rank()));
             },
             .gradient =
                 [](const Arguments& args, Backward& node) {
                   const Dims order = permutation_of(args, node.grad().dim());
                   Dims inverse(order.size());
                   for (int dim = 0; dim < order.rank(); ++dim) inverse[order[dim]] = dim;
                   node.set(0, permute(node.grad(), inverse));
                 },
             .gradient_passes_pending = true,
             .has_in_place_form = has_in_place_form});
}

// The elements of `array`, which is the part `box` of a tensor, that the part `taken` of `piece`
// holds.
Array local_piece(const Array& array, const Box& box, const Piece& piece, const Box& taken) {
  const std::int64_t first = piece.start + taken.start[piece.dim] * piece.step;
  return array.narrow(piece.dim, first - box.start[piece.dim], taken.shape[piece.dim], piece.step);
}

void unslice_kernel(const Arguments& args, LocalCall& call) {
  const Piece piece{.dim = int(args.integer("dim")),
                    .start = args.integer("start"),
                    .step = args.integer("step")};
  fill(call.output(), 0);
  copy(local_piece(call.output(), call.output_box(), piece, call.box("piece")),
       call.input("piece"));
}

void unslice_gradient(const Arguments& args, Backward& node) {
  const std::int64_t dim = args.integer("dim"), start = args.integer("start");
  const std::int64_t step = args.integer("step"), count = node.spec("piece")->shape[dim];
  const std::int64_t end = count == 0 ? start : start + (count - 1) * step + 1;
  node.set("piece", slice(node.grad(), dim, start, end, step));
}

const Op& kUnslice = implement("unslice", {.kernel = unslice_kernel, .gradient = unslice_gradient});

void pieces_gradient(const Arguments& args, Backward& node) {
  const Piece first = piece_of(args, node.spec(0)->shape, 0);
  if (args.schema().returns[0].is_list) {
    std::vector<Tensor> pieces;
    pieces.reserve(node.outputs.size());
    for (int index = 0; index < std::ssize(node.outputs); ++index)
      pieces.push_back(node.grad_or_zeros(index));
    node.set(0, cat(std::move(pieces), first.dim));
  } else {
    const Tensor piece = args.has("index") ? unsqueeze(node.grad(), first.dim) : node.grad();
    node.set(0, kUnslice(piece, like(node.spec(0)), first.dim, first.start, first.step));
  }
}

const Op& implement_pieces(std::string_view name) {
  return implement(
      name, {.view = [](const Arguments& args, const ViewCall& call) -> std::optional<Array> {
               return local_piece(call.input, call.input_box,
                                  piece_of(args, call.whole, call.output), call.output_box);
             },
             .gradient = pieces_gradient,
             .gradient_passes_pending = true});
}

std::optional<Array> select_view(const Arguments& args, const ViewCall& call) {
  const Piece piece = piece_of(args, call.whole, 0);
  const std::int64_t index = piece.start - call.input_box.start[piece.dim];
  if (index < 0 || index >= call.input.size(piece.dim)) return std::nullopt;
  return call.input.select(piece.dim, index);
}

void select_kernel(const Arguments& args, LocalCall& call) {
  const std::optional<Array> held = select_view(
      args, {call.input("input"), call.spec(0).shape, call.box(0), call.output_box(), 0});
  held ? copy(call.output(), *held) : fill(call.output(), 0);
}

void cat_kernel(const Arguments& args, LocalCall& call) {
  if (call.output().numel() == 0) return;
  Piece piece{.dim = wrap_dim(args.integer("dim"), call.output().rank())};
  for (int operand = 0; operand < std::ssize(call.inputs()); ++operand) {
    const Shape& shape = call.spec(operand).shape;
    if (is_placeholder(shape)) continue;
    copy(local_piece(call.output(), call.output_box(), piece, call.box(operand)),
         *call.inputs()[operand]);
    piece.start += shape[piece.dim];
  }
}

void cat_gradient(const Arguments& args, Backward& node) {
  std::int64_t start = 0;
  for (int operand = 0; operand < std::ssize(node.next); ++operand) {
    const TensorSpec& input = *node.spec(operand);
    if (is_placeholder(input.shape)) {
      if (node.needs(operand)) node.set(operand, zeros_like(like(node.spec(operand))));
      continue;
    }
    const int dim = wrap_dim(args.integer("dim"), input.rank());
    if (node.needs(operand)) node.set(operand, narrow(node.grad(), dim, start, input.shape[dim]));
    start += input.shape[dim];
  }
}

Tensors stack_composite(const Call& call) {
  std::vector<Tensor> slices;
  for (const Tensor& tensor : call.operands) {
    require(tensor.shape() == call.operands[0].shape(),
            "the tensors must have one shape, got {} and {}", call.operands[0].shape(),
            tensor.shape());
    slices.push_back(unsqueeze(tensor, call.args.integer("dim")));
  }
  return {cat(std::move(slices), call.args.integer("dim"))};
}

const Op& kReshape = implement_reshape("reshape");
const Op& kFlatten = implement_reshape("flatten");
const Op& kSqueeze = implement_reshape("squeeze", true);
const Op& kUnsqueeze = implement_reshape("unsqueeze", true);
const Op& kTranspose = implement_permute("transpose", true);
const Op& kPermute = implement_permute("permute");
const Op& kNarrow = implement_pieces("narrow");
const Op& kSlice = implement_pieces("slice");
const Op& kChunk = implement_pieces("chunk");
const Op& kSplit = implement_pieces("split");
const Op& kSplitWithSizes = implement_pieces("split_with_sizes");
const Op& kSelect = implement("select", {.kernel = select_kernel,
                                         .view = select_view,
                                         .gradient = pieces_gradient,
                                         .gradient_passes_pending = true});
const Op& kCat = implement(
    "cat", {.kernel = cat_kernel, .gradient = cat_gradient, .gradient_passes_pending = true});
const Op& kStack = implement("stack", {.composite = stack_composite});

const Op& kExpand = implement(
    "expand",
    {.view = [](const Arguments& /*args*/, const ViewCall& call) -> std::optional<Array> {
       return call.input.broadcast_to(call.output_box.shape);
     },
     .gradient = [](const Arguments& /*args*/, Backward& node) { node.set(0, node.grad()); },
     .gradient_passes_pending = true});

std::vector<Tensor> as_vector(const Tensors& tensors) { return {tensors.begin(), tensors.end()}; }

}  // namespace

Tensor reshape(TensorArg input, const Shape& shape) { return kReshape(input, shape); }

Tensor flatten(TensorArg input, std::int64_t start_dim, std::int64_t end_dim) {
  return kFlatten(input, start_dim, end_dim);
}

Tensor squeeze(TensorArg input, const DimsArg& dim) { return kSqueeze(input, dim); }

Tensor unsqueeze(TensorArg input, std::int64_t dim) { return kUnsqueeze(input, dim); }

Tensor transpose(TensorArg input, std::int64_t dim0, std::int64_t dim1) {
  return kTranspose(input, dim0, dim1);
}

Tensor squeeze_(TensorArg input, const DimsArg& dim) {
  return kSqueeze(input, dim, Out(input.tensor));
}

Tensor unsqueeze_(TensorArg input, std::int64_t dim) {
  return kUnsqueeze(input, dim, Out(input.tensor));
}

Tensor transpose_(TensorArg input, std::int64_t dim0, std::int64_t dim1) {
  return kTranspose(input, dim0, dim1, Out(input.tensor));
}

Tensor permute(TensorArg input, const Dims& dims) { return kPermute(input, dims); }

Tensor expand(TensorArg input, const Shape& size) { return kExpand(input, size); }

Tensor narrow(TensorArg input, std::int64_t dim, std::int64_t start, std::int64_t length) {
  return kNarrow(input, dim, start, length);
}

Tensor slice(TensorArg input, std::int64_t dim, std::optional<std::int64_t> start,
             std::optional<std::int64_t> end, std::int64_t step) {
  return kSlice(input, dim, start, end, step);
}

Tensor select(TensorArg input, std::int64_t dim, std::int64_t index) {
  return kSelect(input, dim, index);
}

std::vector<Tensor> chunk(TensorArg input, std::int64_t chunks, std::int64_t dim) {
  return as_vector(kChunk.all(input, chunks, dim));
}

std::vector<Tensor> split(TensorArg input, std::int64_t split_size, std::int64_t dim) {
  return as_vector(kSplit.all(input, split_size, dim));
}

std::vector<Tensor> split_with_sizes(TensorArg input, const Dims& split_sizes, std::int64_t dim) {
  return as_vector(kSplitWithSizes.all(input, split_sizes, dim));
}

Tensor cat(const TensorListArg& tensors, std::int64_t dim, const OutOptions& options) {
  return kCat(tensors, dim, options.out);
}

Tensor stack(const TensorListArg& tensors, std::int64_t dim, const OutOptions& options) {
  return kStack(tensors, dim, options.out);
}

}  // namespace tessera
