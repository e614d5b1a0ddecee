#pragma once

#include "tests/compile/laws.h"

// Seeded random functions.
namespace tessera::test {

// A graph of ops that can share groups, over values of which some are kept.
inline TensorList random_graph(int seed, const TensorList& inputs) {
  Arbitrary any(seed);
  TensorList values = inputs;
  const auto pick = [&] {
    return values[values.size() - any.integer(1, std::min<int>(values.size(), 5))];
  };
  for (int step = 0; step < 14; ++step) {
    const Tensor x = pick();
    Tensor y = x;
    for (const Tensor& other : values) {
      bool fits = other.dim() <= x.dim();
      for (int back = 1; fits && back <= other.dim(); ++back)
        fits = other.size(-back) == 1 || other.size(-back) == x.size(-back);
      if (fits && any.one_in(2)) y = other;
    }
    const int dim = any.integer(0, std::max(x.dim() - 1, 0));
    const GradMode mode(!any.one_in(15));
    switch (any.integer(0, x.dim() == 0 ? 6 : 16)) {
      case 0:
        values.push_back(tanh(x) * 1.5);
        break;
      case 1:
        values.push_back(x + y);
        break;
      case 2:
        values.push_back(sin(x * y));
        break;
      case 3:
        values.push_back(where(y > 0.123, x, 0.25 - y));
        break;
      case 4:
        values.push_back(sigmoid(y).clone() - x);
        break;
      case 5:
        values.push_back(x + ones_like(y));
        break;
      case 6:
        values.push_back(cos(x) + cos(x));
        break;
      case 7:
      case 8:
        for (const Tensor& piece : chunk(x, 2, dim)) values.push_back(piece);
        break;
      case 9: {
        const int length = any.integer(0, static_cast<int>(x.size(dim)));
        const Tensor first = narrow(x, dim, 0, length);
        values.push_back(first * narrow(x, dim, x.size(dim) - length, length));
        break;
      }
      case 10:
        values.push_back(x.numel() < 200 ? cat({-x, x, x * y}, dim) : -x);
        break;
      case 11:
        values.push_back(sum(x * y, dim, {.keepdim = any.one_in(2)}));
        break;
      case 12:
        values.push_back(transpose(x, 0, dim));
        break;
      case 13:
        values.push_back(x.numel() > 0 ? amax(x * y, dim) : -x);
        break;
      case 14:
        values.push_back(prod(sin(x), dim, {.keepdim = true}));
        break;
      case 15:
        values.push_back(
            x.layout().has_mesh() ? redistribute(x, any.layout(x.mesh(), x.shape(), false)) : -x);
        break;
      default:
        values.push_back(x.dim() < 2 ? softmax(x, dim) : tril(x + 1));
    }
  }
  TensorList kept = {values.back()};
  for (std::size_t i = inputs.size(); i + 1 < values.size(); ++i) {
    if (any.one_in(5)) kept.push_back(values[i]);
  }
  return kept;
}

// Products with chains, views, cats and reductions between them. The inputs are rows, two square
// matrices and a bias, and every value has the shape of the rows.
inline TensorList random_network(int seed, const TensorList& in) {
  Arbitrary any(seed);
  TensorList values = {in[0]};
  const auto pick = [&] {
    return values[values.size() - any.integer(1, std::min<int>(values.size(), 3))];
  };
  const std::int64_t width = in[0].size(-1);
  for (int step = 0; step < 12; ++step) {
    const Tensor x = pick(), y = pick();
    const Tensor& weight = in[any.integer(1, 2)];
    const int dim = any.integer(0, x.dim() - 1);
    const std::function<Tensor()> choices[] = {
        [&] { return linear(x, weight); },
        [&] { return linear(x, weight, in[3]); },
        [&] { return gelu(linear(x, weight, in[3])); },
        [&] { return y + matmul(x, weight); },
        [&] { return sigmoid(linear(x, in[1])) * matmul(x, in[2]); },
        [&] { return tanh(matmul(x, transpose(weight * 0.5, 0, 1))); },
        [&] { return x.dim() == 2 ? addmm(y, x, weight) : relu(x); },
        [&] { return tanh(x * y + in[3]); },
        [&] { return add_(tanh(x), y); },
        [&] { return transpose(sigmoid(transpose(x + y, 0, dim)), 0, dim) * 3; },
        [&] { return tanh(reshape(flatten(x * 0.5) + 1, x.shape())); },
        [&] {
          return cat({tanh(narrow(y, -1, 1, width - 1)), mean(x * y, -1, {.keepdim = true})}, -1);
        },
        [&] {
          return cat({amax(x + y, -1, {.keepdim = true}), -narrow(x, -1, 1, width - 1)}, -1);
        },
        [&] { return x + tanh(sum(x * y, dim, {.keepdim = true})); },
        [&] {
          return select(stack({sigmoid(x), x + y}, dim), dim, 1);
        },
        [&] {
          const NoGrad no_grad;
          return tanh(linear(x, weight));
        }};
    values.push_back(choices[any.integer(0, std::size(choices) - 1)]());
  }
  TensorList kept = {values.back()};
  for (std::size_t i = 1; i + 1 < values.size(); ++i) {
    if (any.one_in(4)) kept.push_back(values[i]);
  }
  return kept;
}

}  // namespace tessera::test
