#include <tessera/extend/rule.h>

#include <map>

namespace tessera {
namespace {

struct Place {
  bool is_output;
  int tensor;
  int dim;
  std::int64_t size;
};

// Dimensions by the name of their factor, in the order of first mention.
class Places {
 public:
  // Letters and `...` are aligned with the last dimensions.
  void add(std::string_view term, const Shape& shape, int tensor, bool is_output) {
    const bool broadcasts = term.starts_with("...");
    const std::string_view letters = term.substr(broadcasts ? 3 : 0);
    for (int dim = 0; dim < shape.rank(); ++dim) {
      const int position = dim - shape.rank() + static_cast<int>(letters.size());
      require(position >= 0 || broadcasts, "'{}' does not describe shape {}", term, shape);
      if (position >= 0 && letters[position] == '_') continue;
      const std::string name = position >= 0 ? std::string(1, letters[position])
                                             : fmt::format("dim {}", dim - shape.rank());
      const int key = position >= 0 ? letters[position] : position;
      const auto [found, is_new] = positions_.emplace(key, groups_.size());
      if (is_new) groups_.push_back({name, {}});
      groups_[found->second].second.push_back({is_output, tensor, dim, shape[dim]});
    }
  }

  // A dimension of size 1 that meets longer ones broadcasts, so it stays whole.
  void declare_in(Rule& rule) const {
    for (const auto& [name, places] : groups_) {
      std::int64_t size = 1;
      for (const Place& place : places) size = place.size == 1 ? size : place.size;
      Factor& factor = rule.factor(name, size);
      for (const Place& place : places) {
        if (place.size != size) continue;
        place.is_output ? factor.output(place.tensor, place.dim)
                        : factor.input(place.tensor, place.dim);
      }
    }
  }

