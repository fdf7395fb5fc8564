#include "runtime/gguf/settings.h"

#include <ATen/ops/empty.h>
#include <opkiln/gguf.h>

#include <charconv>
#include <cmath>
#include <iomanip>

namespace opkiln::runtime {
namespace {

// A longer array is no list with a number for each layer.
constexpr int64_t kMaxListed = 1024;

std::string text_of(const gguf::Value& value) {
  switch (value.kind()) {
    case gguf::Value::Kind::kString:
      return std::string(value.text());
    case gguf::Value::Kind::kArray: {
      if (value.size() > kMaxListed) return "an array";
      std::string text = "[";
      for (const gguf::Value& element : value.elements()) {
        if (element.kind() == gguf::Value::Kind::kArray) return "an array";
        text += join(text.size() > 1 ? " " : "", text_of(element));
      }
      return text + "]";
    }
    default:
      return join(std::setprecision(17), value.number());
  }
}

}  // namespace

Settings Settings::of(const gguf::File& file) {
  const gguf::Header& header = file.header();
  Settings settings;
  settings.path_ = file.path();
  const auto text = [&](const char* key) {
    const auto value = header.find(key);
    return value ? text_of(*value) : "";
  };
  if (const auto part = header.find("split.no", gguf::Value::Kind::kInteger);
      part && part->integer() > 0) {
    settings.refuse(" is part ", part->number() + 1, " of a model in ", text("split.count"),
                    " parts; name the first");
  }
  if (text("general.type") == "adapter") settings.refuse(" is an adapter, not a model");
  settings.architecture_ = text("general.architecture");

  const std::string prefix = settings.architecture_ + ".";
  for (const std::string_view key : header.keys()) {
    // These say that the weights were rotated, and the activations must be too.
    if (key.starts_with("prism.hadamard."))
      settings.refuse(" has the setting ", key, ", which opkiln does not know");
    if (key.starts_with(prefix))
      settings.keys_.emplace(key.substr(prefix.size()), text_of(*header.find(key)));
  }
  for (const gguf::TensorInfo* tensor : file.tensors()) {
    const std::string name(tensor->name);
    settings.tensors_[name] = {name, tensor->type, tensor->shape};
  }
  return settings;
}

std::string Settings::to_text() const {
  std::string text = join("architecture ", architecture_, '\n');
  for (auto [key, value] : keys_) {
    std::erase_if(value, [](unsigned char letter) { return letter < ' ' || letter > '~'; });
    text += join("key ", key, ' ', value, '\n');
  }
  for (const auto& [name, tensor] : tensors_) {
    text += join("tensor ", name, ' ', tensor.type);
    for (const int64_t size : tensor.shape) text += join(' ', size);
    text += '\n';
  }
  return text;
}

Settings Settings::from_text(std::string_view text) {
  Settings settings;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    std::istringstream words(line);
    std::string kind;
    std::string name;
    words >> kind >> name >> std::ws;
    if (kind == "architecture") {
      settings.architecture_ = name;
    } else if (kind == "key") {
      std::getline(words, settings.keys_[name]);
    } else if (StoredTensor tensor{name}; kind == "tensor" && words >> tensor.type) {
      for (int64_t size = 0; words >> size;) tensor.shape.push_back(size);
      settings.tensors_[name] = tensor;
    } else {
      settings.refuse(" has the line ", in_quotes(line));
    }
  }
  return settings;
}

std::optional<std::string> Settings::text(const std::string& key) {
  used_.insert(key);
  const auto found = keys_.find(key);
  return found == keys_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<double> Settings::find_number(const std::string& key) {
  const std::optional<std::string> stated = text(key);
  if (!stated) return std::nullopt;
  double value = 0;
  const char* end = stated->data() + stated->size();
  if (std::from_chars(stated->data(), end, value).ptr != end || !std::isfinite(value))
    refuse(" must have a number for ", architecture_, '.', key, ", but has ", in_quotes(*stated));
  return value;
}

double Settings::number(const std::string& key, std::optional<double> absent) {
  const double stated = find_number(key).value_or(0);
  if (stated == 0 && absent) return *absent;
  if (stated <= 0) refuse(" has no positive number for ", architecture_, '.', key);
  return stated;
}

int64_t Settings::as_count(const std::string& key, double value) const {
  if (value != std::floor(value) || value > 1 << 30)
    refuse(" must have a whole number up to 2^30 for ", architecture_, '.', key, ", not ", value);
  return static_cast<int64_t>(value);
}

int64_t Settings::count(const std::string& key, std::optional<int64_t> absent) {
  return as_count(key, number(key, absent));
}

int64_t Settings::layer_count(const std::string& key, int64_t layer,
                              std::optional<int64_t> absent) {
  const std::optional<double> value = listed(key, layer);
  if (!value) return count(key, absent);
  if (*value <= 0)
    refuse(" has no positive number for block ", layer, " in ", architecture_, '.', key);
  return as_count(key, *value);
}

std::optional<double> Settings::listed(const std::string& key, int64_t layer) {
  if (!text(key).value_or("").starts_with('[')) return std::nullopt;
  const std::vector<double> values = numbers(key);
  if (const int64_t blocks = count("block_count"); std::ssize(values) != blocks)
    refuse(" has ", values.size(), ' ', key, " for ", blocks, " blocks");
  return values[layer];
}

std::vector<double> Settings::numbers(const std::string& key) {
  const std::string stated = text(key).value_or("[]");
  std::istringstream words(stated);
  words.imbue(std::locale::classic());
  std::vector<double> values;
  const bool opens = words.get() == '[';
  for (double value = 0; words >> value;) values.push_back(value);
  words.clear();
  if (!opens || words.get() != ']')
    refuse(" must have a list of numbers for ", architecture_, '.', key, ", but has ",
           in_quotes(stated));
  return values;
}

void Settings::expect(const std::string& key, double value, std::string_view cause) {
  if (const double stated = find_number(key).value_or(value); stated != value)
    refuse(' ', cause, ", which opkiln does not run: ", architecture_, '.', key, " is ", stated);
}

void Settings::ignore(std::initializer_list<const char*> keys) {
  used_.insert(keys.begin(), keys.end());
}

const StoredTensor& Settings::tensor(const std::string& name) const {
  if (!has_tensor(name)) refuse(" has no tensor ", in_quotes(name));
  return tensors_.at(name);
}

const StoredTensor& Settings::use(const std::string& name, at::IntArrayRef shape) {
  const StoredTensor& stored = tensor(name);
  if (shape != stored.shape) {
    refuse(": tensor ", in_quotes(name), " has shape ", at::IntArrayRef(stored.shape),
           ", but the header calls for ", shape);
  }
  used_.insert(name);
  return stored;
}

void Settings::ignore_tensors(const std::string& start) {
  for (auto next = tensors_.lower_bound(start);
       next != tensors_.end() && next->first.starts_with(start); ++next)
    used_.insert(next->first);
}

void Settings::check_all_used() const {
  for (const auto& [key, value] : keys_) {
    if (!used_.contains(key))
      refuse(" has the setting ", architecture_, '.', key, ", which opkiln does not know");
  }
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(name)) refuse(" has a tensor that opkiln does not use: ", in_quotes(name));
  }
}

void check_has_kernels(const std::string& path, std::string_view tensor, int64_t type) {
  try {
    gguf_dequantize(at::empty({0}, at::kByte), type, at::kFloat);
  } catch (const c10::Error& error) {
    const std::string& cause = error.msg();
    throw gguf::Error(join(path, ": tensor ", in_quotes(tensor), cause.substr(cause.find(": "))));
  }
}

}  // namespace opkiln::runtime
