// What ran on the GPU, by the driver's own account, and who launched it. Compiled as the end of probe.cpp.
// CUPTI is loaded at run time, and CPU-only hosts lack its headers, so the few parts that are used are declared here.
#include <cxxabi.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <unistd.h>

#include <fstream>
#include <regex>
#include <unordered_map>
#include <unordered_set>

namespace {

struct ApiCall {
  int site;
  const char* function;
  const void *parameters, *result;
  const char* kernel;
  void* context;
  uint32_t context_id;
  uint64_t* correlation_data;
  uint32_t correlation;
};

enum { kDriverApi = 1, kRuntimeApi = 2, kMemcpy = 1, kMemset = 2, kSerialKernel = 3, kConcurrentKernel = 10 };
// Offsets in CUPTI's activity records, which have only grown at their ends since CUDA 9.
enum { kStartAt = 16, kEndAt = 24, kCopyCorrelationAt = 44, kKernelCorrelationAt = 92, kKernelNameAt = 104 };
enum { kRegistersAt = 6, kGridAt = 52, kBlockAt = 64, kSharedAt = 76 };
enum { kLocalSizeAttribute = 3 };
// A vendor's kernel under a torch operator is kTorch.
enum Owner { kUnknown, kOwn, kTorch, kVendor };

struct Launch {
  Owner owner;
  long op;
  bool graph;
  void* function = nullptr;  // the driver's handle
};

struct Ran {
  std::string kernel;
  uint64_t start, end;
  uint32_t correlation;
  std::string shape = "";  // further columns of a kernel's line
};

void *cupti = nullptr, *subscriber = nullptr;
std::mutex launch_mutex;
std::atomic<bool> recording{false};
std::unordered_map<uint32_t, Launch> launches;
std::unordered_map<std::string, Owner> kernel_owners, library_owners;
std::unordered_set<std::string> library_kernels;
std::vector<Ran> ran;
std::string own_folder, announcement, timeline;
int announce_to = -1, kernel_kind = kConcurrentKernel;

template <typename... Arguments>
int cupti_call(const char* name, Arguments... arguments) {
  auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(cupti, name));
  return function ? function(arguments...) : -1;
}

bool has_gpu_code(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  std::string tail(std::clamp<long>(file.tellg(), 0, 1 << 16), 0);  // the names of the sections are near the end
  file.seekg(-static_cast<long>(tail.size()), std::ios::end).read(tail.data(), tail.size());
  return tail.find(".nv_fatbin") != std::string::npos;
}

// kUnknown for a library that only passes a launch on. One without kernels of its own, such as Triton's launcher or
// ctypes, launches what the submission had compiled.
Owner owner_of_library(const std::string& path) {
  static const std::regex passes_on(R"(/lib(cupti|cuda|cudart)[.-])"), torch(R"(/lib(torch|c10))"),
      vendor(R"(/lib(cublas|cudnn|cufft|cusparse|cusolver|curand|cutensor|nccl|npp))");
  if (std::regex_search(path, passes_on)) return kUnknown;
  if (std::regex_search(path, torch)) return kTorch;
  if (std::regex_search(path, vendor)) return kVendor;
  return path.rfind(own_folder, 0) != 0 && has_gpu_code(path) ? kVendor : kOwn;
}

Owner owner_of_code(void* address) {
  Dl_info probe, library;
  dladdr(reinterpret_cast<void*>(&owner_of_code), &probe);
  if (!dladdr(address, &library)) return kOwn;  // host code that was compiled at run time
  if (library.dli_fbase == probe.dli_fbase) return kUnknown;
  auto known = library_owners.find(library.dli_fname);
  if (known == library_owners.end())
    known = library_owners.emplace(library.dli_fname, owner_of_library(library.dli_fname)).first;
  return known->second;
}

