#pragma once

// Rows that one block multiplies by the same expert. They are neighbours in the order that route_experts.cu writes.
struct RowTile {
  int expert;  // negative for the rows that name no expert
  int first;
  int count;  // 0 in a spare tile
};
