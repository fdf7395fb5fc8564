#pragma once

#define OPKILN_API __attribute__((visibility("default")))
