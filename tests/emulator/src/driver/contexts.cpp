#include "driver/contexts.h"

#include "driver/api.h"
#include "driver/devices.h"
#include "driver/streams.h"
#include "machine/global_memory.h"

namespace emulator {
namespace {

thread_local std::vector<Context*> stack;
uint64_t last_id = 0;

Context& known(Context* context) {
  if (!Handles<Context>::all().contains(context)) fail(INVALID_CONTEXT, "the handle is not a context");
  return *context;
}

Context& given_or_current(Context* context) {
  if (!context && stack.empty()) fail(INVALID_CONTEXT, "no context is current on this thread");
  Context& chosen = known(context ? context : stack.back());
  if (!chosen.id) fail(CONTEXT_IS_DESTROYED, "the context was destroyed");
  return chosen;
}

void end_life(Context& context) {
  global_memory().release_context(context.id);
  context.id = 0;
}

Context& primary(int device) {
  static std::map<int, Context*> primaries;
  card(device);
  if (!primaries.contains(device)) primaries[device] = Handles<Context>::add({device});
  return *primaries[device];
}

void retain_primary(Context** handle, int device) {
  Context& context = primary(device);
  if (context.retains++ == 0) context.id = ++last_id;
  *handle = &context;
}

void release_primary(int device) {
  Context& context = primary(device);
  if (!context.retains) fail(INVALID_CONTEXT, "the primary context is not retained");
  if (--context.retains == 0) end_life(context);
}

void create(Context** handle, const void*, unsigned, int device) {
  card(device);
  stack.push_back(*handle = Handles<Context>::add({device, ++last_id}));
}

void destroy(Context* context) {
  if (!known(context).id || context->retains) fail(INVALID_CONTEXT, "the context is primary, or already destroyed");
  end_life(*context);
  if (!stack.empty() && stack.back() == context) stack.pop_back();
}

void push(Context* context) { stack.push_back(&known(context)); }

void pop(Context** handle) {
  if (stack.empty()) fail(INVALID_CONTEXT, "no context is current on this thread");
  if (handle) *handle = stack.back();
  stack.pop_back();
}

void set_current(Context* context) {
  if (context) known(context);
  if (!stack.empty()) stack.pop_back();
  if (context) push(context);
}

void get_current(Context** handle) { *handle = stack.empty() ? nullptr : stack.back(); }
void get_id(Context* context, uint64_t* id) { *id = given_or_current(context).id; }
void get_device(int* device, Context* context) { *device = given_or_current(context).device; }
void get_current_device(int* device) { get_device(device, nullptr); }
void synchronize(Context* context) { forbid_waiting_for_captures(given_or_current(context)); }
void synchronize_current() { synchronize(nullptr); }

}  // namespace

Context& current_context() { return given_or_current(nullptr); }

Context* find_context(uint64_t id) {
  for (const auto& [handle, context] : Handles<Context>::all()) {
    if (id && context->id == id) return context.get();
  }
  return nullptr;
}

EntryPoints context_entry_points() {
  return {{"cuDevicePrimaryCtxRetain", entry<retain_primary>()},
          {"cuDevicePrimaryCtxRelease", entry<release_primary>()},
          {"cuCtxCreate", entry<create>(), 12050},
          {"cuCtxDestroy", entry<destroy>()},
          {"cuCtxPushCurrent", entry<push>()},
          {"cuCtxPopCurrent", entry<pop>()},
          {"cuCtxSetCurrent", entry<set_current>()},
          {"cuCtxGetCurrent", entry<get_current>()},
          {"cuCtxGetId", entry<get_id>()},
          {"cuCtxGetDevice", entry<get_current_device>()},
          {"cuCtxGetDevice", entry<get_device>(), 13000},
          {"cuCtxSynchronize", entry<synchronize_current>()},
          {"cuCtxSynchronize", entry<synchronize>(), 13000}};
}

}  // namespace emulator
