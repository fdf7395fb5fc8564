#pragma once
#include <cstdlib>
inline int tune(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoi(value) : otherwise;
}
