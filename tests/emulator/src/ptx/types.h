// PTX's types and state spaces.
#pragma once

#include <cstdint>
#include <string_view>

namespace emulator {

enum class Space { kGeneric, kGlobal, kConst, kShared, kLocal, kParam, kRegister };

struct Type {
  enum Kind { kUnsigned, kSigned, kFloat, kPredicate };

  std::string_view name;
  Kind kind;
  int bits;       // of one element
  int count = 1;  // 2 for the packed types

  constexpr int bytes() const { return (bits * count + 7) / 8; }
  constexpr bool is_float() const { return kind == kFloat; }
  constexpr bool is_signed() const { return kind == kSigned; }
};

inline constexpr Type kTypes[] = {
    {"b8", Type::kUnsigned, 8},      {"b16", Type::kUnsigned, 16},   {"b32", Type::kUnsigned, 32},
    {"b64", Type::kUnsigned, 64},    {"b128", Type::kUnsigned, 128}, {"u8", Type::kUnsigned, 8},
    {"u16", Type::kUnsigned, 16},    {"u32", Type::kUnsigned, 32},   {"u64", Type::kUnsigned, 64},
    {"s8", Type::kSigned, 8},        {"s16", Type::kSigned, 16},     {"s32", Type::kSigned, 32},
    {"s64", Type::kSigned, 64},      {"f16", Type::kFloat, 16},      {"bf16", Type::kFloat, 16},
    {"f32", Type::kFloat, 32},       {"f64", Type::kFloat, 64},      {"f16x2", Type::kFloat, 16, 2},
    {"bf16x2", Type::kFloat, 16, 2}, {"f32x2", Type::kFloat, 32, 2}, {"e4m3x2", Type::kFloat, 8, 2},
    {"e5m2x2", Type::kFloat, 8, 2},  {"pred", Type::kPredicate, 1},
};

constexpr const Type* find_type(std::string_view name) {
  for (const Type& type : kTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

inline constexpr Type kB32 = *find_type("b32"), kB64 = *find_type("b64"), kF32 = *find_type("f32"),
                      kPred = *find_type("pred");

// The low bits of `value` that `type` holds, sign- or zero-extended.
constexpr uint64_t extend(uint64_t value, const Type& type) {
  const int spare = 64 - type.bits * type.count;
  return type.is_signed() ? static_cast<int64_t>(value << spare) >> spare : value << spare >> spare;
}

}  // namespace emulator
