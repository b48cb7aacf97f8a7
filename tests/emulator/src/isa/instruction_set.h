// Every instruction is a function from a statement to the action that runs it, listed at the end of its family's file.
#pragma once

#include <map>
#include <string>

#include "ptx/decoder.h"

namespace emulator {

// By mnemonic. Where the floating-point forms are a function of their own, its key is the mnemonic and ".f".
using InstructionSet = std::map<std::string, Action (*)(Decoder&)>;

InstructionSet async_copy_instructions();
InstructionSet bit_instructions();
InstructionSet collective_instructions();
InstructionSet comparison_instructions();
InstructionSet control_instructions();
InstructionSet conversion_instructions();
InstructionSet float_instructions();
InstructionSet integer_instructions();
InstructionSet matrix_instructions();
InstructionSet mbarrier_instructions();
InstructionSet memory_instructions();
InstructionSet move_instructions();
InstructionSet warpgroup_instructions();

Instruction decode(const Statement& statement, Symbols& symbols);

}  // namespace emulator
