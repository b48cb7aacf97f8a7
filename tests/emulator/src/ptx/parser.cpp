#include <algorithm>
#include <bit>
#include <map>
#include <optional>

#include "ptx/syntax.h"
#include "ptx/tokens.h"

namespace emulator {
namespace {

class Parser {
 public:
  explicit Parser(std::string_view ptx) : tokens_(ptx) {}

  Syntax module() {
    while (!tokens_.done()) module_directive();
    // .file directives come after the code that refers to them, so statements have held the file's number until now.
    for (Entry& entry : syntax_.entries) {
      for (Statement& statement : entry.statements) statement.source.file = files_[statement.source.file];
    }
    return std::move(syntax_);
  }

 private:
  void module_directive() {
    if (tokens_.take(".visible") || tokens_.take(".extern") || tokens_.take(".weak")) return;
    if (tokens_.take(".version") || tokens_.take(".address_size")) {
      tokens_.next();
    } else if (tokens_.take(".target")) {
      const std::string target = tokens_.next();
      if (std::sscanf(target.c_str(), "sm_%d%c", &syntax_.architecture, &syntax_.architecture_suffix) < 1) {
        tokens_.reject("unknown target " + target);
      }
      while (tokens_.take(",")) tokens_.next();
    } else if (tokens_.take(".file")) {
      const std::string number = tokens_.next(), quoted(tokens_.peek());
      files_[number] = quoted.substr(1, quoted.size() - 2);
      tokens_.skip_line();
    } else if (tokens_.take(".section") || tokens_.take(".func") || tokens_.take(".pragma")) {
      skip_definition();  // A function matters only if it is called, and `call` is refused.
    } else if (tokens_.take(".entry")) {
      syntax_.entries.push_back(entry());
    } else {
      declaration(syntax_.variables, 0);
    }
  }

  void skip_definition() {
    for (int depth = 0;;) {
      const std::string token = tokens_.next();
      depth += (token == "{") - (token == "}");
      if (depth == 0 && (token == "}" || token == ";")) return;
    }
  }

  Entry entry() {
    Entry entry{.name = tokens_.next()};
    tokens_.expect("(");
    while (!tokens_.take(")")) {
      auto [variable, type] = variable_kind();
      declarator(variable, type, entry.variables);
      tokens_.take(",");
    }
    while (!tokens_.take("{")) entry_directive(entry);
    body(entry);
    return entry;
  }

  void entry_directive(Entry& entry) {
    if (tokens_.take(".maxntid")) {
      const Dim3 block = dimensions();
      entry.max_threads = block[0] * block[1] * block[2];
    } else if (tokens_.take(".reqntid")) {
      entry.required_block = dimensions();
      entry.max_threads = entry.required_block[0] * entry.required_block[1] * entry.required_block[2];
    } else if (tokens_.take(".minnctapersm") || tokens_.take(".maxnreg")) {
      integer();
    } else {
      tokens_.reject("unknown directive " + tokens_.next());
    }
  }

  void body(Entry& entry) {
    SourceLine source;
    for (int scope = 0; scope >= 0;) {
      if (tokens_.take(";")) continue;
      if (tokens_.take("{")) {
        entry.enclosing_scope.push_back(scope);
        scope = entry.enclosing_scope.size() - 1;
      } else if (tokens_.take("}")) {
        scope = entry.enclosing_scope[scope];
      } else if (tokens_.take(".loc")) {
        source = {tokens_.next(), static_cast<int>(integer())};
        tokens_.skip_line();
      } else if (tokens_.take(".pragma")) {
        skip_definition();
      } else if (tokens_.peek().starts_with('.')) {
        declaration(entry.variables, scope);
      } else {
        label_or_statement(entry, scope, source);
      }
    }
  }

  void label_or_statement(Entry& entry, int scope, const SourceLine& source) {
    Statement statement{.text = tokens_.statement_text(), .scope = scope, .ptx_line = tokens_.line(), .source = source};
    if (tokens_.take("@")) statement.guard = operand();
    statement.opcode = tokens_.next();
    if (tokens_.take(":")) {
      Label label{statement.opcode, scope, static_cast<uint32_t>(entry.statements.size())};
      if (tokens_.take(".branchtargets")) label.targets = terms();
      entry.labels.push_back(label);
      return;
    }
    while (tokens_.peek().starts_with('.')) statement.opcode += tokens_.next();
    while (!tokens_.take(";")) {
      const bool paired = tokens_.take("|");
      if (!paired && !statement.operands.empty()) tokens_.expect(",");
      statement.operands.push_back(operand());
      statement.operands.back().paired = paired;
    }
    entry.statements.push_back(std::move(statement));
  }

