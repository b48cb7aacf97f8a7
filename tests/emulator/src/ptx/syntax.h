// A PTX module as it is written, before names are resolved and instructions decoded.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "ptx/types.h"

namespace emulator {

using Dim3 = std::array<uint32_t, 3>;

struct SourceLine {
  std::string file;
  int line = 0;
};

struct Operand {
  enum Kind { kScalar, kGroup, kAddress };

  Kind kind = kScalar;
  std::vector<std::string> terms;  // names or literals; several only in a { } group
  int64_t offset = 0;
  bool negated = false;  // !p
  bool paired = false;   // the p of d|p
};

struct Statement {
  std::string opcode, text;
  std::vector<Operand> operands;
  Operand guard;  // without terms where there is none
  int scope = 0, ptx_line = 0;
  SourceLine source;
};

struct Variable {
  std::string name;
  Space space;
  uint64_t bytes = 0, alignment = 1;  // no bytes: dynamic shared memory
  bool is_predicate = false;
  std::string initial;
  int scope = 0;
};

struct Label {
  std::string name;
  int scope;
  uint32_t pc;
  std::vector<std::string> targets;  // of .branchtargets
};

struct Entry {
  std::string name;
  std::vector<Variable> variables;
  std::vector<Label> labels;
  std::vector<Statement> statements;
  std::vector<int> enclosing_scope{-1};
  uint32_t max_threads = 1024;
  Dim3 required_block{};
};

struct Syntax {
  int architecture = 0;
  char architecture_suffix = 0;  // 'a': this architecture alone; 'f': its family
  std::vector<Variable> variables;
  std::vector<Entry> entries;
};

Syntax parse(std::string_view ptx);

// The bits of a literal that is used as `type`.
uint64_t literal_bits(const std::string& literal, const Type& type);

}  // namespace emulator
