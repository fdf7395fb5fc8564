#include <opkiln/gguf.h>
#include <opkiln/gguf_file.h>

#include <deque>
#include <filesystem>
#include <iomanip>

#include "runtime/gguf/mapping.h"
#include "runtime/gguf/settings.h"
#include "runtime/message.h"

namespace opkiln::gguf {
namespace {

struct Part {
  explicit Part(const std::string& path) : mapping(path), header(mapping.bytes(), path) {}

  int64_t split(const char* key, int64_t absent) const {
    const auto value = header.find(std::string("split.") + key, Value::Kind::kInteger);
    return value ? value->integer() : absent;
  }

  runtime::Mapping mapping;
  Header header;
};

// As llama-gguf-split names them.
std::string suffix_of(int64_t index, int64_t count) {
  return runtime::join('-', std::setfill('0'), std::setw(5), index + 1, "-of-", std::setw(5), count,
                       ".gguf");
}

}  // namespace

struct File::Parts {
  std::deque<Part> parts;
  std::vector<const TensorInfo*> tensors;
  std::unordered_map<std::string_view, std::pair<const Part*, const TensorInfo*>> by_name;

  void add(const std::string& path) {
    const Part& part = parts.emplace_back(path);
    for (const TensorInfo& tensor : part.header.tensors()) {
      if (!by_name.try_emplace(tensor.name, &part, &tensor).second)
        throw Error(path + " has the tensor " + runtime::in_quotes(tensor.name) + " twice");
      tensors.push_back(&tensor);
    }
  }

  void add_the_others(const std::string& path, int64_t count) {
    using runtime::join;
    const std::string first = suffix_of(0, count);
    if (!path.ends_with(first)) {
      throw Error(join(path, " is the first of ", count,
                       " parts, and the others can be found only if its name ends in ", first));
    }
    for (int64_t index = 1; index < count; ++index) {
      const std::string next = path.substr(0, path.size() - first.size()) + suffix_of(index, count);
      if (!std::filesystem::exists(next))
        throw Error(join(path, " is the first of ", count, " parts, but ", next, " is missing"));
      add(next);
      if (parts.back().split("no", 0) != index || parts.back().split("count", 1) != count)
        throw Error(join(next, " is not part ", index + 1, " of ", count, ", as its name says"));
    }
    if (const int64_t stated = parts[0].split("tensors.count", std::ssize(tensors));
        stated != std::ssize(tensors))
      throw Error(join(path, " counts ", stated, " tensors, but its parts have ", tensors.size()));
  }

  at::Tensor bytes_of(const TensorInfo& tensor) const {
    runtime::check_has_kernels(parts[0].header.name(), tensor.name, tensor.type);
    return by_name.at(tensor.name).first->mapping.tensor_of(tensor.data);
  }
};

File::File(const std::string& path) {
  auto all = std::make_shared<Parts>();
  all->add(path);
  if (const Part& first = all->parts[0]; first.split("count", 1) > 1 && first.split("no", 0) == 0)
    all->add_the_others(path, first.split("count", 1));
  parts_ = std::move(all);
}

const Header& File::header() const { return parts_->parts[0].header; }

const std::vector<const TensorInfo*>& File::tensors() const { return parts_->tensors; }

bool File::contains(std::string_view name) const { return parts_->by_name.contains(name); }

const TensorInfo& File::tensor(std::string_view name) const {
  if (!contains(name)) throw Error(path() + " has no tensor " + runtime::in_quotes(name));
  return *parts_->by_name.at(name).second;
}

at::Tensor File::packed(std::string_view name) const {
  const TensorInfo& info = tensor(name);
  std::vector<int64_t> shape = info.shape;
  shape.back() = info.row_bytes;
  if (info.row_bytes < 0) {
    throw Error(
        runtime::join(path(), ": tensor ", runtime::in_quotes(name),
                      " has blocks that run across its rows, so it can only be dequantized"));
  }
  return parts_->bytes_of(info).view(shape).variable_data();
}

at::Tensor File::dense(std::string_view name) const {
  const TensorInfo& info = tensor(name);
  if (info.row_bytes >= 0) return gguf_dequantize(packed(name), info.type, at::kFloat);
  return gguf_dequantize(parts_->bytes_of(info), info.type, at::kFloat).view(info.shape);
}

}  // namespace opkiln::gguf
