// Logs every torch operator that runs in this process, from Python or C++ and on any thread, as one JSON line each.
// It is native so that Python code cannot tell a traced call from a timed one.
// Torch is built this way, and RecordFunction has another layout without it.
#define NDEBUG
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/stack.h>
#include <ATen/record_function.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

enum Mode { kOff, kShapes, kValues };

std::atomic<int> mode{kOff};
at::CallbackHandle callback = 0;
int (*synchronize)() = nullptr;

// Only the CPU device is timed by this. It stands still while the thread waits for its core, as `waits.own_ms` does.
struct Clock {
  using time_point = std::chrono::steady_clock::time_point;
  int counters = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  ~Clock() { close(counters); }

  long waited() const {
    char text[96] = {};
    return pread(counters, text, sizeof text - 1, 0) > 0 ? atol(strchrnul(text, ' ')) : 0;
  }

  static time_point now() {
    if (synchronize) return {};
    thread_local Clock clock;
    while (true) {
      long before = clock.waited();
      auto time = std::chrono::steady_clock::now();
      if (clock.waited() == before) return time - std::chrono::nanoseconds(before);
    }
  }
};

std::mutex log_mutex;
std::string log_text, drained;
// The log names each fingerprint as `#` and its index. They are read in batches, since a reading waits for the device.
std::vector<std::string> fingerprints;
struct Unread {
  std::vector<size_t> indices;
  std::vector<at::Tensor> parts;  // kParts for each
};
auto& unread = *new std::map<at::ScalarType, Unread>;  // never destroyed, as the allocator may go first
constexpr size_t kMostUnread = 1024, kParts = 4;
constexpr size_t kMaxLogBytes = 64 << 20;
std::atomic<long> operators{0};
thread_local int depth = 0;
thread_local long current_op = 0;  // the innermost of torch's own
constexpr long kFingerprinting = -1;  // in its place, so that those launches are known to be torch's at no cost

struct Operator : at::ObserverContext {
  std::string inputs, before = "null";
  at::Tensor whole;
  long id = ++operators, outer = current_op, element_bytes = 0;
  bool builtin = false, values = false, transposed = false, scaled = false;
  Clock::time_point entered = Clock::now(), started;
};

bool is_builtin(std::string_view name) {
  for (std::string_view space : {"aten::", "mkldnn::", "mkl::", "onednn::", "quantized::", "inductor::"})
    if (name.substr(0, space.size()) == space) return true;
  return false;
}

std::string printable(std::string text) {
  for (char& c : text) c = (c > 0 && std::isalnum(c)) || c == ':' ? c : '_';
  return text;
}

// One for each kParts parts.
std::vector<std::string> read_now(at::TensorList parts) {
  auto numbers = at::stack(parts).cpu().to(at::kLong);
  const auto* read = numbers.const_data_ptr<int64_t>();
  std::vector<std::string> texts(parts.size() / kParts);
  for (size_t n = 0; n < parts.size(); ++n)
    texts[n / kParts] += (n % kParts ? " " : "\"") + std::to_string(read[n]) + ((n + 1) % kParts ? "" : "\"");
  return texts;
}

// The caller holds `log_mutex`. Those that cannot be read stay null.
void read_fingerprints() {
  at::DisableRecordFunctionGuard unobserved;
  // A dispatch mode would wait for Python, which another thread may hold while it waits for the lock.
  c10::impl::ExcludeDispatchKeyGuard no_python(c10::python_ks);
  long outer = std::exchange(current_op, kFingerprinting);
  if (synchronize && !unread.empty()) synchronize();  // they may be on any stream
  for (const auto& [type, batch] : std::exchange(unread, {})) {
    try {
      auto texts = read_now(batch.parts);
      for (size_t n = 0; n < texts.size(); ++n) fingerprints[batch.indices[n]] = texts[n];
    } catch (const std::exception&) {
    }
  }
  current_op = outer;
}

// The same for any copy of a tensor. A wrapping sum alone would miss a doubling or a negation, and the sum of a sample
// shows that elements were moved.
std::string fingerprint(const at::Tensor& tensor) {
  if (tensor.numel() == 0 || tensor.is_cuda() != (synchronize != nullptr) ||
      tensor.unsafeGetTensorImpl()->is_wrapped_number())
    return "null";
  at::DisableRecordFunctionGuard unobserved;
  try {
    size_t size = tensor.element_size();
    auto type = size == 8 ? at::kLong : size == 4 ? at::kInt : size == 2 ? at::kShort : at::kChar;
    auto bits = tensor.view(type);
    auto [least, most] = bits.aminmax();
    auto sum = bits.sum(type);
    int64_t step = bits.numel() / 1024 | 1;
    bool dense = bits.is_non_overlapping_and_dense();
    auto sample = dense ? bits.as_strided({(bits.numel() + step - 1) / step}, {step}).sum(type) : sum;
    // What a subclass or a dispatch mode makes could spoil a whole batch.
    if (at::isTensorSubclassLike(sum)) return read_now({sum, least, most, sample})[0];
    std::lock_guard lock(log_mutex);
    size_t index = fingerprints.size();
    fingerprints.push_back("null");
    Unread& batch = unread[type];
    batch.indices.push_back(index);
    batch.parts.insert(batch.parts.end(), {sum, least, most, sample});
    if (batch.indices.size() == kMostUnread) read_fingerprints();
    return "#" + std::to_string(index);
  } catch (const std::exception&) {
    return "null";
  }
}

