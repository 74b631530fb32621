// A stand-in for libcuda.so.1 with the calls that the launcher makes. It refuses what the real driver refuses.
#include <dlfcn.h>
#include <link.h>
#include <string.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "scheduler.h"

namespace {

enum Status {
  SUCCESS = 0,
  INVALID_VALUE = 1,
  NOT_INITIALIZED = 3,
  INVALID_DEVICE = 101,
  INVALID_IMAGE = 200,
  INVALID_CONTEXT = 201,
  NO_BINARY_FOR_GPU = 209,
  INVALID_PTX = 218,
  INVALID_HANDLE = 400,
  NOT_FOUND = 500,
  LAUNCH_OUT_OF_RESOURCES = 701,
};

constexpr size_t SHARED_LIMIT = 48 << 10;

// A device's one context. Its streams are null and STREAM_BASE + ordinal.
struct Context { int ordinal, capability; };
constexpr size_t STREAM_BASE = 0x100;
Context contexts[] = {{0, 90}, {1, 75}, {2, 990}};  // the last is newer than any NVRTC

// NVRTC's output, and the host build of the same source that runs in its place.
struct Image {
  std::string bytes, library;
  int capability;
};

struct Module {
  Context* context;
  void* library;
  size_t shared_bytes;  // of all its kernels together
};

struct Function {
  Module* module;
  const Kernel* kernel;
};

std::mutex mutex;
std::vector<Image> images;
bool initialized;
thread_local std::vector<Context*> context_stack;

Context* current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

Status check_device(int device) {
  return !initialized ? NOT_INITIALIZED : device < 0 || device >= int(std::size(contexts)) ? INVALID_DEVICE : SUCCESS;
}

size_t tls_bytes(void* library) {
  struct Search { size_t module, bytes; } search = {};
  dlinfo(library, RTLD_DI_TLS_MODID, &search.module);
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        Search& search = *static_cast<Search*>(data);
        for (int i = 0; i < info->dlpi_phnum && info->dlpi_tls_modid == search.module; ++i)
          if (info->dlpi_phdr[i].p_type == PT_TLS) search.bytes = info->dlpi_phdr[i].p_memsz;
        return 0;
      },
      &search);
  return search.bytes;
}

Status init(unsigned flags) {
  initialized |= flags == 0;
  return flags ? INVALID_VALUE : SUCCESS;
}

Status driver_get_version(int* version) {
  *version = 13000;
  return SUCCESS;
}

Status device_get(int* device, int ordinal) {
  *device = ordinal;
  return check_device(ordinal);
}

Status device_get_attribute(int* value, int attribute, int device) {
  constexpr int CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76;
  if (Status status = check_device(device)) return status;
  if (attribute != CAPABILITY_MAJOR && attribute != CAPABILITY_MINOR) return INVALID_VALUE;
  *value = attribute == CAPABILITY_MAJOR ? contexts[device].capability / 10 : contexts[device].capability % 10;
  return SUCCESS;
}

Status primary_context_retain(Context** context, int device) {
  if (Status status = check_device(device)) return status;
  *context = &contexts[device];
  return SUCCESS;
}

Status context_push(Context* context) {
  if (context < std::begin(contexts) || context >= std::end(contexts)) return INVALID_CONTEXT;
  context_stack.push_back(context);
  return SUCCESS;
}

Status context_pop(Context** context) {
  if (!current_context()) return INVALID_CONTEXT;
  if (context) *context = current_context();
  context_stack.pop_back();
  return SUCCESS;
}

Status context_get_current(Context** context) {
  *context = current_context();
  return SUCCESS;
}

Status module_load_data(Module** module, const char* data) {
  std::lock_guard<std::mutex> lock(mutex);
  Context* context = current_context();
  if (!context) return INVALID_CONTEXT;
  // Images carry no length, so the comparison must stop at the first difference.
  auto image = std::find_if(images.rbegin(), images.rend(), [&](const Image& known) {
    return std::mismatch(known.bytes.begin(), known.bytes.end(), data).first == known.bytes.end();
  });
  if (image == images.rend()) return INVALID_IMAGE;
  bool machine_code = image->bytes.compare(0, 4, "\177ELF") == 0;
  if (image->capability > context->capability || (machine_code && image->capability / 10 != context->capability / 10))
    return NO_BINARY_FOR_GPU;
  if (!machine_code && image->bytes.back() != '\0') return INVALID_PTX;
  void* library = dlopen(image->library.c_str(), RTLD_NOW);
  if (!library) return INVALID_IMAGE;
  *module = new Module{context, library, tls_bytes(library)};
  return SUCCESS;
}

