#include <fmt/ranges.h>
#include <tessera/extend/op.h>

#include <algorithm>
#include <map>

#include "src/cli/explain/text.h"
#include "src/dispatch/left_out.h"
#include "strategies/catalog.h"

namespace tessera::cli {
namespace {

using Declarations = std::vector<const Declaration*>;

// In order of first appearance.
template <class KeyOf>
std::vector<Declarations> grouped(const Declarations& ops, const KeyOf& key_of) {
  std::vector<Declarations> groups;
  std::map<std::string, std::size_t> group_of;
  for (const Declaration* op : ops) {
    const std::size_t index = group_of.emplace(key_of(*op), groups.size()).first->second;
    groups.resize(group_of.size());
    groups[index].push_back(op);
  }
  return groups;
}

Declarations public_ops() {
  Declarations ops = all_declarations();
  std::erase_if(ops, [](const Declaration* op) { return op->sharding.empty(); });
  return ops;
}

std::vector<Declarations> families() {
  Declarations ops = public_ops();
  std::stable_sort(ops.begin(), ops.end(), [](const Declaration* a, const Declaration* b) {
    return a->family < b->family;
  });
  return grouped(ops, [](const Declaration& op) { return op.family; });
}

std::vector<std::string> names_of(const Declarations& ops) {
  std::vector<std::string> names;
  for (const Declaration* op : ops) names.push_back(op->schema.name);
  return names;
}

// `(input, k, dim=-1) -> values, indices`.
std::string signature_of(const Declaration& op) {
  std::vector<std::string> parameters;
  for (const Parameter& parameter : op.schema.parameters) {
    parameters.push_back(parameter.name + (parameter.is_list ? "[]" : ""));
    if (parameter.default_value) parameters.back() += '=' + *parameter.default_value;
  }
  std::vector<std::string> results;
  for (const Return& result : op.schema.returns) {
    if (!result.is_saved) results.push_back(result.name + (result.is_list ? "[]" : ""));
  }
  const std::string text = fmt::format("({})", fmt::join(parameters, ", "));
  return results == std::vector<std::string>{"output"}
             ? text
             : fmt::format("{} -> {}", text, fmt::join(results, ", "));
}

std::string nature_of(const Declaration& op) {
  const Implementation& implementation = find_op(op.schema.name).implementation;
  if (implementation.composite == refuse_left_out) return "left out of this build";
  if (implementation.composite != nullptr) return "composed of other ops";
  return fmt::format("{}, {} a gradient", op.schema.is_view() ? "a view" : "a kernel",
                     implementation.gradient != nullptr ? "with" : "without");
}

Json to_json(const Declaration& op) {
  return Json::object({{"name", op.schema.name},
                       {"family", op.family},
                       {"schema", op.schema.text},
                       {"sharding", op.sharding}});
}

std::string markdown_page() {
  std::string page = fmt::format(
      "# Ops\n\n{}",
      wrapped(fmt::format(
          "The {} public ops, and what each does under sharding. Names, arguments and defaults are "
          "PyTorch's; `[]` marks a list. Any op also runs replicated, and accepts any layout: "
          "inputs "
          "that no rule suits are moved first. `tessera plan OP TENSOR...` shows the rule and the "
          "candidates of one call. `tessera ops --markdown > docs/ops.md` writes this page from "
          "the "
          "registry.",
          public_ops().size())));
  for (const Declarations& family : families()) {
    page += fmt::format("\n## {}\n\n| Op | Under sharding |\n|---|---|\n", family[0]->family);
    for (const Declarations& row :
         grouped(family, [](const Declaration& op) { return op.sharding; })) {
      std::vector<std::string> lines;
      for (const Declarations& alike : grouped(row, signature_of)) {
        lines.push_back(fmt::format("**{}** `{}`", fmt::join(names_of(alike), "**, **"),
                                    signature_of(*alike[0])));
      }
      page += fmt::format("| {} | {} |\n", fmt::join(lines, "<br>"), row[0]->sharding);
    }
  }
  return page;
}

std::string overview(Format format) {
  std::string text;
  for (const Declarations& family : families()) {
    text += styled(family[0]->family, kBold, format) + '\n' +
            wrapped(fmt::format("{}", fmt::join(names_of(family), " ")), 2) + '\n';
  }
  return text + fmt::format("{}. `tessera ops OP` describes one.\n",
                            count_text(std::ssize(public_ops()), "op"));
}

std::string portrait(const Declaration& op, Format format) {
  std::string call = "tessera plan " + op.schema.name;
  for (const Parameter& parameter : op.schema.parameters) {
    if (parameter.default_value) continue;
    call += !parameter.takes_tensors() ? fmt::format(" --arg {}=VALUE", parameter.name)
            : parameter.is_list        ? " TENSOR..."
                                       : " TENSOR";
  }
  if (op.schema.name == "redistribute") call = "tessera plan redistribute TENSOR --to PLACEMENTS";
  const auto title = [&](std::string_view words) { return styled(words, kBold, format) + '\n'; };
  return title(fmt::format("{} ({}; {})", op.schema.name, op.family, nature_of(op))) +
         wrapped(fmt::format("{}", fmt::join(find_op(op.schema.name).forms(), "\n")), 2, 4, ',') +
         '\n' + title("Under sharding") +
         wrapped(op.sharding.empty() ? "Only other ops call it." : op.sharding, 2) + '\n' +
         title("For the rule and the candidates of one call") + "  " + call + " --mesh MESH\n";
}

}  // namespace

std::string describe_ops(const std::string& op, Format format) {
  if (format == Format::markdown) return markdown_page();
  if (!op.empty()) {
    const Declaration& found = find_declaration(op);
    return format == Format::json ? to_string(to_json(found)) + '\n' : portrait(found, format);
  }
  if (format != Format::json) return overview(format);
  Json all = Json::list();
  for (const Declaration* each : public_ops()) all.add(to_json(*each));
  return to_string(all) + '\n';
}

}  // namespace tessera::cli
