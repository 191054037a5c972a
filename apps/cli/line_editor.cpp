#include "cli/line_editor.h"

#include <histedit.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/error.h"
#include "cli/signals.h"

namespace quern::cli {
namespace {

constexpr int kHistoryLength = 1000;

const char* prompt(EditLine* /*editor*/) { return "> "; }

/// Takes all up to the terminal's closing mark as text, whatever keys it seems to hold.
unsigned char insert_paste(EditLine* editor, int /*key*/) noexcept try {
  constexpr std::wstring_view kEnd = L"\033[201~";
  std::wstring text;
  wchar_t previous = 0;
  for (wchar_t key = 0; !text.ends_with(kEnd); previous = key) {
    if (el_wgetc(editor, &key) != 1) return CC_EOF;
    if (key != 0 && (key != L'\n' || previous != L'\r')) text += key == L'\r' ? L'\n' : key;
  }
  text.resize(text.size() - kEnd.size());
  return el_winsertstr(editor, text.c_str()) == 0 ? CC_REFRESH : CC_ERROR;
} catch (const std::exception&) {
  return CC_ERROR;
}

unsigned char insert_line_end(EditLine* editor, int /*key*/) {
  return el_insertstr(editor, "\n") == 0 ? CC_REFRESH : CC_ERROR;
}

EditLine* open_editor(FILE* screen) {
  // Models read UTF-8, whatever the environment's locale, which containers often leave unset.
  std::setlocale(LC_CTYPE, "C.UTF-8");
  return el_init("quern", stdin, screen, stderr);
}

}  // namespace

LineEditor::LineEditor()
    : screen_(isatty(STDOUT_FILENO) != 0 ? stdout : stderr),
      history_(history_init(), history_end),
      editor_(open_editor(screen_), el_end) {
  require(history_ && editor_, "cannot set the terminal up; give the prompt with -p");
  HistEvent event;
  history(history_.get(), &event, H_SETSIZE, kHistoryLength);
  history(history_.get(), &event, H_SETUNIQUE, 1);

  EditLine* editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_PROMPT, prompt);
  el_set(editor, EL_HIST, history, history_.get());
  el_wset(editor, EL_ADDFN, L"paste", L"Insert pasted text", insert_paste);
  el_wset(editor, EL_ADDFN, L"line-end", L"Start a new line", insert_line_end);
  for (const auto& [keys, action] : {std::pair{"\\e[200~", "paste"},
                                     {"\\e\\r", "line-end"},
                                     {"\\e\\n", "line-end"},
                                     {"\\e[3~", "ed-delete-next-char"},
                                     {"\\e[1;5C", "em-next-word"},
                                     {"\\e[1;5D", "ed-prev-word"},
                                     {"^W", "ed-delete-prev-word"},
                                     {"^R", "em-inc-search-prev"}}) {
    el_set(editor, EL_BIND, keys, action, nullptr);
  }
  el_source(editor, nullptr);
}

void LineEditor::set_paste_marks(bool on) const {
  const char* terminal = std::getenv("TERM");
  if (isatty(fileno(screen_)) == 0 || terminal == nullptr || std::strcmp(terminal, "dumb") == 0) {
    return;
  }
  std::fputs(on ? "\033[?2004h" : "\033[?2004l", screen_);
  std::fflush(screen_);
}

std::optional<std::string> LineEditor::read() {
  take_ctrl_c();
  set_paste_marks(true);
  int length = 0;
  const char* line = el_gets(editor_.get(), &length);
  set_paste_marks(false);
  if (line == nullptr) {
    std::fputs("\n", screen_);
    std::fflush(screen_);
    return take_ctrl_c() ? std::optional("") : std::nullopt;
  }
  std::string message = line;
  message.erase(message.find_last_not_of('\n') + 1);
  HistEvent event;
  if (!message.empty()) history(history_.get(), &event, H_ENTER, message.c_str());
  return message;
}

}  // namespace quern::cli
