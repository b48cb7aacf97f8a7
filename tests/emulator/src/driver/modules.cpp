// Loading modules, and launching their kernels.
#include <cstring>
#include <span>

#include "driver/api.h"
#include "driver/devices.h"
#include "driver/streams.h"
#include "machine/global_memory.h"
#include "machine/launch.h"
#include "ptx/cubin.h"

namespace emulator {
namespace {

struct Function {
  Kernel kernel;
  Context context;  // as it was at the load
  int64_t dynamic_shared_limit;
};

struct Module {
  std::map<std::string, Function*> functions;
  std::map<std::string, uint64_t> variables;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  Dim3 grid, block;
  uint32_t shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  uint32_t attribute_count;
};

void require_runnable(int built_for, char suffix, bool is_machine_code, int device) {
  const int own = card(device).architecture;
  const bool bound_to_family = is_machine_code || suffix == 'f';
  if (own < built_for || (suffix == 'a' && own != built_for) || (bound_to_family && own / 10 != built_for / 10)) {
    fail(NO_BINARY_FOR_GPU, "code for sm_", built_for, std::string(suffix != 0, suffix), " cannot run on sm_", own);
  }
}

Syntax read_image(const char* image, int device) {
  if (!Cubin::has_magic(image)) {
    if (!std::strstr(image, ".target")) fail(INVALID_IMAGE, "the image is neither a cubin nor PTX");
    return parse(image);
  }
  const Cubin cubin(image);
  require_runnable(cubin.architecture(), 0, true, device);
  Syntax syntax = parse(cubin.ptx());
  const std::map<int, SourceLine> lines = cubin.source_lines();
  for (Entry& entry : syntax.entries) {
    for (Statement& statement : entry.statements) {
      // A statement that left no machine code of its own takes the line of the one before.
      const auto after = lines.upper_bound(statement.ptx_line);
      if (after != lines.begin()) statement.source = std::prev(after)->second;
    }
  }
  return syntax;
}

void load(Module** handle, const char* image) {
  const Context& context = current_context();
  if (!image) fail(INVALID_VALUE, "there is no image");
  Syntax syntax = read_image(image, context.device);
  require_runnable(syntax.architecture, syntax.architecture_suffix, false, context.device);

  Module module;
  for (const Variable& variable : syntax.variables) {
    if (variable.space == Space::kShared) continue;
    const auto allocation = GlobalMemory::reserve(variable.bytes, context.device, context.id);
    allocation->initialised = nullptr;
    std::memcpy(host_pointer(allocation->base), variable.initial.data(), variable.initial.size());
    global_memory().commit(allocation);
    module.variables[variable.name] = allocation->base;
  }
  for (Entry& entry : syntax.entries) {
    Kernel kernel = assemble(std::move(entry), syntax, module.variables);
    const int64_t limit = kDefaultSharedLimit - kernel.static_shared_bytes;
    Function* function = Handles<Function>::add({std::move(kernel), context, limit});
    module.functions[function->kernel.name] = function;
  }
  *handle = Handles<Module>::add(std::move(module));
}

void unload(Module* module) {
  for (const auto& [name, function] : Handles<Module>::get(module)->functions) Handles<Function>::remove(function);
  for (const auto& [name, address] : module->variables) {
    if (global_memory().find_live(address)) global_memory().release(address);
  }
  Handles<Module>::remove(module);
}

void get_function(Function** function, Module* module, const char* name) {
  if (!Handles<Module>::get(module)->functions.contains(name)) fail(NOT_FOUND, "the module has no kernel ", name);
  *function = module->functions[name];
}

enum FunctionAttribute { kMaxThreads, kStaticSharedBytes, kMaxDynamicSharedBytes = 8, kCarveOut };

void set_attribute(Function* handle, int attribute, int value) {
  Function& function = *Handles<Function>::get(handle);
  if (attribute == kMaxDynamicSharedBytes) {
    const int64_t room = card(function.context.device).block_shared_kib * kKiB - function.kernel.static_shared_bytes;
    if (value < 0 || value > room)
      fail(INVALID_VALUE, value, " bytes of dynamic shared memory: the card allows ", room);
    function.dynamic_shared_limit = value;
  } else if (attribute != kCarveOut) {
    fail(NOT_SUPPORTED, "the emulator lacks function attribute ", attribute);
  } else if (value < -1 || value > 100) {
    fail(INVALID_VALUE, "a carve-out of ", value, " per cent");
  }
}

void get_attribute(int* value, int attribute, Function* handle) {
  const Function& function = *Handles<Function>::get(handle);
  const std::map<int, int64_t> attributes{{kMaxThreads, function.kernel.max_threads},
                                          {kStaticSharedBytes, function.kernel.static_shared_bytes},
                                          {kMaxDynamicSharedBytes, function.dynamic_shared_limit}};
  if (!attributes.contains(attribute)) fail(NOT_SUPPORTED, "the emulator lacks function attribute ", attribute);
  *value = attributes.at(attribute);
}

void check_limits(const Function& function, const Launch& launch) {
  const Kernel& kernel = function.kernel;
  const auto check = [&](bool holds, const auto&... reason) {
    if (!holds) fail(INVALID_VALUE, "launch of ", kernel.name, ": ", reason...);
  };
  const auto fits = [](const Dim3& size, const Dim3& most) {
    return volume(size) && size[0] <= most[0] && size[1] <= most[1] && size[2] <= most[2];
  };
  check(fits(launch.grid, {INT32_MAX, 65535, 65535}), "the grid (", listed(launch.grid), ") is empty or too large");
  check(fits(launch.block, {1024, 1024, 64}), "the block (", listed(launch.block), ") is empty or too large");
  check(volume(launch.block) <= kernel.max_threads, "the kernel allows ", kernel.max_threads, " threads in a block");
  check(!volume(kernel.required_block) || launch.block == kernel.required_block, "the block must be (",
        listed(kernel.required_block), ")");
  check(launch.shared_bytes <= function.dynamic_shared_limit, launch.shared_bytes,
        " bytes of dynamic shared memory, but the kernel's opt-in limit is ", function.dynamic_shared_limit);
}

void launch_with_attributes(const LaunchConfig* config, Function* handle, void** arguments, void** extra) {
  enum { kIgnored = 0, kProgrammaticStreamSerialization = 6 };
  const Context& context = current_context();
  const std::shared_ptr<Function> function = Handles<Function>::get(handle);
  if (function->context.id != context.id || context_of(config->stream).id != context.id) {
    fail(INVALID_HANDLE, "the kernel or the stream belongs to another context");
  }
  if (extra) fail(NOT_SUPPORTED, "the emulator takes arguments through kernelParams alone");

  Launch launch{config->grid, config->block, config->shared_bytes, false, context.device};
  for (const LaunchAttribute& attribute : std::span(config->attributes, config->attribute_count)) {
    if (attribute.id == kIgnored) continue;
    if (attribute.id != kProgrammaticStreamSerialization) fail(NOT_SUPPORTED, "launch attribute ", attribute.id);
    launch.overlaps_previous = attribute.value[0];
    if (launch.overlaps_previous && card(context.device).architecture < 90) {
      fail(NOT_SUPPORTED, "programmatic stream serialization needs sm_90");
    }
  }
  check_limits(*function, launch);

  launch.parameters.resize(function->kernel.parameter_bytes);
  for (const auto& [offset, bytes] : function->kernel.parameters) {
    if (!arguments || !*arguments) fail(INVALID_VALUE, "launch of ", function->kernel.name, ": an argument is missing");
    std::memcpy(&launch.parameters[offset], *arguments++, bytes);
  }
  submit(config->stream, [=] { run(function->kernel, launch); });
}

void launch(Function* function, uint32_t grid_x, uint32_t grid_y, uint32_t grid_z, uint32_t block_x, uint32_t block_y,
            uint32_t block_z, uint32_t shared_bytes, Stream* stream, void** arguments, void** extra) {
  const LaunchConfig config{{grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream};
  launch_with_attributes(&config, function, arguments, extra);
}

}  // namespace

EntryPoints module_entry_points() {
  return {{"cuModuleLoadData", entry<load>()},
          {"cuModuleUnload", entry<unload>()},
          {"cuModuleGetFunction", entry<get_function>()},
          {"cuFuncSetAttribute", entry<set_attribute>()},
          {"cuFuncGetAttribute", entry<get_attribute>()},
          {"cuLaunchKernel", entry<launch>()},
          {"cuLaunchKernelEx", entry<launch_with_attributes>()}};
}

}  // namespace emulator
