// Lays out a kernel's variables, and decodes its statements.
#include <algorithm>
#include <set>

#include "checks/stamp.h"
#include "isa/instruction_set.h"
#include "ptx/symbols.h"

namespace emulator {
namespace {

uint64_t round_up(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

uint64_t place(const Variable& variable, uint64_t& used) {
  used = round_up(used, variable.alignment) + variable.bytes;
  return used - variable.bytes;
}

// The module's shared variables take room only in the kernels that name them.
std::vector<Variable> visible_variables(const Entry& entry, const Syntax& module) {
  std::set<std::string_view> named;
  for (const Statement& statement : entry.statements) {
    for (const Operand& operand : statement.operands) named.insert(operand.terms.begin(), operand.terms.end());
  }
  std::vector<Variable> variables;
  for (const Variable& variable : module.variables) {
    if (named.contains(variable.name)) variables.push_back(variable);
  }
  variables.insert(variables.end(), entry.variables.begin(), entry.variables.end());
  // Dynamic shared memory, which has no size, comes after all the static.
  std::ranges::stable_partition(variables, &Variable::bytes);
  return variables;
}

void define_variables(const std::vector<Variable>& variables, const std::map<std::string, uint64_t>& addresses,
                      Kernel& kernel, Symbols& symbols) {
  uint64_t dynamic_alignment = 1;
  for (const Variable& variable : variables) {
    if (!variable.bytes) dynamic_alignment = std::max(dynamic_alignment, variable.alignment);
  }
  for (const Variable& variable : variables) {
    const auto define = [&](Symbols::Meaning meaning) { symbols.define(variable.name, variable.scope, meaning); };
    if (variable.space == Space::kRegister) {
      Register made = symbols.new_register(variable.bytes);
      made.is_predicate = variable.is_predicate;
      define(made);
    } else if (variable.space == Space::kParam) {
      kernel.parameters.push_back({place(variable, kernel.parameter_bytes), variable.bytes});
      define(kernel.parameters.back().offset);
    } else if (variable.space == Space::kLocal) {
      define(place(variable, kernel.local_bytes));
    } else if (variable.space == Space::kShared) {
      define(variable.bytes ? place(variable, kernel.static_shared_bytes) : kernel.dynamic_shared_offset);
      kernel.dynamic_shared_offset = round_up(kernel.static_shared_bytes, dynamic_alignment);
    } else if (addresses.contains(variable.name)) {
      define(addresses.at(variable.name));
    }
  }
}

}  // namespace

Kernel assemble(Entry entry, const Syntax& module, const std::map<std::string, uint64_t>& addresses) {
  Kernel kernel{.name = entry.name, .max_threads = entry.max_threads, .required_block = entry.required_block};
  entry.statements.push_back({.opcode = "ret", .text = "ret"});
  if (entry.statements.size() > kMaxInstructions) fail(NOT_SUPPORTED, entry.name, " is too long for the emulator");

  Symbols symbols(kernel, entry.enclosing_scope, module);
  for (std::string_view name : kSpecialRegisters) symbols.define(std::string(name), 0, symbols.new_register(4));
  symbols.define("WARP_SZ", 0, uint64_t{kLanes});
  symbols.define("_", 0, symbols.new_register(16));
  define_variables(visible_variables(entry, module), addresses, kernel, symbols);
  for (const Label& label : entry.labels) symbols.define(label.name, label.scope, &label);

  for (const Statement& statement : entry.statements) {
    kernel.uses_wgmma |= statement.opcode.starts_with("wgmma");
    try {
      kernel.code.push_back(decode(statement, symbols));
    } catch (const Error& error) {
      fail(error.status, error.message, " in `", statement.text, "` (kernel ", entry.name, ", PTX line ",
           statement.ptx_line, ")");
    }
  }
  find_reconvergence(kernel.code);
  kernel.statements = std::move(entry.statements);
  return kernel;
}

}  // namespace emulator
