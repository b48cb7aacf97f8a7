// What the emulator needs of a cubin: the PTX that -lineinfo embeds, and where its lines came from.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "ptx/syntax.h"

namespace emulator {

class Cubin {
 public:
  static bool has_magic(const char* image);
  explicit Cubin(const char* image);

  int architecture() const;
  std::string ptx() const;

  // By PTX line, for the lines that left machine code. The embedded text has lost its .loc directives.
  std::map<int, SourceLine> source_lines() const;

 private:
  // By function symbol and then by machine address.
  using LineTable = std::map<uint64_t, std::map<uint64_t, SourceLine>>;

  std::string_view section(const std::string& name) const;
  std::map<uint64_t, uint64_t> relocated_symbols(const std::string& section_name) const;
  LineTable line_table(const std::string& section_name) const;

  std::string_view bytes_;
  std::map<std::string, std::string_view> sections_;
};

}  // namespace emulator