void describe(const c10::IValue& value, bool values, std::string& out) {
  if (value.isList()) {
    for (const auto& item : value.toListRef()) describe(item, values, out);
  } else if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_nested()) {
    out += out.empty() ? "[[" : ",[[";
    for (auto size : value.toTensor().sizes()) out += std::to_string(size) + ",";
    if (out.back() == ',') out.pop_back();
    out += "]," + (values ? fingerprint(value.toTensor()) : "null") + "]";
  }
}

// The memory of which an operator writes only a part, if it does.
at::Tensor partly_written(const at::RecordFunction& function) {
  auto inputs = function.inputs();
  bool in_place = std::string_view(function.name()).back() == '_';
  if (inputs.empty() || !(in_place || strstr(function.overload_name(), "out"))) return {};
  const auto& target = in_place ? inputs.front() : inputs.back();
  if (!target.isTensor() || !target.toTensor().has_storage()) return {};
  const auto& part = target.toTensor();
  int64_t count = part.storage().nbytes() / part.element_size();
  at::DisableRecordFunctionGuard unobserved;
  return count > part.numel() ? part.detach().as_strided({count}, {1}, 0) : at::Tensor();
}

std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& function) {
  auto op = std::make_unique<Operator>();
  op->builtin = is_builtin(function.name());
  op->values = mode == kValues && depth == 0 && op->builtin;
  if (op->values) current_op = kFingerprinting;
  auto inputs = function.inputs();
  for (const auto& input : inputs) describe(input, op->values, op->inputs);
  if (op->values && (op->whole = partly_written(function)).defined()) op->before = fingerprint(op->whole);
  for (const auto& input : inputs)
    if (!op->element_bytes && input.isTensor() && input.toTensor().defined() && input.toTensor().is_floating_point())
      op->element_bytes = input.toTensor().element_size();
  auto flag = std::find_if(inputs.begin(), inputs.end(), [](const auto& input) { return input.isBool(); });
  op->transposed = flag != inputs.end() && flag->toBool();
  for (const auto& input : inputs)
    if (input.isDouble() || input.isInt()) op->scaled = (input.isInt() ? input.toInt() : input.toDouble()) != 1;
  depth += op->builtin;
  if (op->builtin) current_op = op->id;
  op->started = Clock::now();
  return op;
}

void leave(const at::RecordFunction& function, at::ObserverContext* context) {
  auto* op = static_cast<Operator*>(context);
  if (!op) return;
  depth -= op->builtin;
  if (op->values) current_op = kFingerprinting;
  auto nanoseconds = std::chrono::nanoseconds(Clock::now() - op->started).count();
  std::string outputs;
  for (const auto& output : function.outputs()) describe(output, op->values, outputs);
  std::string whole = op->before + "," + (op->whole.defined() ? fingerprint(op->whole) : "null");
  if (op->values && synchronize) synchronize();  // before another stream can write to what is being read
  current_op = op->outer;
  auto observed = std::chrono::nanoseconds(Clock::now() - op->entered).count();
  std::lock_guard lock(log_mutex);
  if (log_text.size() < kMaxLogBytes)
    log_text += "[" + std::to_string(op->id) + "," + std::to_string(at::RecordFunction::currentThreadId()) + "," +
                std::to_string(depth) + ",\"" + printable(function.name()) + "\",\"" +
                (op->builtin ? function.overload_name() : "") + "\"," + (op->builtin ? "true," : "false,") +
                (op->transposed ? "true," : "false,") + (op->scaled ? "true," : "false,") +
                std::to_string(op->element_bytes) + "," + std::to_string(nanoseconds) + "," + std::to_string(observed) +
                ",[" + op->inputs + "],[" + outputs + "]," + whole + "]\n";
}

}  // namespace

extern "C" {

void probe_set_mode(int next, void* synchronize_device) {
  synchronize = reinterpret_cast<int (*)()>(synchronize_device);
  if (callback) at::removeCallback(callback);
  callback = 0;
  mode = next;
  if (next != kOff)
    callback = at::addGlobalCallback(
        at::RecordFunctionCallback(enter, leave).needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION}));
}

// The lines since the last call. Valid until the next one.
const char* probe_drain() {
  std::lock_guard lock(log_mutex);
  read_fingerprints();
  drained.clear();
  const char* rest = log_text.c_str();
  for (const char* mark; (mark = strchr(rest, '#'));) {
    char* end;
    size_t index = strtoul(mark + 1, &end, 10);
    drained.append(rest, mark).append(index < fingerprints.size() ? fingerprints[index] : "null");
    rest = end;
  }
  drained += rest;
  log_text.clear();
  return drained.c_str();
}
}
