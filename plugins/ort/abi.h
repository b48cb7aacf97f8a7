// The part of ONNX Runtime's C ABI that the library uses. No ONNX Runtime wheel ships the header, and the ABI only
// ever grows at the end, so it is declared here: there is nothing to find or link at build time.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvplug::ort {

constexpr uint32_t kApiVersion = 18;       // brought scratch buffers
constexpr uint32_t kCustomOpVersion = 17;  // brought shape inference

struct Status;
struct SessionOptions;
struct Domain;
struct KernelInfo;
struct KernelContext;
struct InferContext;
struct OpAttribute;
struct Value;
struct TypeAndShape;
struct Logger;
struct MemoryInfo;
struct Allocator;

struct ApiBase {
  const void* const* (*get_api)(uint32_t version);
  const char* (*get_version)();
};

struct CustomOp {
  uint32_t version;
  void* create_kernel_v1;
  const char* (*name)(const CustomOp*);
  const char* (*provider)(const CustomOp*);
  int (*input_type)(const CustomOp*, size_t index);
  size_t (*input_count)(const CustomOp*);
  int (*output_type)(const CustomOp*, size_t index);
  size_t (*output_count)(const CustomOp*);
  void* compute_v1;
  void (*destroy_kernel)(void* kernel);
  int (*input_is_optional)(const CustomOp*, size_t index);
  int (*output_is_optional)(const CustomOp*, size_t index);
  int (*input_memory)(const CustomOp*, size_t index);
  void* variadic[4];
  Status* (*create_kernel)(const CustomOp*, const void* api, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, KernelContext*);
  Status* (*infer_outputs)(const CustomOp*, InferContext*);
  int (*first_opset)(const CustomOp*);
  int (*last_opset)(const CustomOp*);
};

constexpr int kAnyType = 0;                             // ONNXTensorElementDataType
constexpr int kFail = 1, kInvalidArgument = 2;          // OrtErrorCode
constexpr int kWarning = 2;                             // OrtLoggingLevel
constexpr int kIntAttribute = 1, kStringAttribute = 5;  // OrtOpAttrType

inline const void* const* api_table = nullptr;

// A function of OrtApi, by its index.
template <size_t Index, class Result, class... Arguments>
struct Slot {
  Result operator()(Arguments... arguments) const {
    return reinterpret_cast<Result (*)(Arguments...)>(const_cast<void*>(api_table[Index]))(arguments...);
  }
};

template <size_t Index, class... Arguments>
using Fallible = Slot<Index, Status*, Arguments...>;

constexpr Slot<0, Status*, int, const char*> CreateStatus;
constexpr Slot<2, const char*, const Status*> GetErrorMessage;
constexpr Fallible<26, const char*, Domain**> CreateCustomOpDomain;
constexpr Fallible<27, Domain*, const CustomOp*> CustomOpDomain_Add;
constexpr Fallible<28, SessionOptions*, Domain*> AddCustomOpDomain;
constexpr Fallible<51, Value*, void**> GetTensorMutableData;
constexpr Fallible<57, TypeAndShape**> CreateTensorTypeAndShapeInfo;
constexpr Fallible<58, TypeAndShape*, int> SetTensorElementType;
constexpr Fallible<59, TypeAndShape*, const int64_t*, size_t> SetDimensions;
constexpr Fallible<60, const TypeAndShape*, int*> GetTensorElementType;
constexpr Fallible<61, const TypeAndShape*, size_t*> GetDimensionsCount;
constexpr Fallible<62, const TypeAndShape*, int64_t*, size_t> GetDimensions;
constexpr Fallible<63, const TypeAndShape*, const char**, size_t> GetSymbolicDimensions;
constexpr Fallible<65, const Value*, TypeAndShape**> GetTensorTypeAndShape;
constexpr Fallible<76, Allocator*, void*> AllocatorFree;
constexpr Fallible<85, const KernelInfo*, const char*, float*> KernelInfoGetAttribute_float;
constexpr Fallible<86, const KernelInfo*, const char*, int64_t*> KernelInfoGetAttribute_int64;
constexpr Fallible<87, const KernelInfo*, const char*, char*, size_t*> KernelInfoGetAttribute_string;
constexpr Fallible<88, const KernelContext*, size_t*> KernelContext_GetInputCount;
constexpr Fallible<89, const KernelContext*, size_t*> KernelContext_GetOutputCount;
constexpr Fallible<90, const KernelContext*, size_t, Value**> KernelContext_GetInput;
constexpr Fallible<91, KernelContext*, size_t, const int64_t*, size_t, Value**> KernelContext_GetOutput;
constexpr Slot<93, void, Status*> ReleaseStatus;
constexpr Slot<99, void, TypeAndShape*> ReleaseTensorTypeAndShapeInfo;
constexpr Fallible<130, SessionOptions*, const char*, const char*> AddSessionConfigEntry;
constexpr Slot<132, void, Allocator*> ReleaseAllocator;
constexpr Fallible<162, const KernelInfo*, const char*, float*, size_t*> KernelInfoGetAttributeArray_float;
constexpr Fallible<163, const KernelInfo*, const char*, int64_t*, size_t*> KernelInfoGetAttributeArray_int64;
constexpr Fallible<193, const KernelContext*, void**> KernelContext_GetGPUComputeStream;
constexpr Fallible<194, const Value*, const MemoryInfo**> GetTensorMemoryInfo;
constexpr Fallible<237, const SessionOptions*, const char*, int*> HasSessionConfigEntry;
constexpr Fallible<246, const KernelContext*, const Logger**> KernelContext_GetLogger;
constexpr Fallible<247, const Logger*, int, const char*, const char*, int, const char*> Logger_LogMessage;
constexpr Fallible<253, const KernelContext*, const MemoryInfo*, Allocator**> KernelContext_GetAllocator;
constexpr Fallible<267, const InferContext*, size_t*> ShapeInferContext_GetInputCount;
constexpr Fallible<268, const InferContext*, size_t, TypeAndShape**> ShapeInferContext_GetInputTypeShape;
constexpr Fallible<269, const InferContext*, const char*, const OpAttribute**> ShapeInferContext_GetAttribute;
constexpr Fallible<270, const InferContext*, size_t, const TypeAndShape*> ShapeInferContext_SetOutputTypeShape;
constexpr Fallible<271, TypeAndShape*, const char**, size_t> SetSymbolicDimensions;
constexpr Fallible<272, const OpAttribute*, int, void*, size_t, size_t*> ReadOpAttr;
constexpr Fallible<274, const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*> KernelContext_ParallelFor;
constexpr Fallible<277, const KernelContext*, const MemoryInfo*, size_t, void**> KernelContext_GetScratchBuffer;

}  // namespace kvplug::ort
