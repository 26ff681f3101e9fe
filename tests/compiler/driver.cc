// Stands in for libcuda.so.1, and prints the calls that matter. Its devices have capabilities 8.6, 9.0 and 12.0.
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const int CAPABILITIES[] = {86, 90, 120};
static thread_local long current = -1, before;  // a context is its device's number
static const CUresult OK = CUDA_SUCCESS;

CUresult cuInit(unsigned) { return setbuf(stdout, nullptr), OK; }
CUresult cuDriverGetVersion(int* version) { return *version = atoi(getenv("DRIVER_VERSION")), OK; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "invalid device ordinal", OK; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, ordinal < 3 ? OK : CUDA_ERROR_INVALID_DEVICE; }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? CAPABILITIES[device] / 10 : CAPABILITIES[device] % 10;
  return OK;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = CUcontext(long(device)), OK; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = current, current < 0 ? CUDA_ERROR_INVALID_CONTEXT : OK; }
CUresult cuCtxPushCurrent(CUcontext context) { return before = current, current = long(context), OK; }
CUresult cuCtxPopCurrent(CUcontext*) { return current = before, OK; }
CUresult cuLibraryLoadData(CUlibrary*, const void* code, CUjit_option*, void**, unsigned, CUlibraryOption*, void**, unsigned) {
  const char* text = static_cast<const char*>(code);
  return puts(!strncmp(text, "\177ELF", 4) ? "load cubin" : strstr(text, ".target sm_80") ? "load PTX" : "load junk"), OK;
}
CUresult cuLibraryGetKernel(CUkernel*, CUlibrary, const char* name) { return strcmp(name, "fill") ? CUDA_ERROR_NOT_FOUND : OK; }
CUresult cuKernelSetAttribute(CUfunction_attribute, int value, CUkernel, CUdevice device) {
  return printf("allow %d bytes on %d\n", value, device), OK;
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction, void** arguments, void**) {
  printf("launch on %ld: %u x %u in clusters of %u, with %g and %ld\n", current, config->gridDimX, config->blockDimX,
         config->attrs[0].value.clusterDim.x, *static_cast<float*>(arguments[1]), *static_cast<long*>(arguments[2]));
  return OK;
}
