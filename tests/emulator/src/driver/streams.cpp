#include "driver/streams.h"

#include <chrono>
#include <optional>
#include <thread>

#include "driver/api.h"

namespace emulator {

struct Node {
  Work work;
  NodeKind kind;
};

struct Graph {
  std::vector<Node> nodes;  // in the order of submission, which respects every dependency
};

struct Capture {
  enum Mode { kGlobal, kThreadLocal, kRelaxed };

  Stream* origin;
  Mode mode;
  std::thread::id thread = std::this_thread::get_id();
  bool invalidated = false, ended = false;
  Graph graph;
};

struct Stream {
  uint64_t context;
  bool blocking;  // synchronises with the legacy default stream
  std::shared_ptr<Capture> capture;
};

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
  bool timed;
  std::optional<Clock::time_point> recorded;
  std::shared_ptr<Capture> capture;
};

struct ExecutableGraph : Graph {};

constexpr uintptr_t kLegacyStream = 1, kPerThreadStream = 2;

bool is_legacy(Stream* handle) { return reinterpret_cast<uintptr_t>(handle) <= kLegacyStream; }
bool is_default(Stream* handle) { return reinterpret_cast<uintptr_t>(handle) <= kPerThreadStream; }

[[noreturn]] void invalidate(Capture& capture, Status status, std::string_view operation) {
  capture.invalidated = true;
  fail(status, operation, " is not permitted while a stream is being captured");
}

template <class InTheWay>
void forbid(Status status, std::string_view operation, InTheWay in_the_way) {
  for (const auto& [handle, stream] : Handles<Stream>::all()) {
    if (stream->capture && in_the_way(*stream)) invalidate(*stream->capture, status, operation);
  }
}

// The capture that new work on the stream joins, if any.
std::shared_ptr<Capture> capture_for(Stream* handle) {
  const uint64_t context = context_of(handle).id;
  if (is_legacy(handle)) {
    forbid(STREAM_CAPTURE_IMPLICIT, "use of the legacy stream",
           [&](const Stream& stream) { return stream.blocking && stream.context == context; });
  }
  if (is_default(handle) || !handle->capture) return nullptr;
  if (handle->capture->invalidated) fail(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
  return handle->capture;
}

void create_stream(Stream** handle, unsigned flags) {
  *handle = Handles<Stream>::add({current_context().id, !(flags & 1)});
}
void create_prioritised_stream(Stream** handle, unsigned flags, int) { create_stream(handle, flags); }
void get_context(Stream* stream, Context** context) { *context = &context_of(stream); }

void synchronize_stream(Stream* stream) {
  if (const auto capture = capture_for(stream)) invalidate(*capture, STREAM_CAPTURE_UNSUPPORTED, "waiting for it");
}

void is_capturing(Stream* stream, int* status) {
  context_of(stream);
  *status = is_default(stream) || !stream->capture ? 0 : stream->capture->invalidated ? 2 : 1;
}

void begin_capture(Stream* stream, Capture::Mode mode) {
  if (is_default(stream)) fail(STREAM_CAPTURE_UNSUPPORTED, "a default stream cannot be captured");
  if (Handles<Stream>::get(stream)->capture) fail(ILLEGAL_STATE, "the stream is already being captured");
  stream->capture = std::make_shared<Capture>(Capture{stream, mode});
}

void end_capture(Stream* stream, Graph** graph) {
  const auto capture = is_default(stream) ? nullptr : Handles<Stream>::get(stream)->capture;
  if (!capture) fail(ILLEGAL_STATE, "the stream is not being captured");
  if (capture->origin != stream) fail(STREAM_CAPTURE_UNMATCHED, "the capture began on another stream");
  capture->ended = true;
  for (const auto& [handle, member] : Handles<Stream>::all()) {
    if (member->capture == capture) member->capture = nullptr;
  }
  *graph = nullptr;
  if (capture->invalidated) fail(STREAM_CAPTURE_INVALIDATED, "an earlier error invalidated the capture");
  *graph = Handles<Graph>::add(std::move(capture->graph));
}

void instantiate(ExecutableGraph** executable, Graph* graph, uint64_t) {
  *executable = Handles<ExecutableGraph>::add({*Handles<Graph>::get(graph)});
}

void launch_graph(ExecutableGraph* executable, Stream* stream) {
  submit(stream, [graph = Handles<ExecutableGraph>::get(executable)] {
    for (const Node& node : graph->nodes) node.work();
  });
}

void get_nodes(Graph* graph, Node** nodes, size_t* count) {
  std::vector<Node>& all = Handles<Graph>::get(graph)->nodes;
  *count = nodes ? std::min(*count, all.size()) : all.size();
  for (size_t index = 0; nodes && index < *count; ++index) nodes[index] = &all[index];
}

void get_node_type(Node* node, int* type) { *type = node->kind.type; }

// Of a CUDA_MEMCPY3D, only the two memory types are filled in.
void get_copy_parameters(Node* node, int* fields) {
  enum { kSourceType = 8, kTargetType = 30, kHost = 1, kDevice };
  if (node->kind.type != NodeKind::kCopy) fail(INVALID_VALUE, "the node is not a copy");
  fields[kSourceType] = node->kind.from_host ? kHost : kDevice;
  fields[kTargetType] = node->kind.to_host ? kHost : kDevice;
}

template <NodeKind::Type kType>
void launch_host_function(Stream* stream, void (*function)(void*), void* data) {
  submit(stream, [=] { function(data); }, {kType});
}

void create_event(Event** event, unsigned flags) {
  current_context();
  *event = Handles<Event>::add({.timed = !(flags & 2)});
}

void record_event(Event* handle, Stream* stream) {
  Event& event = *Handles<Event>::get(handle);
  event.capture = capture_for(stream);
  event.recorded = Clock::now();
}

void wait_for_event(Stream* stream, Event* handle, unsigned) {
  const auto own = capture_for(stream), other = Handles<Event>::get(handle)->capture;
  if (own && own != other && handle->recorded) invalidate(*own, STREAM_CAPTURE_ISOLATION, "waiting for outside work");
  if (!other || other->ended) return;
  if (is_default(stream)) invalidate(*other, STREAM_CAPTURE_IMPLICIT, "joining a default stream");
  stream->capture = other;
}

void synchronize_event(Event* handle) {
  if (const auto capture = Handles<Event>::get(handle)->capture)
    invalidate(*capture, CAPTURED_EVENT, "waiting for its event");
}

void elapsed_time(float* milliseconds, Event* start, Event* end) {
  for (Event* event : {start, end}) {
    synchronize_event(event);
    if (!event->timed || !event->recorded) fail(INVALID_HANDLE, "the event has no time");
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->recorded - *start->recorded).count();
}

}  // namespace

