# Prepares a public header for Doxygen, line for line. In the headers, a /// comment speaks for the
# declarations under it, up to a blank line or the next comment, and one above the namespace speaks
# for the file. Doxygen would give it to the first declaration alone.
function indent_of(text) { match(text, /^ */); return RLENGTH }

{ line[NR] = $0 }

END {
  for (first = 1; first <= NR; first = last + 1) {
    last = first
    if (line[first] !~ /^ *\/\/\/( |$)/) continue
    while (line[last + 1] ~ /^ *\/\/\//) ++last
    if (line[last + 1] ~ /^namespace/) {
      before[first - 1] = "/// @file"
      continue
    }
    if (line[last + (line[last + 1] ~ /^ *template/ ? 2 : 1)] ~ /^ *(class|struct|enum) /) continue
    depth = indent_of(line[first])
    while (line[last + 1] !~ /^( *\/\/\/.*)?$/ && indent_of(line[last + 1]) >= depth) ++last
    before[first] = before[first] "/** @{ */"
    before[last + 1] = "/** @} */"
  }
  for (i = 1; i <= NR + 1; ++i) print before[i] line[i]
}
