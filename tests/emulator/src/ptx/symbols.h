// What the names in one kernel stand for.
#pragma once

#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "error.h"
#include "ptx/kernel.h"

namespace emulator {

class Symbols {
 public:
  using Meaning = std::variant<Register, uint64_t /* an address */, const Label*>;

  Symbols(Kernel& kernel, const std::vector<int>& enclosing_scope, const Syntax& module)
      : architecture(module.architecture),
        architecture_suffix(module.architecture_suffix),
        kernel_(kernel),
        enclosing_scope_(enclosing_scope),
        scopes_(enclosing_scope.size()) {}

  void define(const std::string& name, int scope, Meaning meaning) { scopes_[scope][name] = meaning; }

  template <class T>
  const T* find(const std::string& name, int scope) const {
    for (; scope >= 0; scope = enclosing_scope_[scope]) {
      if (const auto found = scopes_[scope].find(name); found != scopes_[scope].end()) {
        return std::get_if<T>(&found->second);
      }
    }
    return nullptr;
  }

  Register new_register(int bytes) {
    const Register made{kernel_.rows, static_cast<uint8_t>((bytes + 3) / 4)};
    kernel_.rows += made.words;
    return made;
  }

  Register constant(uint64_t bits) {
    const auto [found, is_new] = kernel_.constants.try_emplace(bits);
    if (is_new) found->second = new_register(sizeof bits);
    return found->second;
  }

  const int architecture;  // the module's target
  const char architecture_suffix;

 private:
  Kernel& kernel_;
  const std::vector<int>& enclosing_scope_;
  std::vector<std::unordered_map<std::string, Meaning>> scopes_;
};

}  // namespace emulator
