#include "ptx/cubin.h"

#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "error.h"

namespace emulator {
namespace {

constexpr int kCudaMachine = 190;

class Reader {
 public:
  explicit Reader(std::string_view bytes, size_t at = 0) : bytes_(bytes), at_(at) {}

  size_t position() const { return at_; }
  bool done() const { return at_ >= bytes_.size(); }

  std::string_view bytes(size_t count) {
    if (at_ > bytes_.size() || count > bytes_.size() - at_) fail(INVALID_IMAGE, "the cubin is damaged");
    at_ += count;
    return bytes_.substr(at_ - count, count);
  }

  template <class T>
  T read() {
    T value;
    std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
    return value;
  }

  std::string string() {
    std::string text;
    while (const char c = read<char>()) text += c;
    return text;
  }

  int64_t leb128(bool is_signed = false) {
    uint64_t value = 0;
    for (int shift = 7; shift < 64; shift += 7) {
      const uint64_t byte = read<uint8_t>();
      value |= (byte & 0x7f) << (shift - 7);
      if (byte < 0x80) return is_signed && (byte & 0x40) ? value | ~0ull << shift : value;
    }
    fail(INVALID_IMAGE, "the cubin is damaged");
  }

 private:
  std::string_view bytes_;
  size_t at_;
};

// The driver is not told an image's size, so a truncated one could lead it off the end of the heap.
bool is_mapped(std::string_view bytes) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(bytes.data()), slack = start % getpagesize();
  return bytes.size() < (1u << 30) &&
         msync(reinterpret_cast<void*>(start - slack), bytes.size() + slack, MS_ASYNC) == 0;
}

}  // namespace

bool Cubin::has_magic(const char* image) { return std::strncmp(image, ELFMAG, SELFMAG) == 0; }

Cubin::Cubin(const char* image) {
  const auto header = Reader(std::string_view(image, sizeof(Elf64_Ehdr))).read<Elf64_Ehdr>();
  bytes_ = {image, header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr)};
  if (header.e_machine != kCudaMachine || !is_mapped(bytes_)) fail(INVALID_IMAGE, "the image is not a whole cubin");

  const auto section_header = [&](int index) {
    return Reader(bytes_, header.e_shoff + index * sizeof(Elf64_Shdr)).read<Elf64_Shdr>();
  };
  const uint64_t names = section_header(header.e_shstrndx).sh_offset;
  for (int index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr section = section_header(index);
    const std::string name = Reader(bytes_, names + section.sh_name).string();
    if (name.find("debug") != name.npos) sections_[name] = Reader(bytes_, section.sh_offset).bytes(section.sh_size);
  }
  if (sections_.empty()) fail(INVALID_IMAGE, "the cubin is damaged");
}

int Cubin::architecture() const {
  const auto header = Reader(bytes_).read<Elf64_Ehdr>();
  return header.e_flags >> (header.e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff;
}

std::string Cubin::ptx() const {
  std::string text(section(".nv_debug_ptx_txt"));
  if (text.empty()) fail(NOT_SUPPORTED, "the emulator runs the PTX inside a cubin: compile with -lineinfo");
  std::ranges::replace(text, '\0', '\n');
  return text;
}

std::map<int, SourceLine> Cubin::source_lines() const {
  std::map<int, SourceLine> lines;
  LineTable sources = line_table(".debug_line");
  for (const auto& [function, rows] : line_table(".nv_debug_line_sass")) {
    const auto& source = sources[function];
    for (const auto& [address, ptx] : rows) {
      const auto after = source.upper_bound(address);
      if (after != source.begin()) lines[ptx.line] = std::prev(after)->second;
    }
  }
  return lines;
}

std::string_view Cubin::section(const std::string& name) const {
  const auto found = sections_.find(name);
  return found == sections_.end() ? std::string_view() : found->second;
}

std::map<uint64_t, uint64_t> Cubin::relocated_symbols(const std::string& section_name) const {
  std::map<uint64_t, uint64_t> symbols;
  for (const bool has_addend : {false, true}) {
    for (Reader reader(section((has_addend ? ".rela" : ".rel") + section_name)); !reader.done();) {
      const auto relocation = reader.read<Elf64_Rel>();
      symbols[relocation.r_offset] = ELF64_R_SYM(relocation.r_info);
      if (has_addend) reader.read<int64_t>();
    }
  }
  return symbols;
}

// Runs a DWARF 2 or 3 line program.
Cubin::LineTable Cubin::line_table(const std::string& section_name) const {
  enum { kExtended, kCopy, kAdvancePc, kAdvanceLine, kSetFile, kConstAddPc = 8, kFixedAdvancePc };
  enum { kEndSequence = 1, kSetAddress };

  LineTable table;
  auto symbols = relocated_symbols(section_name);
  for (Reader reader(section(section_name)); !reader.done();) {
    const size_t length = reader.read<uint32_t>(), end = reader.position() + length;
    reader.bytes(2);  // version
    const size_t header_length = reader.read<uint32_t>(), program = reader.position() + header_length;
    reader.bytes(2);  // address unit and default is_stmt, both 1
    const int line_base = reader.read<int8_t>(), line_range = std::max<int>(reader.read<uint8_t>(), 1);
    const int first_special = reader.read<uint8_t>();
    const std::string_view argument_counts = reader.bytes(first_special - 1);
    while (!reader.string().empty()) continue;  // directories
    std::map<int64_t, std::string> files;
    for (int number = 1; !(files[number] = reader.string()).empty(); ++number) {
      for (int field = 0; field < 3; ++field) reader.leb128();
    }
    reader.bytes(program - reader.position());

    int64_t function = 0, address = 0, file = 1;
    int line = 1;
    while (reader.position() < end) {
      const int opcode = reader.read<uint8_t>();
      if (opcode >= first_special) {
        address += (opcode - first_special) / line_range;
        line += line_base + (opcode - first_special) % line_range;
        table[function][address] = {files[file], line};
      } else if (opcode == kExtended) {
        Reader extended(reader.bytes(reader.leb128()));
        const int kind = extended.read<uint8_t>();
        if (kind == kEndSequence) file = line = 1;
        if (kind == kSetAddress) function = symbols[reader.position() - 8], address = extended.read<int64_t>();
      } else if (opcode == kCopy) {
        table[function][address] = {files[file], line};
      } else if (opcode == kAdvancePc) {
        address += reader.leb128();
      } else if (opcode == kAdvanceLine) {
        line += reader.leb128(true);
      } else if (opcode == kSetFile) {
        file = reader.leb128();
      } else if (opcode == kConstAddPc) {
        address += (255 - first_special) / line_range;
      } else if (opcode == kFixedAdvancePc) {
        address += reader.read<uint16_t>();
      } else {
        for (int argument = 0; argument < argument_counts[opcode - 1]; ++argument) reader.leb128();
      }
    }
  }
  return table;
}

}  // namespace emulator
