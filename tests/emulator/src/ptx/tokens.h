// PTX text as a stream of words, directives, strings and punctuation.
#pragma once

#include <cctype>
#include <string>
#include <string_view>

#include "error.h"

namespace emulator {

class Tokens {
 public:
  explicit Tokens(std::string_view text) : text_(text) { advance(); }

  bool done() const { return token_.empty(); }
  std::string_view peek() const { return token_; }
  int line() const { return line_; }

  std::string next() {
    if (done()) reject("the text ends early");
    std::string token(token_);
    advance();
    return token;
  }

  bool take(std::string_view token) {
    if (token_ != token) return false;
    advance();
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) reject(concat("expected '", token, "', found '", token_, "'"));
  }

  void skip_line() {
    for (const int line = line_; !done() && line_ == line;) advance();
  }

  // The text from the current token to the next semicolon, with single spaces.
  std::string statement_text() const {
    std::string text;
    for (char c : text_.substr(start_, text_.find(';', start_) - start_)) {
      if (!is_space(c) || !text.ends_with(' ')) text += is_space(c) ? ' ' : c;
    }
    return text;
  }

  [[noreturn]] void reject(const std::string& reason) const { fail(INVALID_PTX, "PTX line ", line_, ": ", reason); }

 private:
  static bool is_space(unsigned char c) { return std::isspace(c); }
  static bool is_word(unsigned char c) { return std::isalnum(c) || c == '_' || c == '$' || c == '%'; }

  size_t after(std::string_view closer, size_t from) const {
    const size_t found = text_.find(closer, from);
    return found == text_.npos ? text_.size() : found + closer.size();
  }

  size_t blank_end(size_t at) const {
    while (at < text_.size()) {
      if (is_space(text_[at])) {
        ++at;
      } else if (text_.substr(at, 2) == "//") {
        at = after("\n", at);
      } else if (text_.substr(at, 2) == "/*") {
        at = after("*/", at + 2);
      } else {
        break;
      }
    }
    return at;
  }

  size_t token_end(size_t at) const {
    if (at == text_.size()) return at;
    if (text_[at] == '"') return after("\"", at + 1);
    // Directives may abut, as in `.reg.b32`, while an opcode keeps its modifiers.
    const bool directive = text_[at] == '.';
    if (!directive && !is_word(text_[at])) return at + 1;
    for (++at; at < text_.size(); ++at) {
      if (text_.substr(at, 2) == "::") {
        ++at;
      } else if (!is_word(text_[at]) && (directive || text_[at] != '.')) {
        break;
      }
    }
    return at;
  }

  void advance() {
    for (const size_t start = blank_end(start_ + token_.size()); start_ < start; ++start_) {
      line_ += text_[start_] == '\n';
    }
    token_ = text_.substr(start_, token_end(start_) - start_);
  }

  std::string_view text_, token_;
  size_t start_ = 0;
  int line_ = 1;
};

}  // namespace emulator
