#include "machine/profile.h"

#include <algorithm>

namespace emulator {
namespace {

constexpr uint32_t kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

std::string in_quotes(const std::string& text) {
  std::string result = "\"";
  for (char c : text) (result += c == '"' || c == '\\' ? "\\" : "") += c;
  return result + '"';
}

void add_item(std::string& list, const std::string& item) { (list += list.empty() ? "" : ",") += item; }

}  // namespace

Profile::Profile(const Kernel& kernel, const Launch& launch)
    : kernel_(kernel), launch_(launch), instructions_(kernel.code.size()), block_instructions_(volume(launch.grid)) {}

void Profile::global_access(uint64_t allocation, uint64_t address, uint32_t bytes, bool is_store) {
  global_accesses_.push_back({address, allocation, bytes, is_store});
}

void Profile::shared_access(int lane, uint32_t address, uint32_t bytes) {
  // A wavefront carries 128 bytes: 8-byte accesses go by half warps, and 16-byte accesses by quarters.
  const uint32_t words = (bytes + kBankBytes - 1) / kBankBytes;
  // Accesses are aligned and equally wide, so two of them collide in all their words or in none: the first will do.
  shared_words_.emplace_back(lane * words / kBanks, address / kBankBytes);
}

void Profile::end_instruction(uint32_t pc) {
  instructions_[pc].executed += 1;
  instructions_[pc].bank_conflicts += count_bank_conflicts();
  count_traffic();
  shared_words_.clear();
  global_accesses_.clear();
}

void Profile::count_traffic() {
  std::ranges::sort(global_accesses_, {}, &GlobalAccess::address);
  GlobalAccess previous{};
  for (const GlobalAccess& access : global_accesses_) {
    Traffic& traffic = (access.is_store ? stores_ : loads_)[access.allocation];
    if (access.address != previous.address) traffic.bytes += access.bytes;
    if (access.address / kSectorBytes != previous.address / kSectorBytes) traffic.sector_bytes += kSectorBytes;
    previous = access;
  }
}

uint64_t Profile::count_bank_conflicts() {
  std::ranges::sort(shared_words_);
  const auto end = std::unique(shared_words_.begin(), shared_words_.end());  // lanes share a word by broadcast
  uint64_t conflicts = 0;
  for (auto word = shared_words_.begin(); word != end;) {
    std::array<int, kBanks> depth{};
    for (const int group = word->first; word != end && word->first == group; ++word) ++depth[word->second % kBanks];
    conflicts += std::ranges::max(depth) - 1;
  }
  return conflicts;
}

std::string Profile::json() const {
  const auto by_allocation = [](const std::map<uint64_t, Traffic>& counts) {
    std::string list;
    for (const auto& [base, sum] : counts)
      add_item(list, concat("[", base, ",", sum.bytes, ",", sum.sector_bytes, "]"));
    return list;
  };
  std::string blocks, instructions;
  for (uint64_t executed : block_instructions_) add_item(blocks, concat(executed));
  for (size_t pc = 0; pc < kernel_.code.size(); ++pc) {
    if (!kernel_.code[pc].profiled) continue;
    const Statement& statement = kernel_.statements[pc];
    add_item(instructions,
             concat("[", in_quotes(statement.opcode), ",", in_quotes(statement.source.file), ",", statement.source.line,
                    ",", instructions_[pc].executed, ",", instructions_[pc].bank_conflicts, "]"));
  }
  return concat(R"({"kernel":)", in_quotes(kernel_.name), R"(,"grid":[)", listed(launch_.grid), R"(],"block":[)",
                listed(launch_.block), R"(],"shared_bytes":)", kernel_.static_shared_bytes + launch_.shared_bytes,
                R"(,"block_instructions":[)", blocks, R"(],"loads":[)", by_allocation(loads_), R"(],"stores":[)",
                by_allocation(stores_), R"(],"instructions":[)", instructions, "]}");
}

}  // namespace emulator
