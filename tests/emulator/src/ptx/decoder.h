// Hands a statement's modifiers and operands to the code that knows the instruction. What is left over is an error.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "error.h"
#include "ptx/kernel.h"

namespace emulator {

class Symbols;

struct Address {
  Register base;
  int64_t offset;
};

class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(const Statement& statement, Symbols& symbols);

  // Modifiers, in any order, except that types are taken from left to right.
  std::string_view mnemonic() const { return mnemonic_; }
  bool take(std::string_view modifier);
  std::optional<int> take_any(Names modifiers);  // the position in the list
  int choose(Names modifiers);
  void require(Names modifiers);
  const Type* peek_type() const;
  Type type();
  Space space();

  // Operands, from left to right.
  const Operand* peek_operand(size_t ahead = 0) const;
  Register target(const Type& type);
  std::optional<Register> paired_predicate();
  Register source(const Type& type);
  std::vector<Register> targets(const Type& type, size_t count);  // a { } group, or one register
  std::vector<Register> sources(const Type& type, size_t count);
  Address address();
  uint64_t literal();
  std::vector<uint32_t> branch_targets();
  Register constant(uint64_t bits);

  void require_architecture(int oldest) const;
  void require_sm_90a() const;
  Instruction finish(Action action);
  [[noreturn]] void reject(std::string_view reason) const;

  Instruction instruction;

 private:
  const Operand& next_operand();
  Register resolve(const Operand& operand, size_t term, const Type& type);

  const Statement& statement_;
  Symbols& symbols_;
  std::string_view mnemonic_;
  std::vector<std::string_view> modifiers_;
  size_t taken_operands_ = 0;
};

}  // namespace emulator
