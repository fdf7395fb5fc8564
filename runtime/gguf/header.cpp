// Parses a GGUF header, versions 2 and 3. All numbers are little-endian.
//
//   "GGUF", u32 version, u64 tensors, u64 keys
//   for each key:     string, u32 type, value      string: u64 length, bytes
//   for each tensor:  string, u32 rank, u64 sizes[rank], u32 type, u64 offset
//   padding to general.alignment, then the data    array: u32 type, u64 count, values
//
// Nothing is allocated on the word of a count. Each is first held against the bytes that are left.

#include <opkiln/gguf_header.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <numeric>

#include "runtime/gguf/utf8.h"
#include "runtime/message.h"

namespace opkiln::gguf {
namespace {

using runtime::grouped;
using runtime::in_quotes;
using runtime::join;
using Kind = Value::Kind;

enum Type : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kText,
  kList,
  kU64,
  kI64,
  kF64
};

// The fewest bytes that a value of each type takes.
constexpr std::array<uint64_t, 13> kLeastBytes{1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};
constexpr uint64_t kLeastKeyBytes = 8 + 4 + 1;
constexpr uint64_t kLeastTensorBytes = 8 + 4 + 4 + 8;
constexpr uint32_t kMaxRank = 8;
constexpr int kMaxNesting = 4;
// A file's data would let a damaged count pass for many millions of entries.
constexpr uint64_t kMaxEntries = 1 << 20;
constexpr uint64_t kMaxElements = 1 << 24;
constexpr uint64_t kMaxNameBytes = 65535;

struct Block {
  const char* name;
  int64_t values;
  int64_t bytes;
};

// Of every ggml type, with kernels or without.
std::optional<Block> block_of(uint32_t type) {
  static const std::map<uint32_t, Block> blocks{
      {0, {"F32", 1, 4}},         {1, {"F16", 1, 2}},         {2, {"Q4_0", 32, 18}},
      {3, {"Q4_1", 32, 20}},      {6, {"Q5_0", 32, 22}},      {7, {"Q5_1", 32, 24}},
      {8, {"Q8_0", 32, 34}},      {9, {"Q8_1", 32, 36}},      {10, {"Q2_K", 256, 84}},
      {11, {"Q3_K", 256, 110}},   {12, {"Q4_K", 256, 144}},   {13, {"Q5_K", 256, 176}},
      {14, {"Q6_K", 256, 210}},   {15, {"Q8_K", 256, 292}},   {16, {"IQ2_XXS", 256, 66}},
      {17, {"IQ2_XS", 256, 74}},  {18, {"IQ3_XXS", 256, 98}}, {19, {"IQ1_S", 256, 50}},
      {20, {"IQ4_NL", 32, 18}},   {21, {"IQ3_S", 256, 110}},  {22, {"IQ2_S", 256, 82}},
      {23, {"IQ4_XS", 256, 136}}, {24, {"I8", 1, 1}},         {25, {"I16", 1, 2}},
      {26, {"I32", 1, 4}},        {27, {"I64", 1, 8}},        {28, {"F64", 1, 8}},
      {29, {"IQ1_M", 256, 56}},   {30, {"BF16", 1, 2}},       {34, {"TQ1_0", 256, 54}},
      {35, {"TQ2_0", 256, 66}},   {39, {"MXFP4", 32, 17}},    {40, {"NVFP4", 64, 36}},
      {41, {"Q1_0", 128, 18}},    {42, {"Q2_0", 64, 18}},     {43, {"F8_E4M3", 1, 1}}};
  const auto found = blocks.find(type);
  return found == blocks.end() ? std::nullopt : std::optional(found->second);
}

template <class T>
T load(std::string_view bytes) {
  T value;
  std::memcpy(&value, bytes.data(), sizeof(T));
  return value;
}

class Cursor {
 public:
  Cursor(std::string_view bytes, std::string_view name) : all_(bytes), left_(bytes), name_(name) {}

  template <class... Parts>
  [[noreturn]] void fail(const Parts&... parts) const {
    throw Error(join(name_, " cannot be read: ", parts...));
  }

  uint64_t offset() const { return all_.size() - left_.size(); }