  Operand operand() {
    Operand operand;
    if (const bool braces = tokens_.take("{"); braces || tokens_.take("(")) {
      operand = {Operand::kGroup, terms()};
      tokens_.expect(braces ? "}" : ")");
      return operand;
    }
    if (tokens_.take("[")) operand.kind = Operand::kAddress;
    operand.negated = tokens_.take("!");
    operand.terms = {term()};
    while (tokens_.take("+") || tokens_.peek() == "-") operand.offset += integer();
    if (operand.kind == Operand::kAddress) tokens_.expect("]");
    return operand;
  }

  void declaration(std::vector<Variable>& variables, int scope) {
    auto [variable, type] = variable_kind();
    variable.scope = scope;
    do declarator(variable, type, variables);
    while (tokens_.take(","));
    tokens_.expect(";");
  }

  // The directives before a variable's name.
  std::pair<Variable, Type> variable_kind() {
    static const std::map<std::string, Space> spaces{{".reg", Space::kRegister},  {".param", Space::kParam},
                                                     {".shared", Space::kShared}, {".local", Space::kLocal},
                                                     {".global", Space::kGlobal}, {".const", Space::kConst}};
    const std::string space = tokens_.next();
    if (!spaces.contains(space)) tokens_.reject("unknown directive " + space);
    Variable variable{.space = spaces.at(space)};
    const Type* type = nullptr;
    bool describes_pointee = false;
    while (tokens_.peek().starts_with('.')) {
      const std::string word = tokens_.next();
      if (word == ".align") {
        const uint64_t alignment = integer();
        if (!describes_pointee) variable.alignment = alignment;
      } else if (word == ".ptr" || (describes_pointee && spaces.contains(word))) {
        describes_pointee = true;
      } else if (!(type = find_type(word.substr(1)))) {
        tokens_.reject("unknown directive " + word);
      }
    }
    if (!type) tokens_.reject("a variable has no type");
    variable.bytes = type->bytes();
    variable.is_predicate = type->kind == Type::kPredicate;
    variable.alignment = std::max(variable.alignment, variable.bytes);
    return {variable, *type};
  }

  // name, name<count>, name[size] or name[size] = {values}
  void declarator(Variable variable, const Type& type, std::vector<Variable>& variables) {
    const std::string name = variable.name = tokens_.next();
    if (tokens_.take("<")) {
      for (int index = 0, count = integer(); index < count; ++index) {
        variable.name = name + std::to_string(index);
        variables.push_back(variable);
      }
      return tokens_.expect(">");
    }
    while (tokens_.take("[")) {
      variable.bytes *= tokens_.peek() == "]" ? 0 : integer();
      tokens_.expect("]");
    }
    if (tokens_.take("=")) {
      for (const std::string& literal : operand().terms) {
        const uint64_t bits = literal_bits(literal, type);
        variable.initial.append(reinterpret_cast<const char*>(&bits), std::min(type.bytes(), 8));
      }
      variable.bytes = std::max<uint64_t>(variable.bytes, variable.initial.size());
    }
    variables.push_back(variable);
  }

  Dim3 dimensions() {
    Dim3 size{1, 1, 1};
    for (int axis = 0; axis < 3 && (axis == 0 || tokens_.take(",")); ++axis) size[axis] = integer();
    return size;
  }

  std::vector<std::string> terms() {
    std::vector<std::string> list{term()};
    while (tokens_.take(",")) list.push_back(term());
    return list;
  }

  std::string term() { return tokens_.take("-") ? "-" + tokens_.next() : tokens_.next(); }
  int64_t integer() { return literal_bits(term(), kB64); }

  Tokens tokens_;
  Syntax syntax_;
  std::map<std::string, std::string> files_;
};

}  // namespace

Syntax parse(std::string_view ptx) { return Parser(ptx).module(); }

uint64_t literal_bits(const std::string& literal, const Type& type) {
  const char* text = literal.c_str();
  const char prefix = literal.size() > 2 && text[0] == '0' ? std::tolower(text[1]) : 0;
  char* end = nullptr;
  uint64_t bits = 0;
  std::optional<double> real;  // set where the literal must be converted to the type
  if (prefix == 'f' || prefix == 'd') {
    bits = std::strtoull(text + 2, &end, 16);
    if (prefix == 'f' && type.name == "f64") real = std::bit_cast<float>(static_cast<uint32_t>(bits));
    if (prefix == 'd' && type.name == "f32") real = std::bit_cast<double>(bits);
  } else if (literal.find('.') != literal.npos) {
    real = std::strtod(text, &end);
  } else {
    bits = prefix == 'b' ? std::strtoull(text + 2, &end, 2) : std::strtoull(text, &end, 0);
    end += *end == 'U';
  }
  if (*end || end == text) fail(INVALID_PTX, "'", literal, "' is neither a declared name nor a number");
  if (!real) return bits;
  return type.bits == 64 ? std::bit_cast<uint64_t>(*real) : std::bit_cast<uint32_t>(static_cast<float>(*real));
}

}  // namespace emulator