Context& context_of(Stream* stream) {
  if (is_default(stream)) return current_context();
  Context* context = find_context(Handles<Stream>::get(stream)->context);
  if (!context) fail(CONTEXT_IS_DESTROYED, "the stream's context was destroyed");
  return *context;
}

void submit(Stream* stream, Work work, NodeKind kind) {
  const auto capture = capture_for(stream);
  capture ? capture->graph.nodes.push_back({std::move(work), kind}) : work();
}

void forbid_waiting_for_captures(const Context& context) {
  forbid(STREAM_CAPTURE_UNSUPPORTED, "cuCtxSynchronize",
         [&](const Stream& stream) { return stream.context == context.id; });
}

void forbid_during_capture(const char* operation) {
  forbid(STREAM_CAPTURE_UNSUPPORTED, operation, [](const Stream& stream) {
    const Capture& capture = *stream.capture;
    return capture.thread == std::this_thread::get_id() ? capture.mode != Capture::kRelaxed
                                                        : capture.mode == Capture::kGlobal;
  });
}

EntryPoints stream_entry_points() {
  return {{"cuStreamCreate", entry<create_stream>()},
          {"cuStreamCreateWithPriority", entry<create_prioritised_stream>()},
          {"cuStreamDestroy", entry<Handles<Stream>::remove>()},
          {"cuStreamGetCtx", entry<get_context>()},
          {"cuStreamSynchronize", entry<synchronize_stream>()},
          {"cuStreamQuery", entry<synchronize_stream>()},
          {"cuStreamWaitEvent", entry<wait_for_event>()},
          {"cuStreamIsCapturing", entry<is_capturing>()},
          {"cuStreamBeginCapture", entry<begin_capture>()},
          {"cuStreamEndCapture", entry<end_capture>()},
          {"cuGraphInstantiate", entry<instantiate>(), 12000},
          {"cuGraphInstantiateWithFlags", entry<instantiate>()},
          {"cuGraphLaunch", entry<launch_graph>()},
          {"cuGraphDestroy", entry<Handles<Graph>::remove>()},
          {"cuGraphExecDestroy", entry<Handles<ExecutableGraph>::remove>()},
          {"cuGraphGetNodes", entry<get_nodes>()},
          {"cuGraphNodeGetType", entry<get_node_type>()},
          {"cuGraphMemcpyNodeGetParams", entry<get_copy_parameters>()},
          {"cuLaunchHostFunc", entry<launch_host_function<NodeKind::kHostFunction>>()},
          // For a stand-in that computes on the host what the real thing does with kernels.
          {"emulatorLaunchAsKernel", entry<launch_host_function<NodeKind::kKernel>>()},
          {"cuEventCreate", entry<create_event>()},
          {"cuEventRecord", entry<record_event>()},
          {"cuEventSynchronize", entry<synchronize_event>()},
          {"cuEventQuery", entry<synchronize_event>()},
          {"cuEventElapsedTime", entry<elapsed_time>()},
          {"cuEventDestroy", entry<Handles<Event>::remove>()}};
}

}  // namespace emulator
