// Failures travel as exceptions inside the library. Each adapter turns them into its host's kind of error.
#pragma once

#include <sstream>
#include <stdexcept>

namespace bnnrt {

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(parts...);
}

}  // namespace bnnrt
