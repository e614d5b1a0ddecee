#include <filesystem>
#include <map>
#include <set>

#include "src/cli/commands.h"
#include "src/cli/generate/manifest.h"
#include "src/cli/generate/typed_call.h"
#include "src/io/file.h"

namespace tessera::cli {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHeader = R"({notice}
#pragma once

#include <tessera/extend.h>

#include <cmath>

namespace {space} {{
{declarations}
/// Adds all ops of this namespace to the registry, unless they are there. A typed call does so for
/// its own op.
void define_ops();

}}  // namespace {space}
)";

constexpr const char* kDeclarations = R"(
{call}
/// Its entry in the registry.
const tessera::Op& op_{name}();

/// Yours to write: fills in all but the schema.
void describe_{name}(tessera::OpDefinition& op);
)";

constexpr const char* kSource = R"({notice}
#include "{space}_ops.h"

namespace {space} {{
{definitions}
void define_ops() {{
{registrations}}}

}}  // namespace {space}
)";

constexpr const char* kDefinitions = R"(
const tessera::Op& op_{name}() {{
  static const tessera::Op* const op = [] {{
    tessera::OpDefinition definition;
    describe_{name}(definition);
    definition.schema = {schema};
    return &tessera::define_op(std::move(definition), {{{manifest}, {line}}});
  }}();
  return *op;
}}

{call})";

constexpr const char* kPlaceholder = R"(// {schema}
// This file is yours: Tessera never writes it again. Rename it to .cu for a CUDA kernel.
#include "{space}_ops.h"

namespace ts = tessera;

void {space}::describe_{name}(ts::OpDefinition& op) {{
  // Check the arguments, and give each result its shape and dtype.
  op.shapes = [](const ts::Arguments& /*args*/, ts::Rule& rule) {{
{outputs}  }};
{view}
  // Without factors it runs replicated.
  // op.sharding = [](const ts::Arguments& args, ts::Rule& rule) {{ rule.broadcast_factors(); }};

  // Without a kernel it plans and dry-runs, and refuses to compute.
  // op.cpu = [](const ts::Arguments& args, ts::LocalCall& call) {{ ... }};
  // op.cuda = [](const ts::Arguments& args, ts::LocalCall& call) {{ ... }};

  // op.gradient = [](const ts::Arguments& args, ts::Backward& node) {{ node.set(0, ...); }};
}}
)";

constexpr const char* kPlaceholderView = R"(
  // Return this rank's part of the result, as a view of `call.input`.
  op.view = [](const ts::Arguments& /*args*/, const ts::ViewCall& /*call*/) {
    return std::optional<ts::Array>();
  };
)";

// What one namespace has gathered.
struct Group {
  std::set<std::string> identifiers = {"define_ops"};
  std::string declarations;
  std::string definitions;
  std::string registrations;
};

// A file that has the text already keeps its time, so that nothing is compiled again.
void write(const fs::path& path, const std::string& text) {
  std::error_code error;
  if (fs::exists(path, error) && File(path, "rb").read_rest() == text) return;
  fs::create_directories(path.parent_path(), error);
  require(!error, "cannot make the folder '{}': {}", path.parent_path().string(), error.message());
  File(path, "wb").write(text);
}

std::string placeholder_for(const Schema& schema, const TypedCall& call) {
  std::string outputs;
  for (const Return& result : schema.returns) {
    const std::string model =
        result.written_to < 0
            ? "rule.inputs[0]->"
            : fmt::format("rule.input(\"{}\").", schema.parameters[result.written_to].name);
    outputs += fmt::format("    rule.output({0}shape, {0}dtype);  // {1}\n", model, result.name);
  }
  return fmt::format(kPlaceholder, fmt::arg("schema", schema.text), fmt::arg("space", call.space),
                     fmt::arg("name", call.name), fmt::arg("outputs", outputs),
                     fmt::arg("view", schema.is_view() ? kPlaceholderView : ""));
}

class Writer {
 public:
  explicit Writer(const GenerateOptions& options)
      : options_(options), manifest_(fs::path(options.manifest).filename()) {}

  void add(const ManifestEntry& entry) {
    const TypedCall call(entry.schema);
    Group& group = groups_[call.space];
    for (const std::string& identifier : call.identifiers) {
      require(group.identifiers.insert(identifier).second,
              "it needs the C++ name '{}::{}', which is taken: rename it", call.space, identifier);
    }
    group.declarations +=
        fmt::format(kDeclarations, fmt::arg("name", call.name), fmt::arg("call", call.declaration));
    group.definitions +=
        fmt::format(kDefinitions, fmt::arg("name", call.name), fmt::arg("call", call.definition),
                    fmt::arg("schema", literal_of(entry.schema.text)),
                    fmt::arg("manifest", literal_of(manifest_)), fmt::arg("line", entry.line));
    group.registrations += fmt::format("  op_{}();\n", call.name);
    placeholders_[fs::path(options_.kernels) / call.space / call.name] =
        placeholder_for(entry.schema, call);
  }

  // Returns the sources to compile, one on each line.
  std::string write_all() const {
    const fs::path folder = options_.output;
    const std::string notice = fmt::format("// Generated from {}. Changes are lost.", manifest_);
    std::string sources, includes, calls;
    const auto write_source = [&](const fs::path& path, const std::string& text) {
      write(path, text);
      sources += path.string() + '\n';
    };
    for (const auto& [space, group] : groups_) {
      write(folder / (space + "_ops.h"),
            fmt::format(kHeader, fmt::arg("notice", notice), fmt::arg("space", space),
                        fmt::arg("declarations", group.declarations)));
      write_source(folder / (space + "_ops.cpp"),
                   fmt::format(kSource, fmt::arg("notice", notice), fmt::arg("space", space),
                               fmt::arg("definitions", group.definitions),
                               fmt::arg("registrations", group.registrations)));
      includes += fmt::format("#include \"{}_ops.h\"\n", space);
      calls += fmt::format("  {}::define_ops();\n", space);
    }
    if (options_.is_plugin) {
      write_source(folder / "plugin.cpp",
                   fmt::format("{}\n{}\nTESSERA_PLUGIN {{\n{}}}\n", notice, includes, calls));
    }
    for (const auto& [stem, text] : placeholders_) {
      const std::string path = stem + (fs::exists(stem + ".cu") ? ".cu" : ".cpp");
      if (!fs::exists(path)) write(path, text);
      sources += path + '\n';
    }
    return sources;
  }

 private:
  const GenerateOptions& options_;
  const std::string manifest_;
  std::map<std::string, Group> groups_;
  std::map<std::string, std::string> placeholders_;
};

}  // namespace

std::string generate(const GenerateOptions& options) {
  Writer writer(options);
  for (const ManifestEntry& entry : read_manifest(options.manifest)) {
    at_place(fmt::format("{}:{}", options.manifest, entry.line), [&] { writer.add(entry); });
  }
  return writer.write_all();
}

}  // namespace tessera::cli
