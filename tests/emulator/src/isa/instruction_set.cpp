#include "isa/instruction_set.h"

namespace emulator {

Instruction decode(const Statement& statement, Symbols& symbols) {
  static const InstructionSet known = [] {
    InstructionSet all;
    for (auto family :
         {async_copy_instructions, bit_instructions, collective_instructions, comparison_instructions,
          control_instructions, conversion_instructions, float_instructions, integer_instructions, matrix_instructions,
          mbarrier_instructions, memory_instructions, move_instructions, warpgroup_instructions}) {
      all.merge(family());
    }
    return all;
  }();

  Decoder decoder(statement, symbols);
  const std::string mnemonic(decoder.mnemonic());
  const Type* type = decoder.peek_type();
  const auto found =
      known.find(type && type->is_float() && known.contains(mnemonic + ".f") ? mnemonic + ".f" : mnemonic);
  if (found == known.end()) decoder.reject("unknown instruction");
  return decoder.finish(found->second(decoder));
}

}  // namespace emulator