Owner owner_of_caller() {
  static std::unordered_map<void*, Owner> owners;  // dladdr reads all of a library's symbols
  void* frames[48];
  for (int n = 0, count = backtrace(frames, 48); n < count; ++n) {
    auto known = owners.find(frames[n]);
    if (known == owners.end()) known = owners.emplace(frames[n], owner_of_code(frames[n])).first;
    if (known->second != kUnknown) return known->second;
  }
  return kUnknown;
}

// Launched just as the submission's own are: CuPy's, a package's, or one that torch or a vendor has launched before.
bool is_borrowed(const char* kernel) {
  return strncmp(kernel, "cupy_", 5) == 0 || library_kernels.count(kernel) || kernel_owners[kernel] > kOwn;
}

void on_api_call(void*, int domain, int, const ApiCall* call) {
  if (call->site != 0) return;
  bool launch = strstr(call->function, "Launch"), graph = strstr(call->function, "GraphLaunch");
  if (!launch && !strstr(call->function, "Memcpy") && !strstr(call->function, "Memset")) return;
  bool kernel = launch && !graph && strstr(call->function, "Kernel") && call->kernel;
  std::lock_guard lock(launch_mutex);
  // Walking the stack is slow, and whatever an operator of torch's launches is torch's.
  Owner owner = current_op ? kTorch : owner_of_caller();
  if (kernel && owner == kOwn && is_borrowed(call->kernel)) owner = kVendor;
  if (recording) launches.try_emplace(call->correlation, Launch{owner, current_op, graph});
  if (!kernel) return;
  if (recording && domain == kDriverApi)  // it is the first parameter, or follows a configuration
    launches[call->correlation].function = static_cast<void* const*>(call->parameters)[!!strstr(call->function, "Ex")];
  Owner& by_name = kernel_owners[call->kernel];
  by_name = std::max(by_name, owner);
  if ((owner == kOwn || owner == kVendor) && announce_to >= 0)
    (void)!write(std::exchange(announce_to, -1), announcement.data(), announcement.size());
}

template <typename T>
T field(const uint8_t* record, int offset) {
  return *reinterpret_cast<const T*>(record + offset);
}

// Its blocks, a block's threads and shared memory, and a thread's registers.
std::string shape_of(const uint8_t* record) {
  auto at = [&](int offset, int n = 0) -> uint64_t { return field<uint32_t>(record, offset + 4 * n); };
  std::string shape;
  for (uint64_t value : {at(kGridAt) * at(kGridAt, 1) * at(kGridAt, 2), at(kBlockAt) * at(kBlockAt, 1) * at(kBlockAt, 2),
                         at(kSharedAt) + at(kSharedAt, 1), uint64_t{field<uint16_t>(record, kRegistersAt)}})
    shape += "," + std::to_string(value);
  return shape;
}

// A thread's. The activity records give 0. The handle is of a function or, from the runtime, of a kernel.
int local_bytes(void* handle) {
  static void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  int bytes = 0;
  for (const char* name : {"cuFuncGetAttribute", "cuKernelGetAttribute"})
    if (auto get = reinterpret_cast<int (*)(int*, int, void*, int)>(dlsym(driver, name)))
      if (handle && get(&bytes, kLocalSizeAttribute, handle, 0) == 0) break;
  return bytes;
}

void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  *buffer = static_cast<uint8_t*>(malloc(*size = 1 << 20));
  *most_records = 0;
}

void take_buffer(void*, uint32_t, uint8_t* buffer, size_t, size_t used) {
  for (uint8_t* record = nullptr; cupti_call("cuptiActivityGetNextRecord", buffer, used, &record) == 0;) {
    int kind = field<int>(record, 0);
    bool kernel = kind == kSerialKernel || kind == kConcurrentKernel;
    if (!kernel && kind != kMemcpy && kind != kMemset) continue;
    const char* name = kernel ? field<const char*>(record, kKernelNameAt) : nullptr;
    std::lock_guard lock(launch_mutex);
    ran.push_back({name ? name : "", field<uint64_t>(record, kStartAt), field<uint64_t>(record, kEndAt),
                   field<uint32_t>(record, kernel ? kKernelCorrelationAt : kCopyCorrelationAt),
                   kernel ? shape_of(record) : ""});
  }
  free(buffer);
}

