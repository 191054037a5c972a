#include "cli/line_editor.h"

#include <histedit.h>
#include <poll.h>
#include <termios.h>
#include <unistd.h>

#include <cerrno>
#include <clocale>
#include <cstdlib>
#include <cstring>
#include <cwchar>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "cli/signals.h"

namespace quern::cli {
namespace {

constexpr int kHistoryLength = 1000;

const char* prompt(EditLine* /*editor*/) { return "> "; }

/// Asks the terminal to mark where pasted text starts and ends.
void set_paste_marks(EditLine* editor, bool on) {
  FILE* screen = nullptr;
  el_get(editor, EL_GETFP, STDOUT_FILENO, &screen);
  const char* terminal = std::getenv("TERM");
  if (isatty(fileno(screen)) == 0 || terminal == nullptr || std::strcmp(terminal, "dumb") == 0) {
    return;
  }
  std::fputs(on ? "\033[?2004h" : "\033[?2004l", screen);
  std::fflush(screen);
}

/// Follows a new size of the window, and takes the terminal back from a shell after Ctrl-Z.
void tend_terminal(EditLine* editor) {
  el_resize(editor);
  termios modes{};
  if (tcgetattr(STDIN_FILENO, &modes) != 0 || (modes.c_lflag & ICANON) == 0) return;
  el_set(editor, EL_PREP_TERM, 0);
  el_set(editor, EL_PREP_TERM, 1);
  if (tcgetattr(STDIN_FILENO, &modes) != 0 || (modes.c_lflag & ICANON) != 0) return;
  set_paste_marks(editor, true);
  el_set(editor, EL_REFRESH);
}

/// In the place of libedit's own reading and signal handlers, which miss a Ctrl-C that comes
/// between two reads, and pass signals on to the whole process group.
int read_key(EditLine* editor, wchar_t* key) {
  constexpr int kPatienceMs = 100;
  std::mbstate_t state{};
  while (!stop_requested()) {
    pollfd keyboard{.fd = STDIN_FILENO, .events = POLLIN};
    const int ready = poll(&keyboard, 1, kPatienceMs);
    if (ready == 0) tend_terminal(editor);
    if (ready <= 0) continue;
    char byte = 0;
    const ssize_t got = ::read(STDIN_FILENO, &byte, 1);
    if (got < 0 && errno == EINTR) continue;
    if (got <= 0) return 0;
    const size_t length = std::mbrtowc(key, &byte, 1, &state);
    if (length == static_cast<size_t>(-2)) continue;  // the character has more bytes
    if (length == static_cast<size_t>(-1)) *key = L'\uFFFD';
    return 1;
  }
  return -1;
}

/// Takes all up to the terminal's closing mark as text, whatever keys it seems to hold.
unsigned char insert_paste(EditLine* editor, int /*key*/) noexcept try {
  constexpr std::wstring_view kEnd = L"\033[201~";
  std::wstring text;
  // CR and LF together end one line, in either order, because libedit has the terminal swap them.
  wchar_t partner = 0;
  while (!text.ends_with(kEnd)) {
    wchar_t key = 0;
    if (el_wgetc(editor, &key) != 1) return CC_EOF;
    if (key == std::exchange(partner, 0) || key == 0) continue;
    if (key == L'\r' || key == L'\n') partner = key == L'\r' ? L'\n' : L'\r';
    text += partner != 0 ? L'\n' : key;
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
  el_wset(editor, EL_GETCFN, read_key);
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

std::optional<std::string> LineEditor::read() {
  take_ctrl_c();
  set_paste_marks(editor_.get(), true);
  int length = 0;
  const char* line = el_gets(editor_.get(), &length);
  set_paste_marks(editor_.get(), false);
  if (line == nullptr || stop_requested()) {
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
