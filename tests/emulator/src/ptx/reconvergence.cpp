// Where lanes that part at a branch meet again: its immediate post-dominator, by Cooper, Harvey and Kennedy's method.
#include "ptx/kernel.h"

namespace emulator {
namespace {

using Graph = std::vector<std::vector<uint32_t>>;

std::vector<uint32_t> postorder(const Graph& edges, uint32_t root) {
  std::vector<uint32_t> order, stack{root}, followed(edges.size());
  std::vector<bool> seen(edges.size());
  while (!stack.empty()) {
    const uint32_t node = stack.back();
    seen[node] = true;
    if (followed[node] == edges[node].size()) {
      order.push_back(node);
      stack.pop_back();
    } else if (const uint32_t next = edges[node][followed[node]++]; !seen[next]) {
      stack.push_back(next);
    }
  }
  return order;
}

}  // namespace

void find_reconvergence(std::vector<Instruction>& code) {
  const uint32_t end = code.size(), unknown = end + 1;
  Graph successors(end + 1), predecessors(end + 1);
  for (uint32_t pc = 0; pc < end; ++pc) {
    const Instruction& instruction = code[pc];
    successors[pc] = instruction.targets;
    if (instruction.guard || instruction.flow != Flow::kBranch) {
      successors[pc].push_back(instruction.flow == Flow::kExit && !instruction.guard ? end : pc + 1);
    }
    for (uint32_t next : successors[pc]) predecessors[next].push_back(pc);
  }

  const std::vector<uint32_t> order = postorder(predecessors, end);
  std::vector<uint32_t> rank(end + 1), dominator(end + 1, unknown);
  for (uint32_t index = 0; index < order.size(); ++index) rank[order[index]] = index;
  dominator[end] = end;
  for (bool changed = true; changed;) {
    changed = false;
    for (auto pc = order.rbegin() + 1; pc != order.rend(); ++pc) {
      uint32_t common = unknown;
      for (uint32_t next : successors[*pc]) {
        if (dominator[next] == unknown) continue;
        if (common == unknown) common = next;
        while (common != next) {
          uint32_t& lower = rank[common] < rank[next] ? common : next;
          lower = dominator[lower];
        }
      }
      changed |= dominator[*pc] != common;
      dominator[*pc] = common;
    }
  }
  for (uint32_t pc = 0; pc < end; ++pc) code[pc].reconvergence = dominator[pc];
}

}  // namespace emulator
