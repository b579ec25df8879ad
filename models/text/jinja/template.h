#pragma once

#include <cstddef>
#include <ctime>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "rondo/models/text/jinja/value.h"

namespace rondo::jinja {

using Variables = std::map<std::string, Value, std::less<>>;

struct Rendering {
  /// One pass of a loop over a dict, which wrote the bytes [begin, end) of `text`.
  struct Pass {
    /// The dict, which is kept so that its identity stays its own.
    Value item;
    std::size_t begin;
    std::size_t end;
  };

  std::string text;
  /// Every such pass that wrote something straight to the text, and not into a macro's result or a
  /// variable. They tell which part of a conversation came from which message.
  std::vector<Pass> passes;
};

/// The part of Jinja that chat templates use, set up as in transformers. A template is not trusted:
/// its depth, work and output are bounded. Immutable: threads may share one, and copies are cheap.
class Template {
 public:
  /// Every InputError, here and in `render`, begins with `origin` and the line.
  Template(std::string_view source, std::string origin);

  /// `now` is what `strftime_now` formats, in the local time zone.
  Rendering render(const Variables& variables, std::time_t now) const;

  /// Whether `word` is a name or a whole string in a tag. If not, no key of that name is looked up.
  bool mentions(std::string_view word) const;

 private:
  struct Program;

  std::shared_ptr<const Program> program_;
};

}  // namespace rondo::jinja
