// What a generated launcher expects from the CUDA runtime, the driver and tvm-ffi.
#pragma once
#include <tvm/ffi/c_api.h>

#include <cstring>

#include "runtime.h"

// ---- tvm-ffi.
namespace tvm::ffi {
struct CUDADeviceGuard {
  CUDADeviceGuard(int) {}
};
}  // namespace tvm::ffi
namespace emu {
struct FailedCheck {
  const char* kind;
  void operator<<(const char* message) { TVMFFIErrorSetRaisedFromCStr(kind, message), throw *this; }
};
}  // namespace emu
#define TVMFFIEnvGetStream(...) nullptr
#define TVM_FFI_CHECK(condition, kind) \
  if (!(condition)) emu::FailedCheck { #kind }
#define TVM_FFI_SAFE_CALL_BEGIN() try {
#define TVM_FFI_SAFE_CALL_END() \
  }                             \
  catch (emu::FailedCheck) { return -1; }

// ---- The driver.
using CUresult = int;
using cuuint32_t = uint32_t;
using cuuint64_t = uint64_t;
using CUtensorMapDataType = int;
using CUtensorMapInterleave = int;
using CUtensorMapSwizzle = int;
using CUtensorMapL2promotion = int;
using CUtensorMapFloatOOBfill = int;
struct alignas(64) CUtensorMap {
  char opaque[128];
};
enum { CUDA_SUCCESS, CUDA_ERROR_NOT_FOUND = 500 };
enum {
  CU_TENSOR_MAP_DATA_TYPE_UINT8,
  CU_TENSOR_MAP_DATA_TYPE_UINT16,
  CU_TENSOR_MAP_DATA_TYPE_UINT32,
  CU_TENSOR_MAP_DATA_TYPE_INT32,
  CU_TENSOR_MAP_DATA_TYPE_UINT64,
  CU_TENSOR_MAP_DATA_TYPE_INT64,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
  CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
  CU_TENSOR_MAP_DATA_TYPE_FLOAT32_FTZ,
  CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
};
inline CUresult cuTensorMapEncodeTiled(CUtensorMap* map, int type, cuuint32_t rank, void* base, const cuuint64_t* sizes,
                                       const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                                       int interleave, int swizzle, int promotion, int fill) {
  base = (void*)((uintptr_t)base / 16 * 16);  // as launcher.h does
  return emu::encode_tensor_map(map, type, rank, base, sizes, strides, box, steps, interleave, swizzle, promotion,
                                fill);
}
inline CUresult cuGetErrorString(CUresult, const char** message) { return *message = emu::last_error(), 0; }

// ---- The runtime.
using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess, cudaErrorLaunchFailure, cudaErrorCudartUnloading };
enum { cudaEnableDefault };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributeNonPortableClusterSizeAllowed };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount = 16 };
enum { cudaLaunchAttributeClusterDimension = 4, cudaLaunchAttributeProgrammaticStreamSerialization = 6 };
struct cudaLaunchAttribute {
  int id;
  struct {
    dim3 clusterDim;
    int programmaticStreamSerializationAllowed;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};
#define cudaGetErrorString(error) emu::last_error()
inline int cudaGetLastError() { return 0; }
inline int cudaGetDevice(int* device) { return *device = 0; }
inline int cudaSetDevice(int) { return 0; }
inline int cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return *value = emu::multiprocessors, 0; }
extern "C" inline int tk_multiprocessors() { return emu::multiprocessors; }  // as in the package's launcher.h
inline int cudaGetDriverEntryPointByVersion(const char* name, void** symbol, unsigned, int, void* = nullptr) {
  *symbol = !strcmp(name, "cuTensorMapEncodeTiled") ? (void*)cuTensorMapEncodeTiled
            : !strcmp(name, "cuGetErrorString")     ? (void*)cuGetErrorString
                                                    : nullptr;
  return 0;
}
inline int cudaFuncSetAttribute(auto kernel, int attribute, int value) {
  if (attribute == cudaFuncAttributeMaxDynamicSharedMemorySize) emu::opt_in((void*)kernel, value);
  return 0;
}
template <class... Params, class... Args>
int cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params...), Args... args) {
  dim3 cluster;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension) cluster = config->attrs[i].val.clusterDim;
  auto thread = [=]() __attribute__((no_sanitize("kernel-address"))) { kernel(args...); };
  auto call = [](void* closure) { (*(decltype(thread)*)closure)(); };
  size_t bytes = config->dynamicSmemBytes;
  return emu::launch((void*)kernel, config->gridDim, config->blockDim, cluster, bytes, call, &thread);
}