  std::string_view take(uint64_t count) {
    if (count > left_.size())
      fail("it is cut short or damaged: it ends at byte ", grouped(all_.size()), ", in its header");
    const std::string_view taken = left_.substr(0, count);
    left_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T read() {
    return load<T>(take(sizeof(T)));
  }

  uint64_t count(const char* what, uint64_t least_bytes, uint64_t limit) {
    const auto count = read<uint64_t>();
    if (count > left_.size() / least_bytes) {
      fail("it is cut short or damaged: it has ", grouped(all_.size()), " bytes, and counts ",
           grouped(count), " ", what, " at byte ", grouped(offset() - 8));
    }
    if (count > limit) fail("it counts ", grouped(count), " ", what, ", over ", grouped(limit));
    return count;
  }

  std::string_view name() { return take(count("bytes in a name", 1, kMaxNameBytes)); }

  uint32_t type() {
    const auto type = read<uint32_t>();
    if (type >= kLeastBytes.size())
      fail("it has the unknown value type ", type, " at byte ", grouped(offset() - 4));
    return type;
  }

  Value value(uint32_t type, int nesting = 0) {
    const uint64_t start = offset();
    if (type == kText) return {type, take(read<uint64_t>())};
    if (type != kList) return {type, take(kLeastBytes[type])};
    if (nesting == kMaxNesting) fail("it has arrays over ", kMaxNesting, " deep");
    const uint32_t inner = this->type();
    const uint64_t size = count("values in an array", kLeastBytes[inner], kMaxElements);
    if (inner == kText || inner == kList) {
      for (uint64_t i = 0; i < size; ++i) value(inner, nesting + 1);
    } else {
      take(size * kLeastBytes[inner]);
    }
    return {type, all_.substr(start, offset() - start)};
  }

 private:
  std::string_view all_;
  std::string_view left_;
  std::string_view name_;
};

std::string what_it_is(std::string_view bytes) {
  if (bytes.empty()) return "it is empty";
  if (bytes.starts_with("version https://git-lfs"))
    return "it is a Git LFS pointer, which `git lfs pull` replaces by the file";
  const std::string_view start = bytes.substr(0, 256);
  if (const size_t at = start.find_first_not_of(" \t\r\n\xef\xbb\xbf");
      at != std::string_view::npos && start[at] == '<')
    return "it is an HTML page, so the link that it came from was not to the file itself";
  if (start.starts_with("PK\3\4")) return "it is a zip archive, as PyTorch's checkpoints are";
  if (start.size() > 9 && start.substr(8, 2) == "{\"") return "it is a safetensors file";
  if (start.substr(1, 3) == "jgg" || start.substr(1, 3) == "mgg")
    return "it has ggml's older format";
  return "it does not start with GGUF";
}

void check_version(Cursor& cursor) {
  const auto version = cursor.read<uint32_t>();
  if (version != 0 && (version & 0xffff) == 0) cursor.fail("it is big-endian");
  if (version != 2 && version != 3) cursor.fail("it has version ", version, ", not 2 or 3");
}

struct Extent {
  uint64_t offset;
  uint64_t bytes;
};

Extent read_tensor(Cursor& cursor, TensorInfo& tensor) {
  tensor.name = cursor.name();
  const auto fail = [&](const auto&... parts) {
    cursor.fail("tensor ", in_quotes(tensor.name), parts...);
  };
  const auto rank = cursor.read<uint32_t>();
  if (rank > kMaxRank) fail(" has ", rank, " dimensions");
  tensor.shape.resize(rank);
  uint64_t bound = 8;  // on the bytes and the strides, which an empty dimension does not lower
  for (auto size = tensor.shape.rbegin(); size != tensor.shape.rend(); ++size) {
    const auto stored = cursor.read<uint64_t>();
    if (__builtin_mul_overflow(bound, std::max<uint64_t>(stored, 1), &bound) || bound > INT64_MAX)
      fail(" has more values than any file can hold");
    *size = static_cast<int64_t>(stored);
  }
  if (tensor.shape.empty()) tensor.shape = {1};
  tensor.type = cursor.read<uint32_t>();
  const std::optional<Block> block = block_of(tensor.type);
  if (!block) fail(" has the unknown ggml type ", tensor.type);
  tensor.type_name = block->name;
  if (tensor.shape.back() % block->values != 0) fail(" has rows that are not whole blocks");
  uint64_t bytes = tensor.row_bytes = tensor.shape.back() / block->values * block->bytes;
  for (size_t i = 0; i + 1 < tensor.shape.size(); ++i) bytes *= tensor.shape[i];
  return {cursor.read<uint64_t>(), bytes};
}

// ComfyUI's converter stores a matrix whose rows are not whole blocks of 256 as one whose rows are.
void restore_shape(const Header& header, TensorInfo& tensor) {
  const std::string key = "comfy.gguf.orig_shape." + std::string(tensor.name);
  if (!header.find(key)) return;
  std::vector<int64_t> shape;
  int64_t left =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  for (const Value& value : header.array(key, Kind::kInteger)) {
    const int64_t size = shape.emplace_back(value.integer());
    left = size > 0 && left % size == 0 ? left / size : 0;
  }
  if (left != 1 || shape.empty())
    throw Error(join(header.name(), " has a shape in ", key, " that its tensor does not fill"));
  const Block block = *block_of(tensor.type);  // NOLINT(bugprone-unchecked-optional-access)
  tensor.row_bytes =
      shape.back() % block.values == 0 ? shape.back() / block.values * block.bytes : -1;
  tensor.shape = std::move(shape);
}

const char* name_of(Kind kind) {
  return std::array{"bool", "int", "float", "str", "list"}[static_cast<size_t>(kind)];
}

bool serves_as(const Value& value, Kind kind) {
  return value.kind() == kind || (value.kind() == Kind::kInteger && kind == Kind::kFloat);
}

std::string printable(std::string_view message) {
  std::string text = runtime::as_utf8(message);
  std::ranges::replace_if(
      text, [](unsigned char letter) { return letter < ' '; }, '?');
  return text;
}

}  // namespace

Error::Error(std::string_view message) : std::runtime_error(printable(message)) {}

Kind Value::kind() const {
  switch (type_) {
    case kBool:
      return Kind::kBool;
    case kF32:
    case kF64:
      return Kind::kFloat;
    case kText:
      return Kind::kString;
    case kList:
      return Kind::kArray;
    default:
      return Kind::kInteger;
  }
}

int64_t Value::integer() const {
  if (kind() != Kind::kInteger && kind() != Kind::kBool) throw Error("the value is no integer");
  uint64_t bits = 0;
  std::memcpy(&bits, bytes_.data(), bytes_.size());
  const bool is_signed = type_ == kI8 || type_ == kI16 || type_ == kI32;
  const int spare = is_signed ? 64 - 8 * static_cast<int>(bytes_.size()) : 0;
  return static_cast<int64_t>(bits << spare) >> spare;
}

double Value::number() const {
  if (type_ == kF32) return load<float>(bytes_);
  return type_ == kF64 ? load<double>(bytes_) : static_cast<double>(integer());
}

std::string_view Value::text() const {
  if (type_ != kText) throw Error("the value is no string");
  return bytes_;
}

uint64_t Value::size() const {
  if (type_ != kList) throw Error("the value is no array");
  return load<uint64_t>(bytes_.substr(4));
}

std::vector<Value> Value::elements() const {
  const uint64_t count = size();
  const auto type = load<uint32_t>(bytes_);
  Cursor cursor(bytes_.substr(12), "an array");
  std::vector<Value> values;
  values.reserve(count);
  for (uint64_t i = 0; i < count; ++i) values.push_back(cursor.value(type));
  return values;
}

Header::Header(std::string_view bytes, std::string name) : name_(std::move(name)) {
  if (!bytes.starts_with("GGUF")) throw Error(name_ + " is not a GGUF file: " + what_it_is(bytes));
  Cursor cursor(bytes, name_);
  cursor.take(4);
  check_version(cursor);
  const uint64_t tensors = cursor.count("tensors", kLeastTensorBytes, kMaxEntries);
  for (uint64_t left = cursor.count("keys", kLeastKeyBytes, kMaxEntries); left > 0; --left) {
    const std::string_view key = cursor.name();
    if (!values_.emplace(key, cursor.value(cursor.type())).second)
      cursor.fail("it has the key ", in_quotes(key), " twice");
    keys_.push_back(key);
  }
  std::vector<Extent> extents;
  for (uint64_t i = 0; i < tensors; ++i)
    extents.push_back(read_tensor(cursor, tensors_.emplace_back()));

  const auto stated = find("general.alignment", Kind::kInteger);
  const uint64_t alignment = stated ? stated->integer() : 32;
  if (!std::has_single_bit(alignment) || alignment > UINT32_MAX)
    cursor.fail("general.alignment is ", alignment, ", not a power of two");
  const uint64_t start = (cursor.offset() + alignment - 1) / alignment * alignment;
  const std::string_view data = bytes.substr(std::min<uint64_t>(start, bytes.size()));
  for (uint64_t i = 0; i < tensors; ++i) {
    const auto [offset, size] = extents[i];
    if (offset > data.size() || size > data.size() - offset) {
      cursor.fail("it is cut short: it has ", grouped(bytes.size()), " bytes, and tensor ",
                  in_quotes(tensors_[i].name), " ends at byte ", grouped(start + offset + size));
    }
    tensors_[i].data = data.substr(offset, size);
  }

  // A damaged offset or size would otherwise give one tensor another's bytes.
  std::ranges::sort(extents, {}, [](Extent each) { return std::pair(each.offset, each.bytes); });
  uint64_t end = 0;
  for (const auto [offset, size] : extents) {
    if (offset < end || offset % alignment != 0)
      cursor.fail("it is damaged: the tensor at byte ", grouped(start + offset),
                  " is out of place");
    end = offset + size;
  }
  for (TensorInfo& tensor : tensors_) restore_shape(*this, tensor);
}

std::optional<Value> Header::find(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<Value> Header::find(std::string_view key, Kind kind) const {
  const std::optional<Value> value = find(key);
  if (value && !serves_as(*value, kind)) {
    throw Error(join(name_, " must have a ", name_of(kind), " for ", key, ", but has a ",
                     name_of(value->kind())));
  }
  return value;
}

std::vector<Value> Header::array(std::string_view key, Kind element) const {
  const std::optional<Value> value = find(key, Kind::kArray);
  std::vector<Value> values = value ? value->elements() : std::vector<Value>();
  if (!values.empty() && !serves_as(values[0], element))
    throw Error(join(name_, " must have ", name_of(element), " values in ", key));
  return values;
}

}  // namespace opkiln::gguf