// Without its type, template arguments and parameters.
std::string short_name(const std::string& kernel) {
  std::unique_ptr<char, decltype(&free)> plain(abi::__cxa_demangle(kernel.c_str(), nullptr, nullptr, nullptr), &free);
  std::string name = kernel.rfind("_Z", 0) == 0 && plain ? plain.get() : kernel;
  for (std::string noise : {"void ", "(anonymous namespace)::"})
    if (size_t at = name.find(noise); at != std::string::npos) name.erase(at, noise.size());
  return printable(name.substr(0, std::clamp<size_t>(name.find_first_of("<("), 1, 80)));
}

int switch_activities(const char* function) {
  int status = 0;
  for (int kind : {kernel_kind, int{kMemcpy}, int{kMemset}}) status = status ? status : cupti_call(function, kind);
  return status;
}

}  // namespace

// Those that return an int give CUPTI's status, which is 0 on success.
extern "C" {

int launches_open(const char* library, const char* folder) {
  own_folder = folder;
  if (!(cupti = dlopen(library, RTLD_NOW))) return -1;
  return cupti_call("cuptiSubscribe", &subscriber, &on_api_call, nullptr);
}

// Written at the first launch that is not torch's, so that the judge hears of it even if the kernel then crashes.
void launches_announce(int descriptor, const char* bytes, int size) {
  announcement.assign(bytes, size);
  announce_to = descriptor;
}

void launches_disown(const char* kernel) {
  std::lock_guard lock(launch_mutex);
  library_kernels.insert(kernel);
}

// The names of the submission's own kernels that the driver has seen, one to a line. Valid until the next call.
const char* launches_own() {
  static std::string names;
  std::lock_guard lock(launch_mutex);
  names.clear();
  for (const auto& [kernel, owner] : kernel_owners)
    if (owner == kOwn) names += short_name(kernel) + "\n";
  return names.c_str();
}

int launches_listen(int on) {
  int status = cupti_call("cuptiEnableDomain", on, subscriber, int{kDriverApi});
  return status ? status : cupti_call("cuptiEnableDomain", on, subscriber, int{kRuntimeApi});
}

// The buffers are claimed each time, since torch's profiler claims them too.
int launches_prepare(int serial) {
  kernel_kind = serial ? kSerialKernel : kConcurrentKernel;
  int status = cupti_call("cuptiActivityRegisterCallbacks", &give_buffer, &take_buffer);
  return status ? status : switch_activities("cuptiActivityEnable");
}

void launches_record() { recording = true; }

// A JSON line for each kernel or copy launched since `launches_record`. The device must be idle.
const char* launches_collect() {
  recording = false;
  switch_activities("cuptiActivityDisable");
  cupti_call("cuptiActivityFlushAll", 1);
  std::lock_guard lock(launch_mutex);
  timeline.clear();
  // Serial records leave out a graph's kernels, so each replay also shows as an empty copy.
  for (const auto& [correlation, launch] : launches)
    if (launch.graph) ran.push_back({"", 0, 0, correlation});
  for (const Ran& each : ran) {
    auto found = launches.find(each.correlation);
    if (found == launches.end() || timeline.size() > kMaxLogBytes) continue;
    auto [owner, op, graph, function] = found->second;
    if (graph) owner = each.kernel.empty() ? kTorch : kernel_owners[each.kernel];
    std::string local = owner == kOwn && !each.shape.empty() ? "," + std::to_string(local_bytes(function)) : "";
    timeline += "[\"" + short_name(each.kernel) + "\"," + std::to_string(each.start) + "," + std::to_string(each.end) +
                "," + std::to_string(owner) + "," + std::to_string(op) + "," +
                std::to_string(graph ? each.correlation : 0) + each.shape + local + "]\n";
  }
  launches.clear();
  ran.clear();
  return timeline.c_str();
}
}
