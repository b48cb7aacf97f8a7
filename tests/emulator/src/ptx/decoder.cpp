#include "ptx/decoder.h"

#include <algorithm>

#include "ptx/symbols.h"

namespace emulator {

Decoder::Decoder(const Statement& statement, Symbols& symbols) : statement_(statement), symbols_(symbols) {
  std::string_view rest = statement.opcode;
  for (size_t dot; (dot = rest.rfind('.')) != rest.npos; rest = rest.substr(0, dot)) {
    modifiers_.insert(modifiers_.begin(), rest.substr(dot + 1));
  }
  mnemonic_ = rest;
  if (!statement.guard.terms.empty()) instruction.guard = resolve(statement.guard, 0, kPred);
  instruction.reads.clear();
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::optional<int> Decoder::take_any(Names modifiers) {
  for (const std::string_view& modifier : modifiers) {
    if (take(modifier)) return &modifier - modifiers.begin();
  }
  return std::nullopt;
}

int Decoder::choose(Names modifiers) {
  if (const auto position = take_any(modifiers)) return *position;
  std::string expected;
  for (std::string_view modifier : modifiers) expected += concat(expected.empty() ? "." : " or .", modifier);
  reject("unknown form: expected " + expected);
}

void Decoder::require(Names modifiers) {
  for (std::string_view modifier : modifiers) choose({modifier});
}

const Type* Decoder::peek_type() const {
  const auto found = std::ranges::find_if(modifiers_, find_type);
  return found == modifiers_.end() ? nullptr : find_type(*found);
}

Type Decoder::type() {
  const Type* type = peek_type();
  if (!type) reject("unknown type");
  take(type->name);
  return *type;
}

Space Decoder::space() {
  if (take("global")) return Space::kGlobal;
  if (take_any({"shared", "shared::cta"})) return Space::kShared;
  if (take_any({"param", "param::entry"})) return Space::kParam;
  if (take("local")) return Space::kLocal;
  return take("const") ? Space::kConst : Space::kGeneric;
}

const Operand* Decoder::peek_operand(size_t ahead) const {
  const size_t index = taken_operands_ + ahead;
  return index < statement_.operands.size() ? &statement_.operands[index] : nullptr;
}

const Operand& Decoder::next_operand() {
  if (!peek_operand()) reject("too few operands");
  return statement_.operands[taken_operands_++];
}

Register Decoder::resolve(const Operand& operand, size_t term, const Type& type) {
  const std::string& name = operand.terms[term];
  const int64_t offset = operand.kind == Operand::kAddress ? 0 : operand.offset;
  Register found;
  if (const auto* named = symbols_.find<Register>(name, statement_.scope)) {
    if (offset) reject("an offset from a register");
    found = *named;
    instruction.reads.push_back(found.row);
  } else {
    const auto* address = symbols_.find<uint64_t>(name, statement_.scope);
    found = constant((address ? *address : literal_bits(name, type)) + offset);
  }
  if (found.words * 4 < type.bytes()) reject(concat(name, " is too narrow"));
  found.negated = operand.negated;
  return found;
}

std::vector<Register> Decoder::sources(const Type& type, size_t count) {
  const Operand& operand = next_operand();
  if (operand.kind == Operand::kAddress || operand.terms.size() != count) reject(concat("expected ", count, " values"));
  std::vector<Register> registers;
  for (size_t term = 0; term < count; ++term) registers.push_back(resolve(operand, term, type));
  return registers;
}

std::vector<Register> Decoder::targets(const Type& type, size_t count) {
  const Operand* operand = peek_operand();
  const std::vector<Register> registers = sources(type, count);
  for (const std::string& name : operand->terms) {
    if (!symbols_.find<Register>(name, statement_.scope)) reject(concat(name, " is not a register"));
    instruction.writes.push_back(instruction.reads.back());
    instruction.reads.pop_back();
  }
  return registers;
}

Register Decoder::source(const Type& type) { return sources(type, 1)[0]; }
Register Decoder::target(const Type& type) { return targets(type, 1)[0]; }
Register Decoder::constant(uint64_t bits) { return symbols_.constant(bits); }
uint64_t Decoder::literal() { return literal_bits(next_operand().terms[0], kB64); }

std::optional<Register> Decoder::paired_predicate() {
  if (!peek_operand() || !peek_operand()->paired) return std::nullopt;
  return target(kPred);
}

Address Decoder::address() {
  const Operand& operand = next_operand();
  if (operand.kind != Operand::kAddress) reject("expected an address");
  instruction.profiled = true;
  return {resolve(operand, 0, kB32), operand.offset};
}

std::vector<uint32_t> Decoder::branch_targets() {
  const auto label = [&](const std::string& name) {
    const auto* found = symbols_.find<const Label*>(name, statement_.scope);
    if (!found) reject(concat("unknown label ", name));
    return *found;
  };
  const Label* named = label(next_operand().terms[0]);
  if (named->targets.empty()) return {named->pc};
  std::vector<uint32_t> targets;
  for (const std::string& name : named->targets) targets.push_back(label(name)->pc);
  return targets;
}

void Decoder::require_architecture(int oldest) const {
  if (symbols_.architecture < oldest) reject(concat("the target must be sm_", oldest, " or later"));
}

void Decoder::require_sm_90a() const {
  if (symbols_.architecture != 90 || symbols_.architecture_suffix != 'a') reject("the target must be sm_90a");
}

Instruction Decoder::finish(Action action) {
  if (!modifiers_.empty()) reject(concat("unknown modifier .", modifiers_[0]));
  if (peek_operand()) reject("too many operands");
  instruction.action = std::move(action);
  return std::move(instruction);
}

void Decoder::reject(std::string_view reason) const { fail(INVALID_PTX, reason); }

}  // namespace emulator