 private:
  std::map<int, std::size_t> positions_;
  std::vector<std::pair<std::string, std::vector<Place>>> groups_;
};

std::string_view take_term(std::string_view& terms) {
  const std::string_view term = terms.substr(0, terms.find(','));
  terms.remove_prefix(std::min(terms.size(), term.size() + 1));
  return term;
}

}  // namespace

Factor& Factor::input(int operand, int dim, Mapping mapping) {
  if (operand >= 0) inputs.push_back({operand, dim, mapping});
  return *this;
}

Factor& Factor::output(int index, int dim, Mapping mapping) {
  outputs.push_back({index, dim, mapping});
  return *this;
}

Factor& Factor::reduces(Placement pending) {
  leaves = pending;
  return *this;
}

Factor& Factor::adds(int operand) {
  if (operand >= 0) addends.push_back(operand);
  return *this;
}

Factor& Factor::summarizes(std::int64_t bytes_per_row, int merge_stage) {
  stage = merge_stage;
  summary_bytes = bytes_per_row;
  return *this;
}

const TensorSpec& Rule::input(std::string_view name) const {
  return *inputs[args.operands(name).first];
}

int Rule::output(Shape shape, DType dtype, int ordered_like) {
  // The shape is checked in full later, but rules count its elements at once.
  std::int64_t elements = 1;
  for (const std::int64_t size : shape) {
    require(!__builtin_mul_overflow(elements, size, &elements),
            "shape {} has more than 2^56 elements", shape);
  }
  outputs.push_back({std::move(shape), dtype, ordered_like});
  return static_cast<int>(outputs.size()) - 1;
}

Factor& Rule::factor(std::string name, std::int64_t size) {
  return all_factors.emplace_back(Factor{std::move(name), size});
}

void Rule::factors(std::string_view pattern) {
  const std::size_t arrow = pattern.find("->");
  require(arrow != std::string_view::npos, "the pattern '{}' has no '->'", pattern);
  std::string_view input_terms = pattern.substr(0, arrow);
  std::string_view output_terms = pattern.substr(arrow + 2);
  Places places;
  for (const Parameter& parameter : args.schema().parameters) {
    if (!parameter.takes_tensors()) continue;
    const std::string_view term = take_term(input_terms);
    const int operand = args.operand(parameter.name);
    if (operand >= 0) places.add(term, inputs[operand]->shape, operand, false);
  }
  for (int index = 0; index < std::ssize(outputs); ++index) {
    places.add(take_term(output_terms), outputs[index].shape, index, true);
  }
  places.declare_in(*this);
}

Factor& Rule::operator[](char letter) {
  for (Factor& factor : all_factors) {
    if (factor.name == std::string_view(&letter, 1)) return factor;
  }
  fail("the rule has no factor '{}'", letter);
}

void Rule::broadcast_factors() {
  Places places;
  for (int index = 0; index < std::ssize(outputs); ++index) {
    places.add("...", outputs[index].shape, index, true);
  }
  for (int operand = 0; operand < std::ssize(inputs); ++operand) {
    places.add("...", inputs[operand]->shape, operand, false);
  }
  places.declare_in(*this);
}

void Rule::passes(Placement pending, std::vector<int> operands) {
  passages.push_back({pending, std::move(operands)});
}

void Rule::passes_any(const std::vector<int>& operands) {
  passes(Partial(), operands);
  const std::optional<Placement> pending = inputs[operands[0]]->layout.pending();
  if (pending && *pending != Partial()) passes(*pending, operands);
}

void Rule::check() const {
  const Schema& schema = args.schema();
  require(schema.returns[0].is_list || outputs.size() == schema.returns.size(),
          "its rule declares {} results, but its schema has {}", outputs.size(),
          schema.returns.size());
  const auto check_operand = [&](int operand) {
    require(operand >= 0 && operand < std::ssize(inputs), "its rule names operand {} of {}",
            operand, inputs.size());
  };
  for (const Factor& factor : all_factors) {
    const auto check_dim = [&](const Factor::Member& member, const Shape& shape) {
      const auto [scale, offset, step] = member.mapping;
      // A view's factor may lie within one position of another.
      require(member.dim >= 0 && member.dim < shape.rank() && step > 0 &&
                  (shape[member.dim] == 0 || schema.is_view() ||
                   offset + (shape[member.dim] - 1) * step < factor.size * scale),
              "its rule's factor '{}', of size {}, does not fit dimension {} of shape {}",
              factor.name, factor.size, member.dim, shape);
    };
    for (const Factor::Member& member : factor.inputs) {
      check_operand(member.tensor);
      check_dim(member, inputs[member.tensor]->shape);
    }
    for (const Factor::Member& member : factor.outputs) {
      require(member.tensor >= 0 && member.tensor < std::ssize(outputs),
              "its rule names result {} of {}", member.tensor, outputs.size());
      check_dim(member, outputs[member.tensor].shape);
    }
    std::for_each(factor.addends.begin(), factor.addends.end(), check_operand);
    require(factor.stage.value_or(0) >= 0 && factor.stage.value_or(0) < kMergeStages,
            "its rule merges in a stage other than 0 or 1");
  }
  for (const Passage& passage : passages)
    std::for_each(passage.operands.begin(), passage.operands.end(), check_operand);
}

std::vector<bool> listed_dims(const Arguments& args, std::string_view name, int rank) {
  std::vector<bool> is_listed(std::max(rank, 1), !args.has(name));
  if (args.has(name)) {
    const Dims dims = args.integers(name);
    require(!dims.empty(), "'{}' lists no dimension; leave it out to mean all", name);
    for (const std::int64_t given : dims) {
      const int dim = wrap_dim(given, rank);
      require(!is_listed[dim], "{} names dimension {} twice", dims, dim);
      is_listed[dim] = true;
    }
  }
  is_listed.resize(rank);
  return is_listed;
}

void require_floating(const Rule& rule, std::string_view name) {
  const DType dtype = rule.input(name).dtype;
  require(is_floating(dtype), "'{}' must be a floating tensor, got {}", name, dtype);
}

}  // namespace tessera
