// Greedy decoding of a float32 export from C, with no Python.
//
//   cc decode.c -o decode -I$ONNXRUNTIME/include -L$ONNXRUNTIME/lib -lonnxruntime
//   ./decode libkvplug_ort.so smol/model.onnx TOKEN_ID...
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK_SIZE = 16, NUM_BLOCKS = 64, MAX_TOKENS = BLOCK_SIZE * NUM_BLOCKS, NEW_TOKENS = 20 };
#define INT32 ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32
#define INT64 ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64

static const OrtApi* ort;
static OrtAllocator* allocator;
static const OrtMemoryInfo* memory;
static OrtIoBinding* binding;

static void check(OrtStatus* status) {
  if (!status) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

// Each cache's output is bound to its input's buffer, so that it is written in place.
static void bind_cache(const char* name, const OrtTypeInfo* type) {
  const OrtTensorTypeAndShapeInfo* tensor;
  ONNXTensorElementDataType element;
  int64_t shape[4];
  check(ort->CastTypeInfoToTensorInfo(type, &tensor));
  check(ort->GetTensorElementType(tensor, &element));
  check(ort->GetDimensions(tensor, shape, 4));
  shape[0] = NUM_BLOCKS;
  shape[1] = BLOCK_SIZE;

  OrtValue* cache;
  char output[64];
  snprintf(output, sizeof output, "%s.out", name);
  check(ort->CreateTensorAsOrtValue(allocator, shape, 4, element, &cache));
  check(ort->BindInput(binding, name, cache));
  check(ort->BindOutput(binding, output, cache));
  ort->ReleaseValue(cache);  // the binding keeps it
}

static void bind_caches(const OrtSession* session) {
  size_t count;
  check(ort->SessionGetInputCount(session, &count));
  for (size_t input = 0; input < count; ++input) {
    char* name;
    OrtTypeInfo* type;
    check(ort->SessionGetInputName(session, input, allocator, &name));
    check(ort->SessionGetInputTypeInfo(session, input, &type));
    if (strstr(name, "_cache.")) bind_cache(name, type);
    ort->ReleaseTypeInfo(type);
    check(ort->AllocatorFree(allocator, name));
  }
}

// As [count], or with rank 2 as [1, count]. The values are not copied.
static void bind_input(const char* name, ONNXTensorElementDataType type, void* values, int64_t count, size_t rank) {
  const int64_t shape[] = {1, count};
  const size_t bytes = count * (type == INT64 ? 8 : 4);
  OrtValue* value;
  check(ort->CreateTensorWithDataAsOrtValue(memory, values, bytes, shape + 2 - rank, rank, type, &value));
  check(ort->BindInput(binding, name, value));
  ort->ReleaseValue(value);
}

static int64_t likeliest_token(void) {
  OrtValue** outputs;
  OrtTensorTypeAndShapeInfo* shape;
  size_t count, vocabulary, best = 0;
  float* logits;
  check(ort->GetBoundOutputValues(binding, allocator, &outputs, &count));
  check(ort->GetTensorTypeAndShape(outputs[0], &shape));  // in the order of binding
  check(ort->GetTensorShapeElementCount(shape, &vocabulary));
  check(ort->GetTensorMutableData(outputs[0], (void**)&logits));
  for (size_t token = 1; token < vocabulary; ++token)
    if (logits[token] > logits[best]) best = token;
  ort->ReleaseTensorTypeAndShapeInfo(shape);
  for (size_t output = 0; output < count; ++output) ort->ReleaseValue(outputs[output]);
  check(ort->AllocatorFree(allocator, outputs));
  return best;
}

// Runs the tokens from `cached` to `length`, and returns the next one.
static int64_t step(OrtSession* session, int64_t* tokens, int32_t cached, int32_t length) {
  int64_t positions[MAX_TOKENS], last_row = length - cached - 1;
  int32_t slots[MAX_TOKENS], table[NUM_BLOCKS], bounds[] = {0, length - cached};
  for (int block = 0; block < NUM_BLOCKS; ++block) table[block] = block;
  // The blocks are in order, so a position is its own slot.
  for (int row = 0; row <= last_row; ++row) positions[row] = slots[row] = cached + row;

  bind_input("input_ids", INT64, tokens + cached, length - cached, 1);
  bind_input("position_ids", INT64, positions, length - cached, 1);
  bind_input("slot_mapping", INT32, slots, length - cached, 1);
  bind_input("block_table", INT32, table, NUM_BLOCKS, 2);
  bind_input("seq_lens", INT32, &length, 1, 1);
  bind_input("cu_seqlens_q", INT32, bounds, 2, 1);
  bind_input("logit_rows", INT64, &last_row, 1, 1);
  check(ort->RunWithBinding(session, NULL, binding));
  return likeliest_token();
}

int main(int argc, char** argv) {
  const int prompt = argc - 3;
  if (prompt < 1 || prompt + NEW_TOKENS > MAX_TOKENS) {
    fprintf(stderr, "usage: %s LIBRARY MODEL TOKEN_ID... (up to %d ids)\n", argv[0], MAX_TOKENS - NEW_TOKENS);
    return 2;
  }
  int64_t tokens[MAX_TOKENS];
  for (int index = 0; index < prompt; ++index) tokens[index] = atoll(argv[3 + index]);

  OrtEnv* env;
  OrtSessionOptions* options;
  OrtSession* session;
  ort = OrtGetApiBase()->GetApi(20);  // ONNX Runtime 1.20 or later
  if (!ort) return 1;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "decode", &env));
  check(ort->CreateSessionOptions(&options));
  check(ort->RegisterCustomOpsLibrary_V2(options, argv[1]));  // all that kvplug needs
  check(ort->CreateSession(env, argv[2], options, &session));
  check(ort->GetAllocatorWithDefaultOptions(&allocator));
  check(ort->AllocatorGetInfo(allocator, &memory));
  check(ort->CreateIoBinding(session, &binding));
  check(ort->BindOutputToDevice(binding, "logits", memory));
  bind_caches(session);

  for (int cached = 0, length = prompt; length < prompt + NEW_TOKENS; cached = length++) {
    tokens[length] = step(session, tokens, cached, length);
    printf("%lld\n", (long long)tokens[length]);
  }

  ort->ReleaseIoBinding(binding);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