Status module_get_function(Function** function, Module* module, const char* name) {
  if (!current_context()) return INVALID_CONTEXT;
  void* kernel = dlsym(module->library, (std::string(name) + "_kernel").c_str());
  if (!kernel) return NOT_FOUND;
  *function = new Function{module, static_cast<const Kernel*>(kernel)};
  return SUCCESS;
}

// Only the form of passing arguments that states their size.
bool read_arguments(void** extra, size_t expected_bytes, std::vector<char>& copy) {
  constexpr size_t BUFFER_POINTER = 1, BUFFER_SIZE = 2;
  const char* buffer = nullptr;
  size_t bytes = 0;
  for (; extra && *extra; extra += 2) {
    if (size_t(extra[0]) == BUFFER_POINTER) buffer = static_cast<const char*>(extra[1]);
    else if (size_t(extra[0]) == BUFFER_SIZE) bytes = *static_cast<size_t*>(extra[1]);
    else return false;
  }
  if (!buffer || bytes != expected_bytes) return false;
  copy.assign(buffer, buffer + bytes);
  return true;
}

Status launch_kernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                     unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes, size_t stream,
                     void** parameters, void** extra) {
  std::lock_guard<std::mutex> lock(mutex);
  Context* context = current_context();
  if (!context) return INVALID_CONTEXT;
  Module& module = *function->module;
  if (module.context != context || (stream && stream != STREAM_BASE + context->ordinal)) return INVALID_HANDLE;
  size_t threads = size_t(block_x) * block_y * block_z;
  if (!grid_x || !grid_y || !grid_z || grid_x > 0x7fffffff || grid_y > 65535 || grid_z > 65535) return INVALID_VALUE;
  if (!threads || threads > 1024 || block_z > 64) return INVALID_VALUE;
  if (module.shared_bytes + dynamic_shared_bytes > SHARED_LIMIT) return INVALID_VALUE;
  if (threads > function->kernel->max_threads) return LAUNCH_OUT_OF_RESOURCES;
  std::vector<char> arguments;
  if (parameters || !read_arguments(extra, function->kernel->argument_bytes, arguments)) return INVALID_VALUE;

  SharedMemory shared = {nullptr, module.shared_bytes};
  reinterpret_cast<void (*)()>(dlsym(module.library, "allocate_shared_memory"))();
  dlinfo(module.library, RTLD_DI_TLS_DATA, &shared.data);
  run_grid(*function->kernel, arguments.data(), {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared);
  return SUCCESS;
}

}  // namespace

extern "C" int cuGetProcAddress_v2(const char* name, void** address, int, unsigned long long, int* missing) {
  static const std::map<std::string, void*> calls = {
      {"cuInit", (void*)init},
      {"cuDriverGetVersion", (void*)driver_get_version},
      {"cuDeviceGet", (void*)device_get},
      {"cuDeviceGetAttribute", (void*)device_get_attribute},
      {"cuDevicePrimaryCtxRetain", (void*)primary_context_retain},
      {"cuCtxPushCurrent", (void*)context_push},
      {"cuCtxPopCurrent", (void*)context_pop},
      {"cuCtxGetCurrent", (void*)context_get_current},
      {"cuModuleLoadData", (void*)module_load_data},
      {"cuModuleGetFunction", (void*)module_get_function},
      {"cuLaunchKernel", (void*)launch_kernel},
  };
  auto call = calls.find(name);
  *address = call == calls.end() ? nullptr : call->second;
  if (missing) *missing = !*address;
  return SUCCESS;
}

extern "C" void emulator_add_image(const char* data, size_t bytes, int capability, const char* library) {
  std::lock_guard<std::mutex> lock(mutex);
  images.push_back({std::string(data, bytes), library, capability});
}
